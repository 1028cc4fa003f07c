"""How the channels of a layer's result relate to its weight, and to the operands of the ops after it."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..ir import Op, Var
from .factoring import factors
from .images import channels_last
from .linear import transposes
from .row import Operands
from .rules import UNCOVERED
from .table import by_type, has
from .traits import Trait


class Filter(NamedTuple):
    """Each channel of the result is linear in its own part of the weight.

    Seen as [groups, rows, channels, run], the weight holds the channel `g * channels + c` at [g, :, c, :].
    """

    slot: str  # of the weight
    axis: int  # of the result's channels
    groups: int
    rows: int
    channels: int
    run: int


def _image_axis(o: Operands) -> int:
    return len(o.shape("Filter")) - 1 if channels_last(o) else 1


def _convolution(o: Operands) -> Filter:
    channels, *rest = o.shape("Filter")
    return Filter("Filter", _image_axis(o), 1, 1, channels, math.prod(rest))


def _transposed_convolution(o: Operands) -> Filter:
    (inputs, channels, *kernel), groups = o.shape("Filter"), o.static("groups", 1)
    return Filter("Filter", _image_axis(o), groups, inputs // groups, channels, math.prod(kernel))


def _matrix_product(o: Operands) -> Filter:
    (rows, columns), axis = o.shape("Y"), len(o.shape("Out")) - 1
    _, swap_y = transposes(o)
    if swap_y:
        return Filter("Y", axis, 1, 1, rows, columns)
    return Filter("Y", axis, 1, rows, columns, 1)


_RULES: dict[str, Callable[[Operands], Filter]] = by_type(
    {
        "conv2d conv3d depthwise_conv2d": _convolution,
        "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose": _transposed_convolution,
        "matmul matmul_v2 mul": _matrix_product,
    }
)


def _has_fused_work(op: Op) -> bool:
    """Paddle's deployment passes put an activation, a residual or a transpose into such attributes."""
    settings = [attr.value for name, attr in op.attrs.items() if name.startswith(("fuse_", "fused_"))]
    return any(value for value in settings if not isinstance(value, float))  # floats only tune what others turn on


def filter_of(op: Op, variables: Mapping[str, Var]) -> Filter | None:
    """None unless the op is a plain convolution or matrix product, of one input and one weight."""
    rule = _RULES.get(op.type)
    if rule is None or len(op.reads) != 2 or len(op.writes) != 1 or _has_fused_work(op):
        return None
    try:
        return rule(Operands(op, variables))
    except (*UNCOVERED, ValueError):
        return None


def channel_before(op: Op, variables: Mapping[str, Var], axis: int) -> int | None:
    """For an op that only moves the elements of X, the dimension that becomes `axis` of Out, channel for channel."""
    moves = has(op, Trait.REARRANGES) and not has(op, Trait.CASTS) and op.reads == (op.input("X"),)
    found = factors(op, variables) if moves and len(op.outputs.get("Out", ())) == 1 else None
    if found is None:
        return None
    (source,), (result,) = found.slots["X"], found.slots["Out"]
    if result[axis] is None or result[axis] in found.uneven or result[axis] not in source:
        return None
    return source.index(result[axis])


def bias_fits(op: Op, variables: Mapping[str, Var], slot: str, axis: int) -> bool:
    """For an addition, whether the operand in `slot` varies at most along `axis`, and does not enlarge the other."""
    o = Operands(op, variables)
    bias, other, result = o.shape(slot), o.shape("X" if slot == "Y" else "Y"), o.shape("Out")
    if len(other) != len(result) or other[axis] != result[axis] or _has_fused_work(op):
        return False
    found = factors(op, variables)
    along = (None,) * len(bias) if found is None else found.slots[slot][0]
    return all(size == 1 or factor == axis for size, factor in zip(bias, along))
