"""Several tensors in one collective."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from meshpass import ops as table
from meshpass.ir import Op, Program, Var, build, make_op
from meshpass.ir.edit import ProgramEdit
from meshpass.ir.variable import FLOATS, ITEM_BYTES

T = TypeVar("T")

USUAL_BYTES = 32 * 2**20
_MOST_ELEMENTS = 2**31 - 1


def buffer_views(program: Program) -> set[str]:
    """Tensors that already share a buffer, such as an RNN's weights. A bucket would move them out of it."""
    return {name for op in program.ops if op.type == "coalesce_tensor" for name in op.writes}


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


def fused(edit: ProgramEdit, parts: Sequence[Var], role: int, in_place: Callable[[str], list[Op]]) -> list[Op]:
    """The ops of `in_place`, once for all the parts. The parts become views of one buffer.

    The padding between them holds anything, NaN included, so `in_place` must treat each element by itself.
    """
    names = [part.name for part in parts]
    if len(parts) == 1:
        return in_place(names[0])
    size = sum(table.padded(part.elements(), part.dtype) for part in parts)
    buffer = edit.temporary("bucket", Var("", parts[0].dtype, (size,)))
    gather = make_op(
        "coalesce_tensor",
        {"Input": names},
        {"FusedOutput": buffer.name, "Output": names},
        role,
        dtype=buffer.dtype,
        copy_data=True,
        use_align=True,
        align_size=table.ALIGNMENT,
    )
    return [gather, *in_place(buffer.name), build.hold_back(names, [buffer.name], role)]
