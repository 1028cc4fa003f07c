"""The rows and kernels of the fused ops, against the same arithmetic in plain Paddle ops and Paddle's autograd."""

import numpy as np
import paddle
import pytest
from paddle.base import core

from meshpass import MeshpassError, ops
from meshpass.ir import Block, DType, Program, Role, Var, make_op
from meshpass.ops import attention
from meshpass.simulate.machine import Machine
from support import fused_ops
from support.fused_ops import COMPOSED, ROTARY, differentiated, results
from support.kernels import simulate

Q, SHARED, SINGLE, X = (2, 6, 4, 8), (2, 6, 2, 8), (2, 6, 1, 8), (2, 4, 6)
TABLES = {"sin": (1, 6, 1, 8), "cos": (1, 6, 1, 8)}
IDS = np.array([[8, 1, 1, 0, 5, 7], [2, 3, 4, 5, 6, 0]])
GROUPED = {"q": Q, "k": SHARED, "v": SHARED}
CASES = [
    ("flash_attn", {"q": Q, "k": Q, "v": Q}, {"causal": True}),
    ("flash_attn", GROUPED, {"causal": True, "dropout": 0.5, "is_test": True}),
    ("flash_attn", {"q": Q, "k": SINGLE, "v": SINGLE, "attn_mask": (1, 4, 6, 6)}, {}),
    ("flash_attn", {"q": Q, "k": (2, 3, 2, 8), "v": (2, 3, 2, 8), "attn_mask": (2, 1, 6, 3)}, {}),
    (ROTARY, {"q": Q}, {}),
    (ROTARY, {"q": Q, "k": Q}, {"time_major": True, "rotary_emb_base": 50.0}),
    (ROTARY, GROUPED | TABLES, {"use_neox_rotary_style": True}),
    (ROTARY, {"q": Q, "k": SINGLE} | TABLES, {"use_neox_rotary_style": False}),
    (ROTARY, {"q": Q, "v": Q, "sin": (9, 8), "cos": (9, 8), "position_ids": IDS}, {"use_neox_rotary_style": False}),
    (ROTARY, {"q": (6, 2, 4, 8), "sin": (9, 8), "cos": (9, 8), "position_ids": IDS}, {"time_major": True}),
    ("fused_rms_norm", {"x": X, "scale": (6,)}, {"epsilon": 0.1}),
    ("fused_rms_norm_ext", {"x": (4, 6), "scale": (6,)}, {"epsilon": 0.1}),
    ("fused_rms_norm_quant", {"x": X, "norm_weight": (6,), "norm_bias": (6,)}, {"epsilon": 0.1, "begin_norm_axis": 2}),
    ("rms_norm", {"x": X, "scale": (4, 6)}, {"epsilon": 0.1, "normalized_shape": (4, 6)}),
    ("rms_norm", {"x": X}, {"epsilon": 0.1, "normalized_shape": (6,)}),
    ("rms_norm", {"x": X, "residual": X, "bias": (6,), "norm_weight": (6,)}, {"epsilon": 0.1, "begin_norm_axis": 2}),
    ("swiglu", {"x": X, "y": X}, {}),
    ("swiglu", {"x": X}, {}),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])


def built(op_type, inputs, attrs, **more):
    """A program of the op and its gradient op, whose variables are named after their slots, and Paddle's values."""
    random = np.random.default_rng(0)

    def drawn(shape):
        return random.normal(size=shape).astype("float32")

    values = {slot: drawn(given) if isinstance(given, tuple) else given for slot, given in inputs.items()}
    with paddle.base.dygraph.guard():
        tensors = {slot: paddle.to_tensor(value, stop_gradient=False) for slot, value in values.items()}
        more = {name: paddle.to_tensor(value) for name, value in more.items()}
        made = COMPOSED[op_type](**tensors, **attrs, **more)
        values |= {f"{slot}@GRAD": drawn(made[slot].shape) for slot in results(made)}
        sum((made[slot] * paddle.to_tensor(values[f"{slot}@GRAD"])).sum() for slot in results(made)).backward()
        values |= {f"{slot}@GRAD": tensors[slot].grad.numpy() for slot in differentiated(inputs)}
        values |= {slot: tensor.numpy() for slot, tensor in made.items()}
    sides = fused_ops.side_results(op_type, "side")
    outputs = {slot: slot for slot in made} | {slot: var.name for slot, var in sides.items()}
    op = make_op(op_type, {slot: slot for slot in inputs}, outputs, Role.FORWARD, **attrs)
    gradients = ({slot: f"{slot}@GRAD" for slot in slots} for slots in (results(made), differentiated(inputs)))
    both = (op,) if "residual" in inputs else (op, fused_ops.gradient_op(op, *gradients))
    variables = {name: Var(name, DType[value.dtype.name.upper()], value.shape) for name, value in values.items()}
    return Program((Block(0, -1, variables | {var.name: var for var in sides.values()}, both),)), values


def assert_close(actual, expected, names):
    for name in set(names) & expected.keys():
        np.testing.assert_allclose(actual[name], expected[name], 1e-4, 1e-5, err_msg=name, strict=True)


def test_every_op_has_a_case():
    assert {op_type for op_type, _, _ in CASES} == {name for names in attention.ROWS for name in names.split()}


@each_case
def test_the_kernels_give_what_the_plain_ops_give(case):
    program, expected = built(*case)
    assert_close(simulate(program, program.ops, expected), expected, [n for op in program.ops for n in op.writes])


