"""Interpolation. Positions are worked out in float32, as Paddle's are, so that both pick the same neighbours."""

from collections.abc import Callable

import numpy as np

from ...ir import Shape
from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError
from .images import as_stored, image, mixed

Taps = list[tuple[Array, Array]]  # for each neighbour, its place and its weight at every position of the result
_CUBIC_SLOPE = -0.75


def _nearest(call: Call, steps: Array, ratio: np.float32) -> Taps:
    at = steps * ratio
    return [(np.floor(at.astype(np.float64) + 0.5 * call.attr("align_corners", True)), np.ones_like(at))]


def _linear(call: Call, steps: Array, ratio: np.float32) -> Taps:
    centred = call.attr("align_mode", 1) == 0 and not call.attr("align_corners", True)
    at = np.maximum((steps + 0.5) * ratio - 0.5, 0) if centred else steps * ratio
    return [(np.floor(at), 1 - at % 1), (np.floor(at) + 1, at % 1)]


def _cubic(call: Call, steps: Array, ratio: np.float32) -> Taps:
    at = steps * ratio if call.attr("align_corners", True) else (steps + 0.5) * ratio - 0.5
    taps = []
    for offset in (-1, 0, 1, 2):
        gap = np.abs(at % 1 - offset)
        near = ((_CUBIC_SLOPE + 2) * gap - (_CUBIC_SLOPE + 3)) * gap**2 + 1
        far = _CUBIC_SLOPE * (((gap - 5) * gap + 8) * gap - 4)
        taps.append((np.floor(at) + offset, near if offset in (0, 1) else far))
    return taps


_METHODS: dict[str, Callable[[Call, Array, np.float32], Taps]] = {
    "nearest": _nearest,
    "linear": _linear,
    "bilinear": _linear,
    "trilinear": _linear,
    "bicubic": _cubic,
}


def _scales(call: Call, count: int) -> Array | None:
    given = np.ravel(call["Scale"] if call.all("Scale") else call.attr("scale", ())).astype(np.float32)
    if call.all("SizeTensor") or not given.size or given.min() <= 0:
        return None
    return np.broadcast_to(given, count)


def _new_space(call: Call, space: Shape) -> Shape:
    given, scales = call.all("SizeTensor") or call.all("OutSize"), _scales(call, len(space))
    if given:
        return tuple(int(size) for sizes in given for size in sizes.ravel())
    if scales is not None:
        return tuple(int(np.float32(size) * by) for size, by in zip(space, scales))
    return tuple(call.attr(name, 0) for name in ("out_d", "out_h", "out_w")[-len(space) :])


def _weights(call: Call, space: Shape, new_space: Shape) -> list[Array]:
    method = _METHODS.get(call.attr("interp_method", "bilinear"))
    if method is None:
        raise UnsupportedError("interp_method")
    if space == new_space:
        return [np.eye(size) for size in space]
    scales = _scales(call, len(space)) if "_v2" in call.op.type else None  # the older ops go by the sizes alone
    matrices = []
    for axis, (size, count) in enumerate(zip(space, new_space, strict=True)):
        if count == 1:
            ratio = 0.0
        elif call.attr("align_corners", True):
            ratio = (size - 1) / (count - 1)
        else:
            ratio = size / count if scales is None else 1 / float(scales[axis])
        matrix = np.zeros((size, count))
        for places, weights in method(call, np.arange(count, dtype=np.float32), np.float32(ratio)):
            matrix[places.clip(0, size - 1).astype(np.int64), np.arange(count)] += weights
        matrices.append(matrix)
    return matrices


def _resize(call: Call) -> Results:
    x = image(call, "X")
    return {"Out": as_stored(call, mixed(x, _weights(call, x.shape[2:], _new_space(call, x.shape[2:]))))}


def _resize_grad(call: Call) -> Results:
    grad = image(call, "Out@GRAD")
    weights = _weights(call, image(call, "X").shape[2:], grad.shape[2:])
    return {"X@GRAD": as_stored(call, mixed(grad, [matrix.T for matrix in weights]))}


KERNELS = {
    "bicubic_interp_v2 bilinear_interp bilinear_interp_v2 linear_interp_v2 nearest_interp nearest_interp_v2 "
    "trilinear_interp_v2": Kernel(_resize, _resize_grad),
}
