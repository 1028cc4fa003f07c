"""Inference models, converted between ProgramDesc and Paddle 3's JSON, and run by the Paddle that is installed."""

import shutil

import numpy as np
import pytest
from paddle.base import core

from meshpass.ir import AttrKind, Block, DType, Program, Role, Var, build, make_op
from meshpass.ir.attrs import make_attr
from meshpass.proto import read_program, write_program
from meshpass.proto.pir.writing.defaults import DEFAULTS
from support import inference, loaders, pir
from support.commands import passes, refusal, run
from support.conversion_samples import MODELS, OTHER, OWN, expected, feed, sample

SAVED = [*((name, suffix) for name in MODELS for suffix in (".pdmodel", ".json")), ("older", ".pdmodel")]


def converted(source, folder, suffix, *specs):
    run("apply", source, *passes(*specs), "-o", out := folder / suffix[1:] / f"inference{suffix}")
    return out


def loadable(source, folder, *specs):
    """In the format of the running Paddle. A model that has it already goes through the other one."""
    if source.suffix == OWN:
        return converted(converted(source, folder, OTHER, *specs), folder, OWN)
    return converted(source, folder, OWN, *specs)


@pytest.mark.paddle3
@pytest.mark.parametrize("specs", [(), ("fold",)], ids=["plain", "folded"])
@pytest.mark.parametrize(("name", "suffix"), SAVED)
def test_every_loader_gives_the_outputs_of_the_original(name, suffix, specs, tmp_path):
    out = loadable(sample(name, suffix), tmp_path, *specs)
    for loader in loaders.LOADERS:
        loaders.assert_same_outputs(loader(out, feed(name)), expected(name, suffix))
    has_norms = "batch_norm" in {op.type for op in read_program(out.read_bytes()).ops}
    assert has_norms == (name in ("resnet", "mobilenet") and not specs)


@pytest.mark.paddle3
@pytest.mark.parametrize("suffix", [".pdmodel", ".json"])
def test_inputs_and_outputs_keep_their_names(suffix, tmp_path):
    source = sample("transformer", suffix)
    names = [op.input("X") for op in read_program(source.read_bytes()).ops if op.type == "fetch"]
    model = loaders.predictor(loadable(source, tmp_path))
    assert (model.get_input_names(), model.get_output_names()) == (["words", "mask"], names)


@pytest.mark.parametrize("spec", ["amp:level=o2", "amp:level=o2,dtype=bf16"])
def test_half_precision_survives_a_round_trip(spec, tmp_path):
    source = sample("mobilenet", ".pdmodel")
    direct = converted(source, tmp_path / "direct", ".pdmodel", spec)
    back = loadable(source, tmp_path, spec)
    assert back.with_suffix(".pdiparams").stat().st_size < source.with_suffix(".pdiparams").stat().st_size
    found, wanted = (list(inference.serve(path, feed("mobilenet")).values()) for path in (back, direct))
    loaders.assert_same_outputs(found, wanted, tolerance=0)


def test_the_defaults_are_paddles():
    for op_type, values in DEFAULTS.items():
        known = core.get_op_extra_attrs(op_type) | core.get_op_attrs_default_value(op_type.encode())
        for name, value in values.items():
            wanted = tuple(known[name]) if isinstance(value, tuple) else known[name]
            assert type(value) is type(wanted), (op_type, name)
            assert value == pytest.approx(wanted), (op_type, name)


def model_of(path, ops, fetches=("y",), variables=()):
    """It is fed `x`. Unless `variables` says otherwise, `x`, `y` and `z` are matrices."""
    declared = [*(Var(name, DType.FLOAT32, (2, 3)) for name in "xyz"), *variables]
    declared += [Var(name, persistable=True, kind=kind) for kind, name in build.HOLDERS.items()]
    listed = build.feed("feed", "x", 0), *ops, *(build.fetch("fetch", name, i) for i, name in enumerate(fetches))
    path.write_bytes(write_program(Program((Block(0, -1, {var.name: var for var in declared}, listed),))))
    return path


