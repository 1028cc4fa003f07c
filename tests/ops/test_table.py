"""The table on whole programs, on forms that it must decline, and on damaged ops."""

import contextlib
import random

import pytest

from meshpass import ops
from meshpass.ir import Attr, AttrKind, DType, Var, VarKind, make_op
from meshpass.ops import Effect, Precision, table
from meshpass.proto import read_program
from support import models
from support.op_cases import CASES

BUILDERS = models.ZOO | {name: models.with_optimizer(name) for name in models.OPTIMIZERS}
BUILDERS |= {
    f"{clip}-{decay}": models.with_optimizer("sgd", clip, decay) for clip in models.CLIPS for decay in models.DECAYS
}


def sketch(op_type, inputs, outputs, **attrs):
    """An op and its variables, from a shape for each slot. Each variable has its slot's name."""
    variables = {slot: Var(slot, DType.FLOAT32, shape) for slot, shape in (inputs | outputs).items()}
    return make_op(op_type, {slot: slot for slot in inputs}, {slot: slot for slot in outputs}, 0, **attrs), variables


def reshape(x, out, shape):
    return sketch("reshape2", {"X": x}, {"Out": out, "XShape": (0, *x)}, shape=shape)


@pytest.mark.parametrize("name", BUILDERS)
def test_ops_of_real_models_are_known_and_have_their_declared_shapes(name, model):
    compared = 0
    for file in ("main.pdmodel", "startup.pdmodel"):
        program = read_program((model(name if name in models.ZOO else BUILDERS[name]) / file).read_bytes())
        for block in program.blocks:
            variables = program.visible(block.index)
            for op in block.ops:
                assert ops.is_known(op.type) and ops.flops(op, variables, 2) is not None, str(op)
                for slot, shapes in (ops.output_shapes(op, variables) or {}).items():
                    for output, shape in zip(op.outputs[slot], shapes, strict=True):
                        if output in op.writes:
                            assert shape == variables[output].shape, str(op)
                            compared += 1
    assert compared


def test_gradients_take_the_forward_row_and_double_gradients_are_unknown():
    assert ops.row("conv2d_grad") is ops.row("conv2d")
    assert ops.forward_type("relu_grad_grad") == "relu_grad"
    assert ops.is_known("relu_grad") and not ops.is_known("relu_grad_grad")
    assert ops.row("relu_grad_grad") == ops.row("my_op") == ops.Row()
    op, variables = sketch("my_op", {"X": (4,)}, {"Out": (4,)})
    assert ops.factors(op, variables) is ops.output_shapes(op, variables) is ops.flops(op, variables, 1) is None


def test_no_op_has_two_rows():
    assert sum(len(op_types.split()) for family in table.FAMILIES for op_types in family.ROWS) == len(table.ROWS)


def test_precision_follows_paddles_lists():
    from paddle.amp import amp_lists

    def classes(op_types):
        return {ops.row(op_type).precision for op_type in op_types if ops.is_known(op_type)}

    assert classes(amp_lists.WHITE_LIST) == {Precision.HALF}
    assert classes(amp_lists.FP16_BLACK_LIST - {"layer_norm"}) == {Precision.FULL}


def test_every_op_that_takes_a_seed_is_random_or_stateful():
    from paddle.base.framework import get_all_op_protos

    seeded = [proto.type for proto in get_all_op_protos() if any(attr.name == "seed" for attr in proto.attrs)]
    assert {ops.row(op_type).effect for op_type in seeded} == {Effect.RANDOM, Effect.STATEFUL}


@pytest.mark.parametrize(
    ("x", "out", "shape", "x_dims", "out_dims", "uneven"),
    [
        ((-1, 8, 16), (-1, 8, 4, 4), [0, 0, 4, 4], (0, 1, 2), (0, 1, 2, None), {2}),
        ((-1, 8, 4, 4), (-1, 8, 16), [-1, 8, 16], (0, 1, 2, None), (0, 1, 2), {2}),
        ((-1, 8, 16), (-1, 16), [-1, 16], (0, None, 2), (0, 2), {0}),
        ((-1, 16), (-1, 8, 16), [-1, 8, 16], (0, 1), (0, None, 1), {0}),
        ((4, 6), (1, 4, 6), [-1, 4, 6], (0, 1), (None, 0, 1), set()),
    ],
)
def test_reshape_relates_the_leading_dimension_of_each_group(x, out, shape, x_dims, out_dims, uneven):
    slots = {"X": (x_dims,), "Out": (out_dims,), "XShape": ((None, *x_dims),)}
    assert ops.factors(*reshape(x, out, shape)) == ops.Factors(slots, uneven=frozenset(uneven))


