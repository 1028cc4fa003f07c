"""Which layouts an op can run in. A mapping is spelled with a letter or `-` for each dimension."""

import pytest

from meshpass import ops
from meshpass.analysis.layouts import agreed_sharding, laid_out, mapping_problem, operands, partial_axes, whole
from meshpass.ir import DType, Mesh, Role, Var, make_op

MESH = Mesh(("a", "b"), (2, 2))
AS_IS, PARTIAL, RESHARDED, INVALID = "runs as it is", "gives a partial result", "needs resharding", "is invalid"
TRANSPOSE_FLAGS = {"matmul": ("transpose_X", "transpose_Y"), "matmul_v2": ("trans_x", "trans_y")}

# X, Y and Out, before any transpose
MATMULS = [
    ("--", "--", "--", AS_IS),
    ("--", "-a", "-a", AS_IS),
    ("b-", "-a", "ba", AS_IS),
    ("a-", "--", "a-", AS_IS),
    ("-a", "a-", "--", PARTIAL),
    ("ba", "a-", "b-", PARTIAL),
    ("-a", "ab", "-b", PARTIAL),
    ("-a", "-a", "-a", RESHARDED),
    ("--", "a-", "--", RESHARDED),
    ("--", "-a", "--", RESHARDED),
    ("-a", "b-", "--", RESHARDED),
    ("-a", "a-", "-a", RESHARDED),
    ("--", "bb", "-b", INVALID),
    ("a-", "-a", "aa", INVALID),
    ("b--", "-a", "b-a", AS_IS),
    ("-b-", "-a", "-ba", AS_IS),
    ("b-a", "a-", "b--", PARTIAL),
    ("--a", "-a", "--a", RESHARDED),
    ("b--", "-a", "--a", RESHARDED),
    ("---", "-a", "-a", INVALID),
    ("a--", "a--", "a--", AS_IS),
    ("a-b", "ab-", "a--", PARTIAL),
    ("a--", "---", "a--", RESHARDED),
    ("a--", "b--", "a--", RESHARDED),
    ("--", "a-b", "a-b", AS_IS),
    ("ab--", "ab--", "ab--", AS_IS),
    ("a---", "a--b", "a--b", AS_IS),
    ("-ab-", "-a--", "-ab-", AS_IS),
    ("a--b", "a-b-", "a---", PARTIAL),
    ("----", "---b", "a--b", RESHARDED),
    ("ab--", "ba--", "ab--", RESHARDED),
    ("ab--", "b--", "ab--", AS_IS),
    ("b---", "-a", "b--a", AS_IS),
    ("---a", "a-", "----", PARTIAL),
]
# X, Y, Out, and how many dimensions of X and of Y make up the rows
MULS = [
    ("--", "-a", "-a", 1, 1, AS_IS),
    ("b-", "-a", "ba", 1, 1, AS_IS),
    ("-a", "a-", "--", 1, 1, PARTIAL),
    ("-a", "-a", "-a", 1, 1, RESHARDED),
    ("--", "aa", "-a", 1, 1, INVALID),
    ("-b-", "-a", "-ba", 2, 1, AS_IS),
    ("b-a", "a-", "b--", 2, 1, PARTIAL),
    ("---", "-a", "---", 2, 1, RESHARDED),
    ("-a-", "a--", "--", 1, 2, PARTIAL),
    ("--a", "a--", "--", 1, 2, RESHARDED),
    ("b---", "-a", "b--a", 3, 1, AS_IS),
    ("---a", "a-", "----", 3, 1, PARTIAL),
    ("b-a-", "a---", "b---", 2, 2, PARTIAL),
    ("----", "--ab", "--ab", 2, 2, AS_IS),
    ("---a", "a---", "----", 2, 2, RESHARDED),
]
SOFTMAXES = [
    ("--", "--", -1, AS_IS),
    ("a-", "a-", -1, AS_IS),
    ("-a", "-a", 0, AS_IS),
    ("-b", "-b", -1, RESHARDED),
    ("a-", "a-", 0, RESHARDED),
    ("a-", "--", -1, RESHARDED),
    ("a-", "b-", -1, RESHARDED),
    ("--", "b", -1, INVALID),
    ("ab--", "ab--", -1, AS_IS),
    ("ab--", "ab--", 1, RESHARDED),
]


