"""Ops that take a range of elements, or set whole rows."""

from collections.abc import Sequence

import numpy as np

from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError
from .indexing import within
from .operands import integers


def _bounds(call: Call, name: str, default: Sequence[int] = ()) -> tuple[int, ...]:
    return integers(call, name, f"{name.title()}Tensor", f"{name.title()}TensorList", default=default)


def _range(size: int, start: int, end: int, stride: int) -> slice:
    if stride > 0:
        return slice(start, end, stride)
    if min(start, end) < -size and end != -1:
        raise UnsupportedError("a backward slice with a bound before the first element")
    return slice(start, None if end == -1 else end, stride)  # here -1 is the place before the first element


def _index(call: Call) -> tuple[slice | int, ...]:
    x, axes = call["Input"], call.attr("axes")
    dropped = {axis % x.ndim for axis in call.attr("decrease_axis", ())}
    index: list[slice | int] = [0 if axis in dropped else slice(None) for axis in range(x.ndim)]
    bounds = _bounds(call, "starts"), _bounds(call, "ends"), _bounds(call, "strides", (1,) * len(axes))
    for axis, start, end, stride in zip(axes, *bounds, strict=True):
        index[axis] = start if axis % x.ndim in dropped else _range(x.shape[axis], start, end, stride)
    return tuple(index)


def _slice_grad(call: Call) -> Results:
    grad, index = np.zeros(call["Input"].shape, call["Out@GRAD"].dtype), _index(call)
    grad[index] = call["Out@GRAD"].reshape(grad[index].shape)
    return {"Input@GRAD": grad}


def _rows(call: Call, count: int) -> Array:
    return within(call["Ids"].ravel(), count)


def _scatter(call: Call) -> Results:
    out = call["X"].copy()
    rows = _rows(call, len(out))
    updates = call["Updates"].reshape(-1, *out.shape[1:])[: len(rows)]
    if call.attr("overwrite", True):
        out[rows] = updates
    else:
        out[rows] = 0
        np.add.at(out, rows, updates)
    return {"Out": out}


def _scatter_grad(call: Call) -> Results:
    grad = call["Out@GRAD"]
    rows, kept = _rows(call, len(grad)), grad.copy()
    kept[rows] = 0
    return {"X@GRAD": kept, "Updates@GRAD": grad[rows].reshape(call["Updates"].shape)}


KERNELS = {
    "slice strided_slice": Kernel(lambda call: {"Out": call["Input"][_index(call)]}, _slice_grad),
    "scatter": Kernel(_scatter, _scatter_grad),
}
