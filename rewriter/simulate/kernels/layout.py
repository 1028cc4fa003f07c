"""Ops that move, join, part and repeat elements."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ...ir import Shape
from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError
from .operands import integers, number, summed_to
from .reshapes import shape_note


def _transpose(call: Call) -> Results:
    x = call["X"]
    return {"Out": x.transpose(call.attr("axis")), "XShape": shape_note(x)}


def _transpose_grad(call: Call) -> Results:
    order = [axis % len(call.attr("axis")) for axis in call.attr("axis")]
    return {"X@GRAD": call["Out@GRAD"].transpose([order.index(axis) for axis in range(len(order))])}


def _seam(call: Call) -> int:
    return int(number(call, "axis", 0, "AxisTensor"))


def _parted(whole: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    if sum(sizes) != whole.shape[axis] or min(sizes) < 0:
        raise ValueError(f"{whole.shape[axis]} cannot be parted into {list(sizes)}")
    return np.split(whole, list(accumulate(sizes[:-1])), axis)


def _concat_grad(call: Call) -> Results:
    axis = _seam(call)
    return {"X@GRAD": _parted(call["Out@GRAD"], [x.shape[axis] for x in call.all("X")], axis)}


def _split(call: Call) -> Results:
    x, axis, count = call["X"], _seam(call), call.attr("num", 0)
    if axis < 0:  # Paddle's CPU kernel fails or takes the wrong elements; its Python layer never asks for it
        raise UnsupportedError("a negative axis")
    if count > 0:
        return {"Out": _parted(x, [x.shape[axis] // count] * count, axis)}
    sizes = integers(call, "sections", "SectionsTensorList")
    rest = x.shape[axis] - sum(size for size in sizes if size != -1)
    return {"Out": _parted(x, [rest if size == -1 else size for size in sizes], axis)}


def _stacked(call: Call, slot: str) -> Array:
    return np.stack(call.all(slot), call.attr("axis", 0))


def _unstacked(call: Call, slot: str) -> list[Array]:
    return list(np.moveaxis(call[slot], call.attr("axis", 0), 0))


def _expand(call: Call) -> Results:
    x, shape = call["X"], integers(call, "shape", "Shape", "expand_shapes_tensor")
    sizes = [x.shape[i] if size == -1 else size for i, size in enumerate(shape, -len(shape))]
    return {"Out": np.broadcast_to(x, sizes)}


def _expand_as(call: Call) -> Results:
    y = call.get("Y")
    return {"Out": np.broadcast_to(call["X"], call.attr("target_shape") if y is None else y.shape)}


def _expand_grad(call: Call) -> Results:
    return {"X@GRAD": summed_to(call["Out@GRAD"], call["X"].shape)}


def _tile(call: Call) -> Results:
    if call.op.type == "expand":
        return {"Out": np.tile(call["X"], integers(call, "expand_times", "ExpandTimes", "expand_times_tensor"))}
    return {"Out": np.tile(call["X"], integers(call, "repeat_times", "RepeatTimes", "repeat_times_tensor"))}


def _tile_grad(call: Call) -> Results:
    upstream, shape = call["Out@GRAD"], call["X"].shape
    sizes = (1,) * (upstream.ndim - len(shape)) + shape
    copies = upstream.reshape([part for whole, size in zip(upstream.shape, sizes) for part in (whole // size, size)])
    return {"X@GRAD": copies.sum(tuple(range(0, copies.ndim, 2))).reshape(shape)}


def _margins(call: Call) -> list[Shape]:
    paddings = call.attr("paddings")
    return list(zip(paddings[::2], paddings[1::2]))


def _pad(call: Call) -> Results:
    return {"Out": np.pad(call["X"], _margins(call), constant_values=number(call, "pad_value", 0.0))}


def _pad_grad(call: Call) -> Results:
    upstream = call["Out@GRAD"]
    inner = (slice(before, size - after) for (before, after), size in zip(_margins(call), upstream.shape))
    return {"X@GRAD": upstream[tuple(inner)]}


def _rolled(call: Call, slot: str, direction: int) -> Array:
    shifts = [direction * shift for shift in integers(call, "shifts", "ShiftsTensor")]
    return np.roll(call[slot], shifts, call.attr("axis") or None)


def _triangle(call: Call, slot: str) -> Array:
    return (np.tril if call.attr("lower", False) else np.triu)(call[slot], call.attr("diagonal", 0))


KERNELS = {
    "transpose transpose2": Kernel(_transpose, _transpose_grad),
    "concat": Kernel(lambda call: {"Out": np.concatenate(call.all("X"), _seam(call))}, _concat_grad),
    "split": Kernel(_split),
    "stack": Kernel(lambda call: {"Y": _stacked(call, "X")}, lambda call: {"X@GRAD": _unstacked(call, "Y@GRAD")}),
    "unstack": Kernel(lambda call: {"Y": _unstacked(call, "X")}, lambda call: {"X@GRAD": _stacked(call, "Y@GRAD")}),
    "unbind": Kernel(lambda call: {"Out": _unstacked(call, "X")}),
    "expand_v2": Kernel(_expand, _expand_grad),
    "expand_as_v2": Kernel(_expand_as, _expand_grad),
    "expand tile": Kernel(_tile, _tile_grad),
    "pad": Kernel(_pad, _pad_grad),
    "flip": Kernel(lambda call: {"Out": np.flip(call["X"], call.attr("axis"))}),
    "roll": Kernel(lambda call: {"Out": _rolled(call, "X", 1)}, lambda call: {"X@GRAD": _rolled(call, "Out@GRAD", -1)}),
    "tril_triu": Kernel(
        lambda call: {"Out": _triangle(call, "X")}, lambda call: {"X@GRAD": _triangle(call, "Out@GRAD")}
    ),
}