def runs_as_is(op, variables, mappings):
    """Whether the op needs no resharding, but for the sum of a partial result. An operand with no mapping is whole."""
    factors = ops.factors(op, variables)
    every = [(variables[name], dims) for slots in (op.inputs, op.outputs) for _, name, dims in operands(slots, factors)]
    sharding = agreed_sharding(((dims, mappings.get(var.name, ())) for var, dims in every), factors)
    return all(mappings.get(var.name, whole(var)) == laid_out(var, dims, sharding) for var, dims in every)


def verdict(op, ranks, spelled):
    variables = {name: Var(name, DType.FLOAT32, (4,) * rank) for name, rank in ranks.items()}
    mappings = {name: tuple(None if axis == "-" else axis for axis in text) for name, text in spelled.items()}
    if any(mapping_problem(variables[name], mapping, MESH) for name, mapping in mappings.items()):
        return INVALID
    if not runs_as_is(op, variables, mappings):
        return RESHARDED
    factors = ops.factors(op, variables)
    sharding = agreed_sharding(((dims, mappings[name]) for _, name, dims in operands(op.inputs, factors)), factors)
    partial = any(partial_axes(slot, dims, factors, sharding) for slot, _, dims in operands(op.outputs, factors))
    return PARTIAL if partial else AS_IS


def product(op_type, **attrs):
    return make_op(op_type, {"X": "x", "Y": "y"}, {"Out": "out"}, Role.FORWARD, **attrs)


def transposed(text, swap):
    return text[:-2] + text[-1] + text[-2] if swap else text


@pytest.mark.parametrize("op_type", TRANSPOSE_FLAGS)
@pytest.mark.parametrize(("x", "y", "out", "expected"), MATMULS)
def test_matmul_under_every_transpose(op_type, x, y, out, expected):
    ranks = {"x": len(x), "y": len(y), "out": max(len(x), len(y))}
    for swaps in [(False, False), (False, True), (True, False), (True, True)]:
        op = product(op_type, **dict(zip(TRANSPOSE_FLAGS[op_type], swaps)))
        spelled = {"x": transposed(x, swaps[0]), "y": transposed(y, swaps[1]), "out": out}
        assert verdict(op, ranks, spelled) == expected, swaps


@pytest.mark.parametrize(("x", "y", "out", "x_rows", "y_rows", "expected"), MULS)
def test_mul(x, y, out, x_rows, y_rows, expected):
    op = product("mul", x_num_col_dims=x_rows, y_num_col_dims=y_rows)
    ranks = {"x": len(x), "y": len(y), "out": x_rows + len(y) - y_rows}
    assert verdict(op, ranks, {"x": x, "y": y, "out": out}) == expected


@pytest.mark.parametrize(("x", "out", "axis", "expected"), SOFTMAXES)
def test_softmax(x, out, axis, expected):
    op = make_op("softmax", {"X": "x"}, {"Out": "out"}, Role.FORWARD, axis=axis)
    assert verdict(op, {"x": len(x), "out": len(x)}, {"x": x, "out": out}) == expected


@pytest.mark.parametrize("op_type", ["matmul", "matmul_v2", "mul"])
@pytest.mark.parametrize(("x", "y", "out", "expected"), [("--", "-a", "-a", PARTIAL), ("-a", "a-", "--", AS_IS)])
def test_the_gradient_of_x_is_partial_by_column_and_not_by_row(op_type, x, y, out, expected):
    op = make_op(f"{op_type}_grad", {"X": "x", "Y": "y", "Out@GRAD": "dout"}, {"X@GRAD": "dx"}, Role.BACKWARD)
    spelled = {"x": x, "y": y, "dout": out, "dx": x}
    assert verdict(op, dict.fromkeys(spelled, 2), spelled) == expected
