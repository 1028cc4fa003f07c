"""Matrix products and embeddings."""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from ..ir import Shape
from ..ir.variable import elements
from .row import Dims, Effect, Factors, Operands, UnsureError
from .rules import FOLLOW, HALF, Shapes, moving, per_element, pure, relate
from .sizes import broadcast, leading, own_dims, product, same_size, shapes_agree, trailing_dims

T = TypeVar("T")


def transposes(o: Operands) -> tuple[bool, bool]:
    if o.static("head_number", 1) != 1:
        raise UnsureError("head_number")
    swap_x = o.static("trans_x", False) or o.static("transpose_X", False)
    swap_y = o.static("trans_y", False) or o.static("transpose_Y", False)
    return bool(swap_x), bool(swap_y)


def _swapped(items: Sequence[T], swap: bool) -> tuple[T, ...]:
    return (*items[:-2], items[-1], items[-2]) if swap and len(items) > 1 else tuple(items)


def _matrices(o: Operands) -> tuple[Shape, Shape]:
    """The shapes of X and Y after the transposes."""
    swap_x, swap_y = transposes(o)
    x, y = o.shape("X"), o.shape("Y")
    if (swap_x and len(x) == 1) or (swap_y and len(y) == 1):  # Paddle's versions disagree on what that means
        raise UnsureError("a transposed vector")
    return _swapped(x, swap_x), _swapped(y, swap_y)


def _matmul(o: Operands) -> Factors:
    x, y = _matrices(o)
    swap_x, swap_y = transposes(o)
    stacked = max(len(x), len(y), 2) - 2
    rows = (stacked,) if len(x) > 1 else ()
    columns = (stacked + 1,) if len(y) > 1 else ()
    inner = stacked + 2
    return relate(
        o,
        X=_swapped((*trailing_dims(x[:-2], stacked), *rows, inner), swap_x),
        Y=_swapped((*trailing_dims(y[:-2], stacked), inner, *columns), swap_y),
        Out=(*range(stacked), *rows, *columns),
        summed=["Out"],
    )


def _matmul_shapes(o: Operands) -> Shapes:
    x, y = _matrices(o)
    same_size(x[-1], y[-2:][0])
    stack = broadcast(x[:-2], y[:-2])
    if len(x) != len(y) and not shapes_agree(stack, max(x, y, key=len)[:-2]):
        raise UnsureError("Paddle declares the stack of the longer operand, though it computes another")
    return {"Out": [stack + x[-2:-1] + y[-2:][1:]]}


def _mul_cuts(o: Operands) -> tuple[int, int]:
    """`mul` flattens each operand to a matrix. These are the counts of dimensions that make up the rows."""
    return o.static("x_num_col_dims", 1), o.static("y_num_col_dims", 1)


def _mul(o: Operands) -> Factors:
    x, y = o.shape("X"), o.shape("Y")
    x_cut, y_cut = _mul_cuts(o)
    inner = len(x) + len(y)
    x_inner, y_inner = leading(x, range(x_cut, len(x))), leading(y, range(y_cut))
    rows, columns = own_dims(x[:x_cut]), tuple(range(len(x) + y_cut, inner))
    return relate(
        o,
        X=(*rows, *(inner if i == x_inner else None for i in range(x_cut, len(x)))),
        Y=(*(inner if i == y_inner else None for i in range(y_cut)), *columns),
        Out=(*rows, *columns),
        summed=["Out"],
        uneven=[] if x[x_cut:] == y[:y_cut] else [inner],
    )


def _mul_shapes(o: Operands) -> Shapes:
    x, y = o.shape("X"), o.shape("Y")
    x_cut, y_cut = _mul_cuts(o)
    same_size(product(x[x_cut:]), product(y[:y_cut]))
    return {"Out": [x[:x_cut] + y[y_cut:]]}


def _addmm(o: Operands) -> Factors:
    # The inner dimension stays whole, or each partial sum would hold Input.
    return relate(o, Input=trailing_dims(o.shape("Input"), 2), X=(0, None), Y=(None, 1), Out=(0, 1))


def _dot(o: Operands) -> Factors:
    dims = own_dims(o.shape("X"))
    return relate(o, X=dims, Y=dims, Out=dims[:-1], summed=["Out"])


def _einsum_sizes(o: Operands) -> dict[str | int, int]:
    """The size of each label. The dimensions under an ellipsis are numbered from its end, by -1, -2 and so on."""
    sizes: dict[str | int, int] = {}
    shapes = o.shapes("x_shape") or o.shapes("Operands")  # the gradient op has them under another name
    for term, shape in zip(o.static("equation").partition("->")[0].split(","), shapes, strict=True):
        before, _, after = term.partition("...")
        unnamed = range(len(before) + len(after) - len(shape), 0)
        for label, size in zip((*before, *unnamed, *after), shape, strict=True):
            known = sizes.get(label, 1)
            sizes[label] = size if known == 1 else known if size == 1 else max(known, size)
    return sizes


