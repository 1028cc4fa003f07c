"""Paddle 3's JSON programs, under either Paddle. tests/paddle3 holds each op to Paddle 3."""

import itertools
import json
import shutil

import numpy as np
import pytest

from meshpass.analysis.step import step_of
from meshpass.errors import MeshpassError
from meshpass.ops.table import ROWS
from meshpass.proto import read_program
from meshpass.proto.pir.table import TRANSLATIONS
from support import pir
from support.commands import contents, passes, refusal, run
from support.pir import FLOAT32, SAMPLES, document, feed, full, op

TRAINING, INFERENCE = SAMPLES / "training", SAMPLES / "inference"
X = feed(1, "x", [2, 3])


def matrix(number):
    return [(number, "f32", [2, 3])]


def message(data):
    with pytest.raises(MeshpassError) as caught:
        read_program(data)
    return str(caught.value)


@pytest.mark.paddle3
def test_the_stored_step_trains_as_it_did_in_paddle_3():
    state, feeds = np.load(TRAINING / "state.npz"), np.load(TRAINING / "feeds.npz")
    start, end = ({name: np.array(state[name][when]) for name in state} for when in (0, 1))
    batches = [dict(zip(feeds, values)) for values in zip(*feeds.values())]
    pir.assert_same(pir.in_paddle(TRAINING, start, batches, []), end, start)


def test_the_step_is_marked_as_paddle_2_marks_it():
    main, startup = pir.translated(TRAINING)
    step = step_of(main)
    assert (step.loss, [op.type for op in step.seeds]) == ("Tagger_0.divide_0", ["fill_constant"])
    assert [role for role, _ in itertools.groupby(op.role for op in main.ops)] == [0, 256, 257, 1, 2]
    assert {each.name: each.writer.attr("op_role_var") for each in step.gradients} == {
        f"{name}@GRAD": (name, f"{name}@GRAD") for name in ("words", "up", "down")
    }
    assert all(op.inputs[slot] == op.outputs[f"{slot}Out"] for op in step.optimizers for slot in ("Param", "Moment1"))
    assert {name for name, var in main.vars.items() if var.is_feed} == {"tokens", "labels"}
    for program in main, startup:
        assert {name for name, var in program.vars.items() if var.is_parameter} == {"words", "up", "down"}


def test_a_computed_shape_is_a_list_with_the_known_sizes_in_the_attribute():
    (reshape,) = (op for op in pir.translated(TRAINING)[0].ops if op.type == "reshape2")
    assert (reshape.attr("shape"), len(reshape.inputs["ShapeTensor"])) == ((-1, 4), 2)


def test_a_masked_loss_is_split_exactly(tmp_path):
    split = "--mesh", "dp=2,mp=2", *passes("tensor-parallel", "data-parallel")
    run("apply", TRAINING, *split, "--strict", "-o", tmp_path / "job")
    run("verify", TRAINING, tmp_path / "job", "--feeds", TRAINING / "feeds.npz")


def test_temporaries_are_named_by_their_layers():
    assert "Tagger_0.Sequential_0.Linear_1.matmul_0@GRAD" in pir.translated(TRAINING)[0].vars
    chain = [
        op("exp", [i], matrix(i + 1), struct_name=layer) for i, layer in enumerate(["/A_7/B_3/", "/A_7/B/", ""], 1)
    ]
    names = [op.writes[0] for op in read_program(document(X, *chain, op("exp", [4], matrix(5)))).ops]
    assert names == ["A_0.B_0.exp_0", "A_0.B_1.exp_0", "exp_0", "exp_1"]


@pytest.mark.parametrize("name", ["model.json", "model", ""])
def test_an_inference_model_is_found_with_its_weights(name, tmp_path):
    shutil.copytree(INFERENCE, tmp_path / "in")
    (tmp_path / "in/config.json").write_text("{}")
    run("apply", tmp_path / "in" / name, "-p", "dead-code", "-o", tmp_path / "out.pdmodel")
    assert (tmp_path / "out.pdiparams").read_bytes() == (INFERENCE / "model.pdiparams").read_bytes()


def test_the_weights_of_a_json_model_are_never_replaced(tmp_path):
    folder = shutil.copytree(INFERENCE, tmp_path / "in")
    assert "holds the weights of" in refusal(
        "apply", folder, "-p", "amp:level=o2", "-o", folder / "model.pdmodel", "--force"
    )
    assert contents(folder) == contents(INFERENCE)


