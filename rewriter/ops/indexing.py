"""Ops that pick or set elements by position."""

from collections.abc import Mapping
from contextlib import suppress

from ..ir import Op, Var
from .row import Factors, Operands, UnsureError
from .rules import FOLLOW, REARRANGING, Shapes, alike, along, like, moving, pure, relate
from .sizes import or_open, own_dims, position, positions, replaced
from .traits import Trait


def kept_by_slice(o: Operands) -> list[int]:
    """The dimensions of Input that a slice does not drop."""
    rank = len(o.shape("Input"))
    dropped = positions(o.static("decrease_axis", ()), rank)
    return [i for i in range(rank) if i not in dropped]


def _slice(o: Operands) -> Factors:
    shape = o.shape("Input")
    dims = own_dims(shape, positions(o.static("axes"), len(shape)))
    return relate(o, Input=dims, Out=tuple(dims[i] for i in kept_by_slice(o)))


def _bounds(o: Operands, name: str, count: int) -> tuple[int | None, ...]:
    with suppress(UnsureError):
        bounds = o.given(name.lower(), f"{name}Tensor", f"{name}TensorList", default=(1,) * count)
        if len(bounds) == count:
            return bounds
    return (None,) * count


def _slice_shapes(o: Operands) -> Shapes:
    sizes = list(o.shape("Input"))
    axes = positions(o.static("axes"), len(sizes))
    starts, ends, strides = (_bounds(o, name, len(axes)) for name in ("Starts", "Ends", "Strides"))
    for axis, start, end, stride in zip(axes, starts, ends, strides):
        # Paddle's bounds differ from Python's when a slice runs backwards.
        if start is None or end is None or stride is None or stride < 0 or sizes[axis] < 0:
            sizes[axis] = -1
        else:
            sizes[axis] = len(range(sizes[axis])[start:end:stride])
    return {"Out": [tuple(sizes[i] for i in kept_by_slice(o))]}


def _picked_axis(o: Operands) -> int:
    o.without("Axis")
    return position(o.static("axis", o.static("dim", 0)), len(o.shape("X")))


def _select(o: Operands, *, outer_whole: bool = False) -> Factors:
    x, axis = o.shape("X"), _picked_axis(o)
    dims = own_dims(x, whole=range(axis + 1) if outer_whole else (axis,))
    index = (axis, None)[: len(o.shape("Index"))]
    return relate(o, X=dims, Index=index, Out=(*dims[:axis], *index[:1], *dims[axis + 1 :]))


def _gather(o: Operands) -> Factors:
    """On a CPU, Paddle 2.6's gradient does not keep the dimensions before the axis apart."""
    return _select(o, outer_whole=True)


def _gather_shapes(o: Operands) -> Shapes:
    x, (axis,) = o.shape("X"), o.given("axis", "Axis", default=o.static("dim", 0))
    return {} if axis is None else {"Out": [replaced(x, position(axis, len(x)), *o.shape("Index")[:1])]}


def _gather_nd(o: Operands) -> Factors | None:
    x, index = o.shape("X"), o.shape("Index")
    if index[-1] < 0:
        return None
    dims = own_dims(x, whole=range(index[-1]))
    picks = tuple(range(len(x), len(x) + len(index) - 1))
    return relate(o, X=dims, Index=(*picks, None), Out=(*picks, *dims[index[-1] :]))


def _gather_nd_shapes(o: Operands) -> Shapes:
    *picks, depth = o.shape("Index")
    return {"Out": [(*picks, *o.shape("X")[depth:])]} if depth >= 0 else {}


def _repeat_each(o: Operands) -> Factors:
    """The copies of an element lie side by side, so even the repeated dimension can be cut."""
    o.without("RepeatsTensor")
    dims = own_dims(o.shape("X"))
    return relate(o, X=dims, Out=dims, uneven=[_picked_axis(o)])


def _repeat_each_shapes(o: Operands) -> Shapes:
    o.without("RepeatsTensor")
    x, axis = o.shape("X"), _picked_axis(o)
    return {"Out": [replaced(x, axis, max(x[axis] * o.static("Repeats"), -1))]}


def _one_hot(o: Operands) -> Factors:
    dims = own_dims(o.shape("X"))
    return relate(o, X=dims, Out=(*dims, None))


def _one_hot_shapes(o: Operands) -> Shapes:
    return {"Out": [o.shape("X") + or_open(o.given("depth", "depth_tensor"))]}


def _top_k_shapes(o: Operands) -> Shapes:
    x = o.shape("X")
    count = or_open(o.given("k", "K"))
    out = replaced(x, position(o.static("axis", -1), len(x)), *count) if x else x
    return {"Out": [out], "Indices": [out]}


def index_bound(op: Op, slot: str, variables: Mapping[str, Var]) -> int:
    """How many values an index in this slot can take; 0 where that is not known."""
    if op.type == "one_hot_v2":
        return int(op.attr("depth", 0))
    indexed = {"Ids": ("W", 0), "Index": ("X", op.attr("axis", 0)), "Label": ("Logits", op.attr("axis", -1))}
    source, axis = indexed.get(slot, ("", 0))
    if slot == "Label" and source not in op.inputs:
        source, axis = "X", 1 if op.type == "nll_loss" else -1
    var = variables.get(op.input(source) or "")
    fits = var is not None and isinstance(axis, int) and -len(var.shape) <= axis < len(var.shape)
    return var.shape[axis] if var is not None and fits else 0


ROWS = {
    "slice strided_slice": moving(
        _slice, _slice_shapes, FOLLOW, grad_shape_only="Input", traits={*REARRANGING, Trait.SPLICES}
    ),
    "gather": moving(_gather, _gather_shapes, FOLLOW, grad_shape_only="X"),
    "index_select": moving(_select, _gather_shapes, FOLLOW, grad_shape_only="X"),
    "gather_nd": moving(_gather_nd, _gather_nd_shapes, FOLLOW, grad_shape_only="X"),
    "take_along_axis": moving(shapes=like("Index", "Result")),
    "scatter": moving(shapes=like("X"), grad_shape_only="Updates"),
    "set_value": moving(shapes=like("Input")),
    "masked_select": moving(shapes=lambda o: {"Y": [(-1,)]}),
    "where_index": moving(shapes=lambda o: {"Out": [(-1, len(o.shape("Condition")))]}),
    "repeat_interleave": moving(_repeat_each, _repeat_each_shapes, grad_shape_only="X"),
    "one_hot_v2": moving(_one_hot, _one_hot_shapes),
    "top_k top_k_v2": pure(alike("X Out Indices", along()), _top_k_shapes),
    "argsort": pure(alike("X Out Indices", along()), like("X", "Out Indices"), grad_shape_only="X"),
}
