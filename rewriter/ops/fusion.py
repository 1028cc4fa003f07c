"""Where coalesce_tensor puts each tensor in its buffer."""

from collections.abc import Iterable
from itertools import accumulate

from ..ir import Op
from ..ir.variable import ITEM_BYTES

ALIGNMENT = 256  # bytes, as a GPU allocates. Layer norm loads its parameters as vectors, and checks no address


def padded(elements: int, dtype: int | None, alignment: int = ALIGNMENT) -> int:
    """The elements that a tensor takes up in an aligned buffer."""
    width = ITEM_BYTES.get(dtype, 1)
    return -(-elements * width // alignment) * alignment // width


def offsets(op: Op, sizes: Iterable[int]) -> list[int]:
    """In elements, where each tensor starts, and last where the buffer ends."""
    if op.attr("use_align", True):
        given = op.attr("align_size", -1)
        sizes = [padded(size, op.attr("dtype"), given if given > 0 else ALIGNMENT) for size in sizes]
    return [0, *accumulate(sizes)]
