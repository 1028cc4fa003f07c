"""Each row of the JSON reader, against Paddle 3 running the program that it saved."""

import functools
import json

import numpy as np
import paddle
import pytest
from paddle.base import core

from meshpass.proto import read_program
from meshpass.proto.pir.decompose import DECOMPOSITIONS
from meshpass.proto.pir.table import TRANSLATIONS
from support import pir, pir_export
from support.commands import report
from support.pir import FLOAT32, feed, full, op
from support.pir_cases import DRAWS, FORWARD_ONLY, LAYERS, UPDATES

# A CPU build refuses to make these, so their JSON is written here. Each has its operands' shapes (None if absent), its
# results' shapes, its attributes, and the operands of its gradient op, in which `d` is the incoming gradient.
HEADS, ROWS = [2, 4, 2, 8], [2, 4, 2]
GPU_ONLY = {
    "flash_attn": (
        {"q": HEADS, "k": HEADS, "v": HEADS, "fixed_seed_offset": None, "attn_mask": [2, 1, 4, 4]},
        {"out": HEADS, "softmax": [2, 2, 128, 128], "softmax_lse": [2, 2, 128], "seed_offset": [2]},
        {"dropout": 0.25, "causal": False, "return_softmax": False, "is_test": False, "rng_name": ""},
        "q k v out softmax_lse seed_offset attn_mask d",
    ),
    "fused_rotary_position_embedding": (
        {"q": HEADS, "k": None, "v": None, "sin": [4, 8], "cos": [4, 8], "position_ids": None},
        {"out_q": HEADS, "out_k": None, "out_v": None},
        {"use_neox_rotary_style": False, "time_major": False, "rotary_emb_base": 100.0},
        "sin cos position_ids d out_k out_v",
    ),
    "rms_norm": (
        {"x": HEADS, "scale": [8]},
        {"y": HEADS, "invvar": ROWS},
        {"normalized_shape": [{"#": "0.a_i64", "D": 8}], "epsilon": {"#": "0.a_f64", "D": 0.5}},
        "x scale invvar d",
    ),
    "fused_rms_norm_ext": (
        {"x": HEADS, "scale": [8]},
        {"y": HEADS, "invvar": ROWS},
        {"epsilon": 0.5},
        "x scale invvar d",
    ),
    "fused_rms_norm_quant": (
        {"x": HEADS, "bias": None, "residual": None, "norm_weight": [8], "norm_bias": [8]},
        {"out": HEADS, "residual_out": None, "inv_var": [16]},
        {"epsilon": 0.5, "begin_norm_axis": 3, "quant_round_type": 0}
        | {"quant_scale": -1.0, "quant_max_bound": 0.0, "quant_min_bound": 0.0},
        "x bias residual norm_weight norm_bias inv_var d",
    ),
}


def with_own_rate(x, y):
    return paddle.nn.Linear(6, 2, paddle.ParamAttr(learning_rate=0.5))(x)


def filled(x, y):
    return paddle.static.setitem(x * 2, (slice(None), slice(1, 3)), 0.5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def build(name):
        case = (with_own_rate, UPDATES[name]) if name in UPDATES else ((LAYERS | DRAWS | {"filled": filled})[name],)
        main, startup, results = pir_export.built(*case)
        pir_export.save(folder := tmp_path_factory.mktemp(name), main, startup)
        return folder, (main, startup, results)

    return build


@pytest.mark.parametrize("name", [*LAYERS, *UPDATES])
def test_the_translation_trains_as_the_json_does(saved, name):
    folder, programs = saved(name)
    feeds = pir_export.batches()
    start, expected = pir_export.reference(*programs, feeds)
    for runner in (pir.in_paddle, pir.in_numpy):
        pir.assert_same(runner(folder, start, feeds, list(programs[2])), expected, start)
    assert report("check", folder)["findings"] == []


@pytest.mark.parametrize("name", DRAWS)
def test_random_ops_draw_from_the_same_distribution(saved, name):
    folder, programs = saved(name)
    feeds = pir_export.batches(1)
    _, expected = pir_export.reference(*programs, feeds)
    for result, found in pir.in_paddle(folder, {}, feeds, list(programs[2])).items():
        wanted = expected[result]
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), result
        for figure in (np.mean, np.std):
            assert figure(found) == pytest.approx(figure(wanted), abs=0.12 * float(wanted.std()) + 1e-6), result