def test_a_gradient_op_has_its_own_slots_and_placeholders():
    op, variables = sketch("matmul_v2_grad", {"X": (-1, 4), "Y": (4, 6), "Out@GRAD": (-1, 6)}, {"Y@GRAD": (4, 6)})
    op = op.replace(outputs=op.outputs | {"X@GRAD": ("@EMPTY@",)})
    x, y, out = ((0, 2),), ((2, 1),), ((0, 1),)
    slots = {"X": x, "X@GRAD": x, "Y": y, "Y@GRAD": y, "Out@GRAD": out}
    assert ops.factors(op, variables) == ops.Factors(slots, frozenset({"X@GRAD", "Y@GRAD"}))
    assert ops.flops(op, variables, 10) == 2 * 10 * 4 * 6


def test_ops_that_differ_only_in_an_attribute_get_their_own_factors():
    for axis in (0, 1, 0):
        found = ops.factors(*sketch("softmax", {"X": (4, 4)}, {"Out": (4, 4)}, axis=axis))
        assert found.slots["X"][0].index(None) == axis


DECLINED = {
    "a shape in a tensor": sketch("reshape2", {"X": (4, 6), "Shape": (1,)}, {"Out": (24,)}, shape=[-1]),
    "an axis in a variable": sketch("reduce_sum", {"X": (4,)}, {"Out": ()}, dim=Attr("dim", AttrKind.VAR, "axis")),
    "a missing slot": sketch("elementwise_add", {"X": (4,)}, {"Out": (4,)}),
    "another rank": sketch("relu", {"X": (4, 6)}, {"Out": (24,)}),
    "another size": sketch("relu", {"X": (4, 6)}, {"Out": (4, 8)}),
    "a squeeze of whatever is 1": sketch("squeeze2", {"X": (2, 1)}, {"Out": (2,)}, axes=[]),
    "a stack that Paddle misdeclares": sketch("matmul_v2", {"X": (2, 1, 4, 6), "Y": (2, 6, 8)}, {"Out": (2, 1, 4, 8)}),
    "an undeclared variable": (make_op("relu", {"X": "x"}, {"Out": "y"}, 0), {}),
    "a sparse tensor": (
        make_op("scale", {"X": "x"}, {"Out": "x"}, 0),
        {"x": Var("x", DType.FLOAT32, (4, 6), kind=VarKind.SELECTED_ROWS)},
    ),
}


@pytest.mark.parametrize("form", DECLINED)
def test_an_uncertain_form_has_no_factors(form):
    assert ops.factors(*DECLINED[form]) is None


@pytest.mark.parametrize(
    "misfit",
    [
        sketch("matmul_v2", {"X": (-1, 4), "Y": (6, 2)}, {"Out": (-1, 2)}),
        sketch("elementwise_add", {"X": (-1, 4), "Y": (6,)}, {"Out": (-1, 4)}),
        sketch("relu_grad", {"Out": (-1, 4), "Out@GRAD": (-1, 4)}, {"X@GRAD": (-1, 2)}),
        sketch("sgd", {"Param": (4, 6), "Grad": (2, 6)}, {"ParamOut": (4, 6)}),
        reshape((-1, 8, 8), (-1, 8, 4, 4), [0, 0, 4, 4]),
    ],
    ids=lambda misfit: misfit[0].type,
)
def test_inputs_that_do_not_fit_are_an_error(misfit):
    with pytest.raises(ValueError, match="must be equal"):
        ops.output_shapes(*misfit)


def damaged(op, variables, draw):
    name = draw.choice(op.reads + op.writes)
    shape = tuple(draw.choice((-1, 0, 1, 3)) for _ in range(draw.randrange(4)))
    attr = draw.choice([*op.attrs, "axis"])
    value = draw.choice((0, -7, 9, 1.5, "text", (), (0,), (-1, -1), (9, 9, 9), ("a",)))
    slot = draw.choice([*op.inputs, "X"])
    return draw.choice(
        (
            (op, variables | {name: variables[name].replace(shape=shape)}),
            (op, {key: var for key, var in variables.items() if key != name}),
            (op.replace(attrs=op.attrs | {attr: Attr(attr, AttrKind.INT, value)}), variables),
            (op.replace(attrs={}), variables),
            (op.replace(inputs=op.inputs | {slot: op.inputs.get(slot, ()) * draw.choice((0, 2))}), variables),
        )
    )


def test_damaged_ops_get_an_answer_that_fits_them():
    draw = random.Random(0)
    for case in CASES:
        program, _ = case.build()
        for whole in program.ops * 30:
            op, variables = damaged(whole, program.vars, draw)
            ops.local_attrs(op, variables)
            assert isinstance(ops.flops(op, variables, 2), int | None)
            with contextlib.suppress(ValueError):
                assert set(ops.output_shapes(op, variables) or ()) <= set(op.outputs)
            found = ops.factors(op, variables)
            for slot, entries in found.slots.items() if found else ():
                ranks = [len(variables[name].shape) for name in (op.inputs | op.outputs)[slot]]
                assert [len(dims) for dims in entries] == ranks
