"""Several tensors in one collective."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from .. import ops as table
from ..ir import Op, Program, Var, build
from ..ir.edit import ProgramEdit
from ..ir.variable import FLOATS, ITEM_BYTES
from ..ops import Trait

T = TypeVar("T")

_MOST_ELEMENTS = 2**31 - 1


def buffer_views(program: Program) -> set[str]:
    """Tensors that already share a buffer, such as an RNN's weights. A bucket would move them out of it."""
    return {name for op in table.having(program.ops, Trait.FUSES) for name in op.writes}


def pack(items: Iterable[T], var_of: Callable[[T], Var], key: Callable[[T], Hashable], limit: int) -> list[list[T]]:
    """Buckets of one key and dtype, of one tensor or of at most `limit` bytes with the padding. Order is kept."""
    buckets: list[list[T]] = []
    filling: dict[Hashable, tuple[list[T], int]] = {}
    for item in items:
        var = var_of(item)
        if var.dtype not in FLOATS or min(var.shape, default=1) <= 0:
            buckets.append([item])
            continue
        kind = key(item), var.dtype
        room = table.padded(var.elements(), var.dtype) * ITEM_BYTES[var.dtype]
        bucket, size = filling.get(kind, ([], 0))
        if not bucket or size + room > min(limit, _MOST_ELEMENTS):
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(item)
        filling[kind] = bucket, size + room
    return buckets


def fused(edit: ProgramEdit, tensors: Sequence[Var], role: int) -> tuple[str, Callable[[list[Op]], list[Op]]]:
    """One buffer of which the tensors become views, and a function that encloses the ops which change it in place.

    The padding between the tensors holds anything, NaN included, so those ops must treat each element by itself.
    """
    names = [var.name for var in tensors]
    if len(tensors) == 1:
        return names[0], list
    size = sum(table.padded(var.elements(), var.dtype) for var in tensors)
    buffer = edit.temporary("bucket", Var("", tensors[0].dtype, (size,)))
    gather, tie = build.coalesce(names, buffer, table.ALIGNMENT, role), build.hold_back(names, [buffer.name], role)
    return buffer.name, lambda ops: [gather, *ops, tie]
