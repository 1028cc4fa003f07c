"""Ops that take a range of elements, or set whole rows."""

from collections.abc import Sequence
from itertools import dropwhile

import numpy as np

from ...ir import Shape
from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError
from .creation import listed_values
from .indexing import within
from .operands import integers, summed_to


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


def _assigned(call: Call, x: Array) -> tuple[tuple[slice, ...], Shape]:
    """The range that set_value writes, and the shape to which its value is broadcast."""
    axes, index = call.attr("axes"), [slice(None)] * x.ndim
    bounds = _bounds(call, "starts"), _bounds(call, "ends"), _bounds(call, "steps", (1,) * len(axes))
    for axis, start, end, step in zip(axes, *bounds, strict=True):
        if axis in call.attr("decrease_axes", ()):
            start = range(x.shape[axis])[start]
            index[axis] = slice(start, start + 1)
        else:
            index[axis] = _range(x.shape[axis], start, end, step)
    if call.attr("none_axes", ()):
        raise UnsupportedError("none_axes")
    sizes = enumerate(x[tuple(index)].shape)
    return tuple(index), tuple(size for axis, size in sizes if axis not in call.attr("decrease_axes", ()))


def _set_value(call: Call) -> Results:
    out, value = call["Input"].copy(), call.get("ValueTensor")
    index, shape = _assigned(call, out)
    if value is None:
        value = listed_values(call)
    if out[index].size:
        out[index] = np.broadcast_to(value.reshape(_without_leading_ones(value)), shape).reshape(out[index].shape)
    return {"Out": out}


def _set_value_grad(call: Call) -> Results:
    grad, value = call["Out@GRAD"], call.get("ValueTensor")
    (index, shape), kept = _assigned(call, grad), grad.copy()
    kept[index] = 0
    if value is None:
        return {"Input@GRAD": kept}
    of_value = summed_to(grad[index].reshape(shape), _without_leading_ones(value))
    return {"Input@GRAD": kept, "ValueTensor@GRAD": of_value.reshape(value.shape)}


def _without_leading_ones(value: Array) -> Shape:
    return tuple(dropwhile(lambda size: size == 1, value.shape))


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
    "set_value": Kernel(_set_value, _set_value_grad),
    "scatter": Kernel(_scatter, _scatter_grad),
}
