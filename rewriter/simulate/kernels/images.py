"""What the ops on batches of images share, and those that only move their pixels."""

from collections.abc import Callable, Sequence

import numpy as np

from ...ir import Shape
from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError
from .indexing import summed_at

Pads = list[tuple[int, int]]  # before and after, for each spatial dimension
_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _channels_last(call: Call) -> bool:
    return any(call.attr(name) in ("NLC", "NWC", "NHWC", "NDHWC") for name in ("data_format", "data_layout"))


def image(call: Call, slot: str) -> Array:
    """The operand with its channels in dimension 1, wherever the op keeps them."""
    return np.moveaxis(call[slot], -1, 1) if _channels_last(call) else call[slot]


def as_stored(call: Call, value: Array) -> Array:
    """The inverse of `image`."""
    return np.moveaxis(value, 1, -1) if _channels_last(call) else value


def paddings(call: Call, space: Shape, window: Sequence[int], strides: Sequence[int]) -> Pads:
    algorithm, count = call.attr("padding_algorithm", "EXPLICIT"), len(space)
    if algorithm == "SAME":
        each = zip(space, window, strides, strict=True)
        totals = [max((size - 1) // stride * stride + width - size, 0) for size, width, stride in each]
        return [(total // 2, total - total // 2) for total in totals]
    given = (0,) * count if algorithm == "VALID" else call.attr("paddings", (0,) * count)
    return list(zip(given, given) if len(given) == count else zip(given[::2], given[1::2]))


def mixed(value: Array, weights: Sequence[Array]) -> Array:
    """Each spatial dimension multiplied by its own matrix, of shape (old size, new size)."""
    for matrix in weights:
        value = np.tensordot(value, matrix.astype(value.dtype), (2, 0))
    return value


def _pads3d(call: Call) -> Pads:
    given = call.attr("paddings") if call.get("Paddings") is None else call["Paddings"].tolist()
    if min(given) < 0:
        raise UnsupportedError("negative paddings")
    return list(zip(given[::2], given[1::2]))[::-1]  # Paddle lists the innermost dimension first


def _padded(call: Call, x: Array, constant: float) -> Array:
    pads, mode = [(0, 0), (0, 0), *_pads3d(call)], call.attr("mode", "constant")
    if mode == "constant":
        return np.pad(x, pads, constant_values=constant)
    return np.pad(x, pads, _PAD_MODES[mode])  # type: ignore[no-any-return, call-overload]


def _pad3d(call: Call) -> Results:
    return {"Out": as_stored(call, _padded(call, image(call, "X"), call.attr("value", 0.0)))}


def _undone(call: Call, move: Callable[[Array], Array]) -> Results:
    """The gradient of an op that copies elements, found by moving their positions. -1 stands for a constant."""
    x = image(call, "X")
    sources = move(np.arange(x.size).reshape(x.shape))
    copied = sources >= 0
    return {"X@GRAD": as_stored(call, summed_at(x.shape, sources[copied], image(call, "Out@GRAD")[copied]))}


def _pixel_shuffle(call: Call) -> Results:
    x, by = image(call, "X"), call.attr("upscale_factor", 1)
    batch, _, height, width = x.shape
    spread = x.reshape(batch, -1, by, by, height, width).transpose(0, 1, 4, 2, 5, 3)
    return {"Out": as_stored(call, spread.reshape(batch, -1, height * by, width * by))}


def _pixel_shuffle_grad(call: Call) -> Results:
    grad, by = image(call, "Out@GRAD"), call.attr("upscale_factor", 1)
    batch, height, width = len(grad), grad.shape[2] // by, grad.shape[3] // by
    stacked = grad.reshape(batch, -1, height, by, width, by).transpose(0, 1, 3, 5, 2, 4)
    return {"X@GRAD": as_stored(call, stacked.reshape(batch, -1, height, width))}


def _shuffled(call: Call, slot: str, rows: int, columns: int) -> Array:
    x = image(call, slot)
    return as_stored(call, x.reshape(len(x), rows, columns, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape))


KERNELS = {
    "pad3d": Kernel(_pad3d, lambda call: _undone(call, lambda positions: _padded(call, positions, -1))),
    "pixel_shuffle": Kernel(_pixel_shuffle, _pixel_shuffle_grad),
    "channel_shuffle": Kernel(
        lambda call: {"Out": _shuffled(call, "X", call.attr("groups"), -1)},
        lambda call: {"X@GRAD": _shuffled(call, "Out@GRAD", -1, call.attr("groups"))},
    ),
}
