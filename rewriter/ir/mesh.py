"""The mesh of ranks, and the groups within it."""

import math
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

    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axes, self.shape))

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.sizes().items())
