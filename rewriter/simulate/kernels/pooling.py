"""The largest or the mean of each window of an image."""

from typing import NamedTuple

import numpy as np

from ...ir import Shape
from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError
from .images import as_stored, image, mixed, paddings
from .indexing import summed_along


class _Windows(NamedTuple):
    """Along one dimension."""

    size: int
    starts: Array
    ends: Array
    divisors: Array

    def shares(self) -> Array:
        at = np.arange(self.size)[:, None]
        return ((self.starts <= at) & (at < self.ends)) / self.divisors

    def members(self) -> Array:
        """A row for each window. A short one repeats its last member."""
        steps = np.arange((self.ends - self.starts).max())
        return np.minimum(self.starts[:, None] + steps, self.ends[:, None] - 1)  # type: ignore[no-any-return]


def _adaptive(size: int, count: int) -> _Windows:
    edges = np.arange(count + 1) * size
    starts, ends = edges[:-1] // count, -(-edges[1:] // count)
    return _Windows(size, starts, ends, ends - starts)


def _sliding(call: Call, size: int, width: int, stride: int, pad: tuple[int, int]) -> _Windows:
    room = size + sum(pad) - width + (stride - 1 if call.attr("ceil_mode", False) else 0)
    first = np.arange(int(room / stride) + 1) * stride - pad[0]
    starts, ends = np.maximum(first, 0), np.minimum(first + width, size)
    if (starts >= ends).any():
        raise UnsupportedError("a window that lies outside the image")
    with_padding = np.minimum(first + width, size + pad[0]) - first  # Paddle counts the leading padding on both sides
    return _Windows(size, starts, ends, ends - starts if call.attr("exclusive", True) else with_padding)


def _windows(call: Call, space: Shape) -> list[_Windows]:
    if call.attr("global_pooling", False):
        return [_adaptive(size, 1) for size in space]
    widths, strides = call.attr("ksize"), call.attr("strides", (1,) * len(space))
    if call.attr("adaptive", False):
        return [_adaptive(size, count) for size, count in zip(space, widths, strict=True)]
    pads = paddings(call, space, widths, strides)
    return [_sliding(call, *each) for each in zip(space, widths, strides, pads, strict=True)]


def _planes(value: Array) -> Array:
    return value.reshape(*value.shape[:2], -1)


def _winners(call: Call, x: Array) -> Array:
    """For each window, where in its plane the first of its largest elements lies."""
    windows = _windows(call, x.shape[2:])
    members = np.zeros((1, 1), np.int64)
    for along in windows:
        inner = along.members()
        members = (members[:, None, :, None] * along.size + inner[:, None, :]).reshape(len(members) * len(inner), -1)
    winners: Array = members[np.arange(len(members)), _planes(x)[:, :, members].argmax(-1)]
    return winners.reshape(*x.shape[:2], *(len(along.starts) for along in windows))


def _largest(call: Call) -> Results:
    x = image(call, "X")
    winners = _winners(call, x)
    out = np.take_along_axis(_planes(x), _planes(winners), 2).reshape(winners.shape)
    return {"Out": as_stored(call, out), "Mask": winners}


def _to_winners(call: Call, winners: Array) -> Results:
    x = image(call, "X")
    grad = summed_along(_planes(x).shape, _planes(winners), _planes(image(call, "Out@GRAD")), 2)
    return {"X@GRAD": as_stored(call, grad.reshape(x.shape))}


def _takes_largest(call: Call) -> bool:
    if call.attr("pooling_type") not in ("max", "avg"):
        raise UnsupportedError("pooling_type")
    return bool(call.attr("pooling_type") == "max")


def _pool(call: Call) -> Results:
    if _takes_largest(call):
        return _largest(call)
    x = image(call, "X")
    return {"Out": as_stored(call, mixed(x, [along.shares() for along in _windows(call, x.shape[2:])]))}


def _pool_grad(call: Call) -> Results:
    x = image(call, "X")
    if _takes_largest(call):
        return _to_winners(call, _winners(call, x))
    shares = [along.shares().T for along in _windows(call, x.shape[2:])]
    return {"X@GRAD": as_stored(call, mixed(image(call, "Out@GRAD"), shares))}


def _rivals(call: Call) -> tuple[Array, int]:
    """X with each run of `groups` channels along a dimension of its own, and that dimension."""
    x = call["X"]
    axis = call.attr("axis", 1) % x.ndim
    return x.reshape(*x.shape[:axis], -1, call.attr("groups"), *x.shape[axis + 1 :]), axis + 1


def _maxout_grad(call: Call) -> Results:
    rivals, axis = _rivals(call)
    winners = rivals.argmax(axis, keepdims=True)  # of equals, the first
    grad = summed_along(rivals.shape, winners, np.expand_dims(call["Out@GRAD"], axis), axis)
    return {"X@GRAD": grad.reshape(call["X"].shape)}


KERNELS = {
    "maxout": Kernel(lambda call: {"Out": np.max(*_rivals(call))}, _maxout_grad),
    "pool2d pool3d": Kernel(_pool, _pool_grad),
    "max_pool2d_with_index max_pool3d_with_index": Kernel(_largest, lambda call: _to_winners(call, call["Mask"])),
}