def _einsum(o: Operands) -> Factors | None:
    terms, arrow, result = o.static("equation").replace(" ", "").partition("->")
    labels: dict[str | int, int] = {}

    def dims(term: str, rank: int) -> Dims:
        before, _, after = term.partition("...")
        unnamed = range(len(before) + len(after) - rank, 0)
        return tuple(labels.setdefault(label, len(labels)) for label in (*before, *unnamed, *after))

    shapes = o.shapes("x_shape") or o.shapes("Operands")
    operands = tuple(dims(term, len(shape)) for term, shape in zip(terms.split(","), shapes, strict=True))
    if not arrow or any(len(set(each)) < len(each) for each in operands):  # a diagonal needs both dimensions whole
        return None
    # The gradient op reads the forward op's workspace, so it must be sharded alike. XShape sees to that.
    if o.has("XShape") and o.shapes("XShape") != shapes:
        return None
    slots = dict.fromkeys(("Operands", "XShape", "x_shape"), operands)
    return Factors(slots | {"Out": (dims(result, len(o.shape("Out"))),)}, frozenset({"Out"}))


def _einsum_shapes(o: Operands) -> Shapes:
    sizes, (_, arrow, result) = _einsum_sizes(o), o.static("equation").partition("->")
    before, ellipsis, after = result.partition("...")
    unnamed = sorted(label for label in sizes if isinstance(label, int)) if ellipsis else []
    copies = {"XShape": list(o.shapes("Operands"))} if o.has("XShape") else {}
    return {"Out": [tuple(sizes[label] for label in (*before, *unnamed, *after))], **copies} if arrow else {}


def _einsum_flops(o: Operands, batch: int) -> int:
    return 2 * elements(tuple(_einsum_sizes(o).values()), batch)


def _ids(o: Operands) -> Shape:
    """Paddle 1.x ends the ids in a dimension of size 1, which the result lacks."""
    return o.shape("Ids")[:-1] if o.op.type in ("lookup_table", "lookup_table_grad") else o.shape("Ids")


def _embedding(o: Operands, *, by_rows: bool = False) -> Factors | None:
    if o.static("is_sparse", False):
        return None
    ids: Dims = own_dims(_ids(o))
    columns, rows = len(ids), len(ids) + 1
    table = (rows if by_rows else None, columns)
    return relate(o, Ids=own_dims(o.shape("Ids")), W=table, Out=(*ids, columns), summed=["Out"])


def _embedding_shapes(o: Operands) -> Shapes:
    return {"Out": [(*_ids(o), o.shape("W")[1])]}


def _rnn_shapes(o: Operands) -> Shapes:
    width = o.static("hidden_size") * (2 if o.static("is_bidirec", False) else 1)
    return {"Out": [(*o.shape("Input")[:2], width)], "State": o.shapes("PreState")}


def _rnn_flops(o: Operands, batch: int) -> int:
    return 2 * elements(o.shape("Input")[:2], batch) * sum(weight.elements() for weight in o.variables("WeightList"))


def _gru_shapes(o: Operands) -> Shapes:
    """The steps of all sequences lie in the rows of Input, with three gates in each."""
    (steps, gates), (width, columns) = o.shape("Input"), o.shape("Weight")
    states: Shapes = {slot: [(steps, width)] for slot in ("Hidden", "BatchHidden", "BatchResetHiddenPrev")}
    return states | {"BatchGate": [(steps, same_size(gates, columns))]}


_matmul_flops = per_element(2, lambda o: (*o.shape("Out"), _matrices(o)[0][-1]))
_mul_flops = per_element(2, lambda o: o.shape("X")[: _mul_cuts(o)[0]] + o.shape("Y"))
_gru_flops = per_element(2, lambda o: o.shape("Input")[:1] + o.shape("Weight"))
_lookup = partial(moving, shapes=_embedding_shapes, grad_shape_only="W")

ROWS = {
    "bmm matmul_v2": pure(_matmul, _matmul_shapes, HALF, flops=_matmul_flops),
    "matmul": pure(_matmul, _matmul_shapes, HALF, flops=_matmul_flops, constants="alpha"),
    "mul": pure(_mul, _mul_shapes, HALF, flops=_mul_flops),
    "addmm": pure(_addmm, _matmul_shapes, HALF, flops=_matmul_flops, constants="Alpha Beta"),
    "dot": pure(_dot, lambda o: {"Out": [o.shape("X")[:-1]]}),
    "bilinear_tensor_product": pure(
        shapes=lambda o: {"Out": [(o.shape("X")[0], o.shape("Weight")[0])]},
        flops=per_element(2, lambda o: o.shape("X")[:1] + o.shape("Weight")),
    ),
    "einsum": pure(_einsum, _einsum_shapes, HALF, flops=_einsum_flops),
    "lookup_table_v2": _lookup(partial(_embedding, by_rows=True), precision=FOLLOW, row_sharded_as="c_embedding"),
    "c_embedding": _lookup(_embedding, precision=FOLLOW),
    "lookup_table": _lookup(_embedding),
    "gru": pure(shapes=_gru_shapes, flops=_gru_flops),
    # It keeps the state of its dropout.
    "rnn": pure(shapes=_rnn_shapes, effect=Effect.STATEFUL, draws=True, flops=_rnn_flops),
}