def op(op_type, inputs, out="y", **attrs):
    return make_op(op_type, inputs, {"Out": out}, Role.FORWARD, **attrs)


X = {"X": "x"}


@pytest.mark.parametrize(
    ("ops", "named"),
    [
        ([op("my_op", X, "z"), op("sequence_pool", {"X": "z"})], "my_op; sequence_pool."),
        ([op("relu", X, fuse_activation="tanh")], "relu with fuse_activation='tanh'"),
        ([op("relu", X | {"Bias": "x"})], "relu with the input Bias"),
        ([op("hard_swish", X, threshold=5.0)], "hard_swish with threshold=5.0"),
        ([op("transpose2", X)], "transpose2 with no attribute axis"),
        ([op("transpose2", X, axis=["a"]), op("mul", X)], "mul with inputs or attributes that it cannot have"),
        ([op("relu", {"X": "z"})], "relu with the input z, which is not fed, stored or computed"),
        ([op("elementwise_add", X | {"Y": "w"}, axis=2)], "elementwise_add with axis=2"),
        ([op("scale", {"X": "w"}, "w"), op("relu", X)], "scale with an update of the stored w"),
        ([op("nearest_interp", X, scale=1.5, align_corners=False)], "nearest_interp with a scale"),
        ([op("share_data", X), op("relu", {"X": "y"})], "share_data with a tensor that is also changed in place"),
    ],
)
def test_what_json_cannot_hold_is_named_and_nothing_is_written(ops, named, tmp_path):
    source = model_of(tmp_path / "in.pdmodel", ops, variables=[Var("w", DType.FLOAT32, (3,), persistable=True)])
    message = refusal("apply", source, "-o", tmp_path / "out/model.json")
    assert named in message
    assert "-p cut" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["example:mlp"], "this program trains"),
        (["example:mlp", "--mesh", "dp=2", "-p", "data-parallel", "--rank", "0"], "a job of 2 ranks"),
    ],
)
def test_only_an_inference_model_of_one_rank_becomes_json(arguments, named, tmp_path):
    assert named in refusal("apply", *arguments, "-o", tmp_path / "model.json")
    assert not [*tmp_path.iterdir()]


def test_control_flow_is_refused(tmp_path):
    assert "while (control flow)" in refusal("apply", inference.saved("loop"), "-o", tmp_path / "model.json")


def test_an_op_that_paddle_2_lacks_is_written_only_as_json(tmp_path):
    matrix = [(2, "f32", [2, 2])]
    fetch = pir.op("fetch", [2], [(3, "f32", [2, 2])], name="y", col=0)
    (source := tmp_path / "in.json").write_bytes(
        pir.document(pir.feed(1, "x", [2, 4]), pir.op("swiglu", [1, 0], matrix), fetch)
    )
    assert "lacks these ops of Paddle 3: swiglu. Write a .json" in refusal(
        "apply", source, "-o", tmp_path / "a.pdmodel"
    )
    assert [*tmp_path.iterdir()] == [source]
    assert b'"1.swiglu"' in converted(source, tmp_path, ".json").read_bytes()


@pytest.mark.paddle3
def test_constants_and_attributes_that_name_tensors(tmp_path):
    large = 2**62 + 1  # which a double cannot hold
    ops = [
        op("fill_constant", {}, "axis", shape=[1], dtype=DType.INT64, str_value="1"),
        op("reduce_max", X, "y", dim=make_attr("dim", "axis", AttrKind.VAR)),
        op("fill_constant", {}, "large", shape=[1], dtype=DType.INT64, str_value=str(2**40 + 1)),
        op(
            "assign_value",
            {},
            "listed",
            shape=[1],
            dtype=DType.INT64,
            int64_values=make_attr("int64_values", [large], AttrKind.LONGS),
        ),
        op("fill_constant", {}, "mask", shape=[1], dtype=DType.FLOAT32, str_value="-inf"),
    ]
    variables = [Var(name, DType.INT64, (1,)) for name in ("axis", "large", "listed")]
    variables += [Var("y", DType.FLOAT32, (2,)), Var("mask", DType.FLOAT32, (1,))]
    source = model_of(tmp_path / "in.pdmodel", ops, ["y", "large", "listed", "mask"], variables)
    x = np.arange(6, dtype="float32").reshape(2, 3)
    found = loaders.by_executor(loadable(source, tmp_path), {"x": x})
    assert [each.tolist() for each in found] == [[2, 5], [2**40 + 1], [large], [-np.inf]]


