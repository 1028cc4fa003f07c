"""Ops that give the same elements another shape."""

from collections.abc import Callable
from math import prod

import numpy as np

from ...ir import Shape
from ...ir.numbers import Array
from ...ops.sizes import position
from ..call import Call, Kernel, Results
from .operands import integers


def shape_note(x: Array) -> Array:
    """XShape, which has no elements and tells the gradient op the shape of X."""
    return np.empty((0, *x.shape), x.dtype)


def _restore(call: Call) -> Results:
    x = call.get("X")
    return {"X@GRAD": call["Out@GRAD"].reshape(call["XShape"].shape[1:] if x is None else x.shape)}


def _reshaping(new_shape: Callable[[Call, Shape], Shape], *, gradient: bool = True) -> Kernel:
    def forward(call: Call) -> Results:
        x = call["X"]
        return {"Out": x.reshape(new_shape(call, x.shape)), "XShape": shape_note(x)}

    return Kernel(forward, _restore if gradient else None)


def _asked(call: Call, shape: Shape) -> Shape:
    return tuple(size or shape[i] for i, size in enumerate(integers(call, "shape", "ShapeTensor", "Shape")))


def _flattened(call: Call, shape: Shape) -> Shape:
    start, stop = (position(call.attr(name, 1), len(shape)) for name in ("start_axis", "stop_axis"))
    return (*shape[:start], prod(shape[start : stop + 1]), *shape[stop + 1 :])


def _matrix(call: Call, shape: Shape) -> Shape:
    axis = call.attr("axis", 1)
    return prod(shape[:axis]), prod(shape[axis:])


def _squeezed(call: Call, shape: Shape) -> Shape:
    axes = [position(axis, len(shape)) for axis in integers(call, "axes")] or range(len(shape))
    return tuple(size for i, size in enumerate(shape) if size != 1 or i not in axes)


def _unsqueezed(call: Call, shape: Shape) -> Shape:
    for axis in integers(call, "axes", "AxesTensorList", "AxesTensor"):
        at = position(axis, len(shape) + 1)
        shape = (*shape[:at], 1, *shape[at:])
    return shape


KERNELS = {
    "reshape2": _reshaping(_asked),
    "reshape": _reshaping(_asked, gradient=False),
    "flatten_contiguous_range": _reshaping(_flattened),
    "flatten2": _reshaping(_matrix),
    "squeeze2": _reshaping(_squeezed),
    "unsqueeze2": _reshaping(_unsqueezed),
}
