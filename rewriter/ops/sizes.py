"""Arithmetic on axes and shapes, in which -1 is an unknown size."""

import math
from collections.abc import Collection, Iterable, Sequence

from ..ir import Shape
from .row import Dims


def position(axis: int, rank: int) -> int:
    """An axis counted from the front. A scalar accepts the axes of a vector."""
    count = max(rank, 1)
    if not -count <= axis < count:
        raise ValueError(f"axis {axis} is outside {rank} dimensions")
    return axis % count


def positions(axes: Iterable[int], rank: int) -> list[int]:
    return [position(axis, rank) for axis in axes]


def leading(shape: Shape, among: Iterable[int]) -> int | None:
    """The outermost of some dimensions that can be cut: where they are merged, only its shards stay contiguous."""
    return next((i for i in among if shape[i] != 1), None)


def product(sizes: Sequence[int]) -> int:
    return -1 if any(size < 0 for size in sizes) else math.prod(sizes)


def or_open(sizes: Iterable[int | None]) -> Shape:
    return tuple(-1 if size is None else size for size in sizes)


def same_size(first: int, second: int) -> int:
    if first >= 0 and second >= 0 and first != second:
        raise ValueError(f"sizes {first} and {second} must be equal")
    return max(first, second)


def same_shape(shapes: Sequence[Shape]) -> Shape:
    """The one shape that all have, with every size that any of them knows."""
    merged = shapes[0]
    for shape in shapes[1:]:
        if not shapes_agree(merged, shape):
            raise ValueError(f"shapes {list(merged)} and {list(shape)} must be equal")
        if len(shape) == len(merged):
            merged = tuple(map(max, merged, shape))
    return merged


def shapes_agree(first: Shape, second: Shape) -> bool:
    """Whether one tensor can have both shapes. Before 2.5, Paddle declared scalars with the shape [1]."""
    if len(first) != len(second):
        return {first, second} <= {(), (1,), (-1,)}
    return all(a == b or a < 0 or b < 0 for a, b in zip(first, second))


def broadcast(first: Shape, second: Shape) -> Shape:
    rank = max(len(first), len(second))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (first, second)]
    return tuple(b if a == 1 else a if b == 1 else same_size(a, b) for a, b in zip(*padded))


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def own_dims(shape: Shape, whole: Collection[int] = ()) -> Dims:
    """Each dimension's position as its factor, but for those that stay whole."""
    return tuple(None if i in whole else i for i in range(len(shape)))


def trailing_dims(shape: Shape, rank: int) -> Dims:
    """The factors of an operand that broadcasts to `rank` dimensions."""
    return tuple(range(rank - len(shape), rank))