def test_elements_that_are_overwritten_get_no_gradient(saved):
    """As in dynamic mode. When Paddle 3.3 runs the JSON, it passes their gradient on."""
    folder, (main, startup, results) = saved("filled")
    feeds = pir_export.batches(1)
    start, _ = pir_export.reference(main, startup, results, feeds)
    (name,) = (name for name, value in start.items() if value.ndim)
    weight = paddle.to_tensor(start[name], stop_gradient=False)
    result = paddle.to_tensor(feeds[0]["x"]) * weight * 2
    result[:, 1:3] = 0.5
    paddle.sin(result + 1).mean().backward()
    expected = start | {name: start[name] - 0.5 * weight.grad.numpy()}
    pir.assert_same(pir.in_paddle(folder, start, feeds, []), expected, start)


@pytest.mark.parametrize("op_type", GPU_ONLY)
def test_gpu_only_ops_have_the_slots_that_paddle_gives_them(op_type, tmp_path):
    operands, results, attrs, read_by_gradient = GPU_ONLY[op_type]
    row = TRANSLATIONS[op_type]
    numbers = {name: i * bool(shape) for i, (name, shape) in enumerate((operands | results).items(), 1)} | {"d": 21}
    slots = [row.operands[i].slot for i in row.differentiated][:3]
    out = numbers[next(iter(results))]

    def typed(shapes, first):
        return [(i, "f32", shape) if shape else i for i, shape in enumerate(shapes, first)]

    (tmp_path / "main.json").write_bytes(
        data := pir.document(
            *(feed(numbers[name], name, shape) for name, shape in operands.items() if shape),
            op(op_type, map(numbers.get, operands), typed(results.values(), out), **attrs),
            full(20, 1.0),
            op("full_like", [out, 20], [(21, "f32", HEADS)], dtype=FLOAT32, place=pir.CPU),
            op(
                f"{op_type}_grad",
                map(numbers.get, read_by_gradient.split()),
                typed(map(operands.get, slots), 30),
                **attrs,
            ),
        )
    )
    core.deserialize_pir_program(str(tmp_path / "main.json"), program := paddle.static.Program())
    *_, in_json, _, _, gradient_in_json = program.global_block().ops
    assert (in_json.get_input_names(), in_json.get_output_names()) == ([*operands], [*results])
    assert gradient_in_json.get_output_names() == [f"{slot}_grad" for slot in slots]

    forward, _, gradient = read_program(data).ops
    assert forward.inputs == {name: (name,) for name, shape in operands.items() if shape}
    assert set(forward.attrs) == {*attrs, "op_role"}
    desc = core.ProgramDesc()
    block = desc.block(0)
    described = block.append_op()
    described.set_type(op_type)
    for name in operands:
        described.set_input(name, forward.inputs.get(name, []))
    for name in results:
        described.set_output(name, forward.outputs.get(name, []))
    for name in forward.reads + forward.writes:
        block.var(name.encode())
    for name in attrs:
        described._set_attr(name, list(value) if isinstance(value := forward.attr(name), tuple) else value)
    (wanted,), _ = core.get_grad_op_desc(described, set(), [])
    assert gradient.inputs == {slot: tuple(names) for slot, names in wanted.inputs().items() if names}
    assert gradient.outputs == {slot: tuple(names) for slot, names in wanted.outputs().items() if names}


def test_no_row_lacks_a_case(saved, tmp_path):
    files = [path for name in (*LAYERS, *UPDATES, *DRAWS, "filled") for path in saved(name)[0].glob("*.json")]
    files += [pir_export.exported(case, tmp_path / f"{name}.json") for name, case in FORWARD_ONLY.items()]
    ops = [json.loads(path.read_bytes())["program"]["regions"][0]["blocks"][0]["ops"] for path in files]
    seen = {each["#"][2:].removesuffix("_") for listed in ops for each in listed if each["#"].startswith("1.")}
    seen |= {"shape"} if "shape64" in seen else set()
    rows = {name.removesuffix("_"): row for name, row in TRANSLATIONS.items() if name not in GPU_ONLY}
    gradients = {f"{name}_grad" for name, row in rows.items() if row.saved is not None}
    assert {*rows, *gradients, *(name.removesuffix("_") for name in DECOMPOSITIONS)} - seen == set()