@each_case
def test_the_row_gives_the_shapes_of_the_results(case):
    program, expected = built(*case)
    for op in program.ops:
        shapes = {slot: [expected[slot].shape] for slot in op.outputs if slot in expected}
        assert ops.output_shapes(op, program.vars) == shapes


@each_case
def test_the_halves_along_each_factor_make_up_the_whole(case):
    program, values = built(*case)
    values["side.seed_offset"] = np.zeros(2, "int64")
    for op in program.ops:
        factors = ops.factors(op, program.vars)
        every = {factor for (dims,) in factors.slots.values() for factor in dims} - {None}
        assert 0 in every
        for factor in every:
            axes = {slot: dims.index(factor) for slot, (dims,) in factors.slots.items() if factor in dims}
            halves = [values | {slot: np.split(values[slot], 2, axes[slot])[i] for slot in axes} for i in (0, 1)]
            made = [simulate(program, [op], half) for half in halves]
            for slot in op.outputs.keys() & values.keys():
                parts = [each[slot] for each in made]
                if slot in axes:
                    parts = [np.concatenate(parts, axes[slot])]
                for whole in [sum(parts)] if slot in factors.summed else parts:
                    assert_close({slot: whole}, values, [slot])


@pytest.mark.parametrize("case", [CASES[2], CASES[8]], ids=lambda case: case[0])
def test_the_gradient_ops_of_these_tests_have_paddles_slots(case):
    op, gradient = built(*case)[0].ops
    desc, row = core.ProgramDesc(), ops.row(op.type)
    made = desc.block(0).append_op()
    made.set_type(op.type)
    for slot in row.inputs:
        made.set_input(slot.name, list(op.inputs.get(slot.name, ())))
    for slot in row.outputs:
        made.set_output(slot.name, list(op.outputs.get(slot.name, ())))
    (paddles,), _ = core.get_grad_op_desc(made, set(), [])
    for ours, theirs in (gradient.inputs, paddles.inputs()), (gradient.outputs, paddles.outputs()):
        assert ours == {slot: tuple(names) for slot, names in theirs.items() if names}


@pytest.mark.skipif(paddle.__version__ < "3", reason="Paddle 2.6 lacks swiglu")
@pytest.mark.parametrize("case", CASES[-2:], ids=["two inputs", "one input"])
def test_swiglu_gives_what_paddles_own_kernel_gives(case, monkeypatch):
    monkeypatch.setitem(COMPOSED, "swiglu", lambda x, y=None: {"out": paddle._C_ops.swiglu(x, y)})
    test_the_kernels_give_what_the_plain_ops_give(case)


def test_the_gradient_drops_the_weights_that_the_op_dropped():
    # With these values, the result is the matrix of weights.
    inputs, attrs = {"q": (2, 8, 4, 8), "k": (2, 8, 2, 8), "v": (2, 8, 2, 8)}, {"dropout": 0.25}
    program, values = built("flash_attn", inputs, attrs)
    identity = np.broadcast_to(np.eye(8, dtype="float32")[:, None], inputs["v"])
    kept = simulate(program, program.ops[:1], values | {"v": identity})["out"].swapaxes(1, 2) > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.06)
    assert len({mask.tobytes() for mask in kept.reshape(8, 8, 8)}) == 8
    program, expected = built("flash_attn", inputs, attrs, dropped=(kept / 0.75).astype("float32"))
    assert_close(simulate(program, program.ops, expected), expected, ["out", "q@GRAD", "k@GRAD", "v@GRAD"])


def test_a_row_that_is_masked_whole_gives_zeros():
    program, values = built(*CASES[3])
    values["attn_mask"][:, :, 0] = -np.inf
    found = simulate(program, program.ops, values)
    assert not found["out"][:, 0].any()
    assert all(np.isfinite(found[f"{slot}@GRAD"]).all() for slot in "qkv")


def test_causal_attention_over_two_lengths_is_refused():
    program, values = built("flash_attn", {"q": Q, "k": (2, 3, 2, 8), "v": (2, 3, 2, 8)}, {"causal": True})
    machine = Machine(0, lambda machine, op, shape: np.ones(shape), rounds=False)
    machine.values, machine.variables = values, program.vars
    with pytest.raises(MeshpassError, match="flash_attn with causal queries and keys of different lengths"):
        machine.compute(program.ops[0])


@pytest.mark.parametrize(("causal", "share"), [(False, 1), (True, 0.5)])
def test_attention_costs_two_matmuls_and_its_gradient_five(causal, share):
    program, _ = built("flash_attn", GROUPED, {"causal": causal})
    matmul = 2 * 2 * 4 * 6 * 6 * 8 * share
    assert [ops.flops(op, program.vars, 1) for op in program.ops] == [2 * matmul, 5 * matmul]


def test_the_weights_of_attention_take_memory_only_when_they_are_returned():
    op = built(*CASES[0])[0].ops[0]
    assert "side.softmax" not in ops.values_written(op)
    assert "side.softmax" in ops.values_written(op.with_attrs({"return_softmax": True}))


def test_heads_that_cannot_be_shared_do_not_fit():
    program, _ = built(*CASES[0])
    three = {slot: program.vars[slot].replace(shape=(2, 6, 3, 8)) for slot in "kv"}
    with pytest.raises(ValueError, match="4 query heads cannot share 3 key heads"):
        ops.output_shapes(program.ops[0], program.vars | three)