def test_a_folder_must_hold_one_model(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "holds no program" in refusal("show", tmp_path)
    for name in "a.json", "b.json":
        shutil.copy(INFERENCE / "model.json", tmp_path / name)
    assert "several programs (a.json, b.json)" in refusal("show", tmp_path)


@pytest.mark.paddle3
def test_a_rewritten_inference_model_gives_what_the_layer_gave(tmp_path):
    from meshpass.runtime.backend import core, paddle, static_mode

    run("apply", INFERENCE, "-p", "dead-code", "-o", tmp_path / "out.pdmodel")
    expected = np.load(SAMPLES / "expected.npz")
    with static_mode(), paddle.static.scope_guard(core.Scope()):
        executor = paddle.static.Executor(paddle.CPUPlace())
        program, feeds, fetches = paddle.static.load_inference_model(str(tmp_path / "out"), executor)
        (found,) = executor.run(program, dict.fromkeys(feeds, expected["x"]), fetches)
    assert (feeds, fetches[0].name) == (["x"], "fetch_name_0")
    np.testing.assert_allclose(found, expected["out"], atol=1e-6)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_indented_and_recoded_json_reads_the_same(encoding, tmp_path):
    data = (INFERENCE / "model.json").read_bytes()
    (tmp_path / "m.json").write_text(json.dumps(json.loads(data), indent=1), encoding)
    assert read_program((tmp_path / "m.json").read_bytes()).raw == read_program(data).raw
    run("show", tmp_path)


def test_one_message_names_all_that_cannot_be_translated():
    ops = [
        *(op("if", [1], matrix(2)), op("svd", [1], matrix(3)), op("svd", [1], matrix(4))),
        *(op("round", [1], matrix(5), decimals=2), op("exp", [1], matrix(6), base=2), op("sign_grad", [1], matrix(7))),
        *(op("dropout", [1, 0, 1], matrix(8)), op("exp", [1], [(9, "f8e5m2", [2, 3])]), op("custom_op.f", [1], [10])),
    ]
    found = message(document(X, *ops, version=5))
    assert "the version 5, and meshpass reads 1 to 4" in found
    assert (
        ": custom_op.f; dropout with a computed dropout_prob; exp with a value that is sparse, is no tensor, or has a "
        "dtype that Paddle 2.6 lacks; exp with base=2; if (control flow); round with decimals=2; sign_grad; svd. "
    ) in found


@pytest.mark.parametrize("version", [0, 99, "4", True, None])
def test_other_versions_are_refused(version):
    assert f"has the version {version!r}" in message(document(X, version=version))


SEEDED = X, op("exp", [1], matrix(2)), full(3, 1.0), op("full_like", [2, 3], matrix(4), dtype=FLOAT32)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (document(X)[:-9], "JSON that is cut off or damaged"),
        (b'{"a":' * 100_000, "nested too deep"),
        (document(X, op("exp", [7], matrix(2))), "cannot read op 1"),
        (document(feed(1, "x", [1] * 33)), "op 0: it has 33 dimensions"),
        (document(feed(1, "x", [2**32, 2**32])), "more elements than the limit"),
        (document(X, feed(2, "x", [2], "i64")), "have the name 'x'"),
        (document(X, op("exp", [1], matrix(2)), op("exp_grad", [2, 1], matrix(3))), "cannot find the loss"),
        (document(*SEEDED, op("tanh_grad", [2, 4], matrix(5))), "cannot tell which forward op tanh_grad"),
        (document(*SEEDED, op("exp_grad", [2, 4], matrix(5)), op("exp_grad", [2, 1], matrix(6))), "cannot tell which"),
        (document(*SEEDED, feed(9, "z", [2, 3]), op("exp_grad", [9, 4], matrix(5))), "that its forward op does not"),
        (document(*SEEDED, op("sin", [4], matrix(5)), op("exp_grad", [2, 5], matrix(6))), "sin works on a gradient"),
        (document(X, op("share_data_", [1], matrix(2)), op("exp_", [2], matrix(3))), "shares its memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_damaged_or_unsure_is_refused(data, expected):
    assert expected in message(data)


def test_later_reads_see_what_an_op_wrote_in_place():
    program = read_program(
        document(X, op("sin", [1], matrix(2)), op("exp_", [1], matrix(3)), op("cos", [1], matrix(4)))
    )
    assert [op.reads for op in program.ops] == [("x",), ("x",), ("exp_0",)]


def test_rows_name_the_slots_of_the_op_table():
    known = {row.type: row for row in TRANSLATIONS.values() if row.type in ROWS and row.type != "rms_norm"}
    for op_type, row in known.items():
        inputs = {slot for rule in row.operands for slot in (rule.slot, rule.list_slot)} - {"", "Moment2Max"}
        assert inputs <= {slot.name for slot in ROWS[op_type].inputs}, op_type
        assert set(row.results) - {"Moment2MaxOut"} <= {slot.name for slot in ROWS[op_type].outputs}, op_type