@pytest.mark.paddle3
def test_an_output_that_is_an_input_or_comes_twice_gets_a_name_of_its_own(tmp_path):
    out = loadable(model_of(tmp_path / "in.pdmodel", [op("relu", X)], ["y", "x", "y"]), tmp_path)
    x = np.arange(-3, 3, dtype="float32").reshape(2, 3)
    loaders.assert_same_outputs(loaders.by_executor(out, {"x": x}), [x.clip(0), x, x.clip(0)])
    assert [op.input("X") for op in read_program(out.read_bytes()).ops if op.type == "fetch"] == ["y", "x_1", "y_2"]


def test_a_model_with_no_outputs_is_refused(tmp_path):
    source = model_of(tmp_path / "in.pdmodel", [op("relu", X)], fetches=[])
    assert "fetches none. Add -p cut:outputs" in refusal("apply", source, "-o", tmp_path / "model.json")


@pytest.mark.parametrize(("suffix", "other"), [(".pdmodel", ".json"), (".json", ".pdmodel")])
def test_both_formats_may_share_weights_that_neither_replaces(suffix, other, tmp_path):
    source = sample("resnet", suffix)
    model, weights = (shutil.copy(source.with_suffix(each), tmp_path / f"m{each}") for each in (suffix, ".pdiparams"))
    run("apply", model, "-o", out := model.with_suffix(other))
    run("apply", model, "-o", out, "--check")
    before = out.read_bytes()
    assert "differs" in run("apply", model, "-p", "fold", "-o", out, "--check", status=1).stderr
    assert f"holds the weights of {model}" in refusal("apply", model, "-p", "fold", "-o", out, "--force")
    assert (out.read_bytes(), weights.read_bytes()) == (before, source.with_suffix(".pdiparams").read_bytes())


def test_an_op_that_the_paddles_compute_differently_is_named(tmp_path):
    source = model_of(tmp_path / "a.pdmodel", [make_op("round", {"X": "x"}, {"Out": "y"}, Role.FORWARD)])
    for step, (suffix, is_noted) in enumerate([(".pdmodel", 0), (".json", 1), (".json", 0), (".pdmodel", 1)] * 2):
        result = run("apply", source, "-o", source := tmp_path / f"{step}{suffix}")
        assert ("to the even number in Paddle 3.3" in result.stderr) == is_noted


def test_an_epsilon_that_paddle_2_does_not_take_is_refused(tmp_path):
    def normalised(epsilon):
        norm = make_op("layer_norm", {"X": "x"}, {"Y": "y"}, Role.FORWARD, epsilon=epsilon)
        return converted(model_of(tmp_path / f"{epsilon}.pdmodel", [norm]), tmp_path / str(epsilon), ".json")

    converted(normalised(0.001), tmp_path, ".pdmodel")
    assert "layer_norm with an epsilon above 0.001" in refusal("apply", normalised(0.01), "-o", tmp_path / "b.pdmodel")


def test_an_assignment_of_a_number_has_the_slot_that_jit_load_needs(tmp_path):
    region = {name: make_attr(name, (size,), AttrKind.LONGS) for name, size in zip(("axes", "starts"), (1, 0))}
    region |= {name: make_attr(name, (1,), AttrKind.LONGS) for name in ("ends", "steps", "shape")}
    values = make_attr("values", (7.0,), AttrKind.SCALARS)
    op = make_op("set_value", {"Input": "x"}, {"Out": "y"}, Role.FORWARD, dtype=DType.FLOAT32, values=values, **region)
    out = loadable(model_of(tmp_path / "a.pdmodel", [op]), tmp_path)
    assert "ValueTensor" in next(op for op in read_program(out.read_bytes()).ops if op.type == "set_value").inputs
