"""Ops that pick elements by position."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir import Shape
from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError
from .operands import number


def within(indices: Array, count: int) -> Array:
    """numpy would count a negative index from the end, where Paddle stops."""
    outside = indices[(indices < 0) | (indices >= count)]
    if outside.size:
        raise IndexError(f"the index {outside[0]} is not between 0 and {count - 1}")
    return indices


def _summed(shape: Shape, index: Any, values: Array) -> Array:
    total = np.zeros(shape, values.dtype)
    np.add.at(total, index, values)
    return total


def summed_at(shape: Shape, flat_positions: Array, values: Array) -> Array:
    return _summed((math.prod(shape),), flat_positions, values).reshape(shape)


def _along(indices: Array, axis: int) -> tuple[Array, ...]:
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return tuple(grid)


def summed_along(shape: Shape, indices: Array, values: Array, axis: int) -> Array:
    """The gradient of taking along an axis."""
    return _summed(shape, _along(indices, axis), values)


def _table_rows(call: Call) -> tuple[Array, Array]:
    """The row of each id, and whether it has one. The others give zeros."""
    ids, count = call["Ids"], len(call["W"])
    if call.op.type.startswith("c_embedding"):
        rows = ids - call.attr("start_index", 0)
        return rows, (rows >= 0) & (rows < count)
    rows, padding = ids if "_v2" in call.op.type else ids.squeeze(-1), call.attr("padding_idx", -1)
    present = np.asarray((rows != padding) | (padding == -1))
    within(rows[present], count)
    return rows, present


def _embedding(call: Call) -> Results:
    table, (rows, present) = call["W"], _table_rows(call)
    return {"Out": np.where(present[..., None], table[np.where(present, rows, 0)], 0)}


def _embedding_grad(call: Call) -> Results:
    if call.attr("is_sparse", False):
        raise UnsupportedError("is_sparse")
    rows, present = _table_rows(call)
    return {"W@GRAD": _summed(call["W"].shape, rows[present], call["Out@GRAD"][present])}


def _selection(call: Call) -> tuple[slice | Array, ...]:
    x, index = call["X"], call["Index"]
    if call.op.type.startswith("gather_nd"):
        if not index.shape[-1]:
            raise UnsupportedError("an empty Index")
        return tuple(np.moveaxis(index, -1, 0))
    axis = int(number(call, "axis", call.attr("dim", 0), "Axis")) % x.ndim
    index = index.squeeze(1) if index.ndim == 2 else index
    return (*(slice(None),) * axis, within(index, x.shape[axis]) if call.op.type.startswith("gather") else index)


def _repeated(call: Call) -> tuple[slice | Array, ...]:
    axis = call.attr("dim", 0) % call["X"].ndim
    repeats = call["RepeatsTensor"] if call.all("RepeatsTensor") else call.attr("Repeats")
    return (*(slice(None),) * axis, np.arange(call["X"].shape[axis]).repeat(repeats))


def _masked(call: Call) -> Array:
    if call["Mask"].shape != call["X"].shape:
        raise UnsupportedError("a Mask of another shape than X")
    return call["Mask"]


def _one_hot(call: Call) -> Results:
    x, depth = call["X"], int(number(call, "depth", -1, "depth_tensor"))
    ids = x if call.attr("allow_out_of_range", False) else within(x, depth)
    return {"Out": (ids[..., None] == np.arange(depth)).astype(np.float32)}


def _sorted(call: Call, count: int | None, *, descending: bool) -> Results:
    """NaN counts as the largest value, and equal values keep their order."""
    x, axis = call["X"], call.attr("axis", -1)
    if not x.ndim:
        return {"Out": x, "Indices": np.zeros((), np.int64)}
    if descending:
        order = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, kind="stable"), axis)
    else:
        order = x.argsort(axis, kind="stable")
    order = order if count is None else order.take(np.arange(count), axis)
    return {"Out": np.take_along_axis(x, order, axis), "Indices": order}


def _sorted_grad(call: Call) -> Results:
    x, grad = call["X"], call["Out@GRAD"]
    return {"X@GRAD": summed_along(x.shape, call["Indices"], grad, call.attr("axis", -1)) if x.ndim else grad}


def _picking(index: Callable[[Call], Any], source: str = "X", result: str = "Out") -> Kernel:
    """An op that picks elements by a numpy index. Its gradient adds up where they came from."""
    return Kernel(
        lambda call: {result: call[source][index(call)]},
        lambda call: {f"{source}@GRAD": _summed(call[source].shape, index(call), call[f"{result}@GRAD"])},
    )


KERNELS = {
    "c_embedding lookup_table lookup_table_v2": Kernel(_embedding, _embedding_grad),
    "gather gather_nd index_select": _picking(_selection),
    "repeat_interleave": _picking(_repeated),
    "take_along_axis": _picking(lambda call: _along(call["Index"], call.attr("Axis")), "Input", "Result"),
    "masked_select": _picking(_masked, result="Y"),
    "where_index": Kernel(lambda call: {"Out": np.argwhere(call["Condition"])}),
    "one_hot_v2": Kernel(_one_hot),
    "top_k top_k_v2": Kernel(
        lambda call: _sorted(call, int(number(call, "k", 1, "K")), descending=call.attr("largest", True)), _sorted_grad
    ),
    "argsort": Kernel(lambda call: _sorted(call, None, descending=call.attr("descending", False)), _sorted_grad),
}
