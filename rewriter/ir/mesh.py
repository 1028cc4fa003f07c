"""The mesh of ranks, and the groups within it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

BATCH_AXIS = "dp"


class Span(NamedTuple):
    """Groups of `size` ranks that lie `stride` apart: a mesh axis, or a part of one."""

    name: str
    stride: int
    size: int
    lane: int = 0  # tells apart several rings over the same groups

    def position(self, rank: int) -> int:
        return rank // self.stride % self.size

    def part(self, rank: int, length: int) -> slice:
        """The rank's part of a dimension that the span splits."""
        position = self.position(rank)
        return slice(position * length // self.size, (position + 1) * length // self.size)

    def groups(self, ranks: int) -> list[list[int]]:
        firsts = (rank for rank in range(ranks) if self.position(rank) == 0)
        return [[first + i * self.stride for i in range(self.size)] for first in firsts]


class Guard(NamedTuple):
    """The ranks at one position of a span, or with `others`, the ranks at every other position."""

    span: Span
    position: int
    others: bool = False

    def admits(self, rank: int) -> bool:
        return (self.span.position(rank) == self.position) != self.others


Guards = frozenset[Guard | None]  # those that admit one rank. None admits all


@dataclass(frozen=True)
class Mesh:
    """Named axes. Ranks count row-major."""

    axes: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()

    @property
    def ranks(self) -> int:
        return math.prod(self.shape)

    def span(self, axis: str) -> Span:
        index = self.axes.index(axis)
        return Span(axis, math.prod(self.shape[index + 1 :]), self.shape[index])

    def cuts(self, dims_mapping: Iterable[int]) -> list[Span | None]:
        """The span that splits each dimension, from the positions of axes, where -1 is none."""
        return [self.span(self.axes[axis]) if axis >= 0 else None for axis in dims_mapping]

    @property
    def replicas(self) -> Span:
        """The axis that splits the batch. Without one, all ranks are one replica."""
        return self.span(BATCH_AXIS) if BATCH_AXIS in self.axes else Span(BATCH_AXIS, 1, 1)

    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axes, self.shape))

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.sizes().items())
