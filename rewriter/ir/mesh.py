"""The mesh of ranks, and the groups within it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

BATCH_AXIS = "dp"
SLICE_AXIS = f"{BATCH_AXIS} (slices)"  # the replicas over which ZeRO slices a large tensor


class ProcessGroup(NamedTuple):
    """For each rank, a group of `size` ranks that lie `stride` apart: a mesh axis, or a part of one."""

    name: str
    stride: int
    size: int
    channel: int = 0  # tells apart several rings over the same groups
    among: tuple[int, ...] = ()  # the positions that take part, unless all do

    @property
    def axis(self) -> str:
        """A part of an axis is named as in "dp (inner)"."""
        return self.name.partition(" ")[0]

    def position(self, rank: int) -> int:
        return rank // self.stride % self.size

    def of_positions(self, positions: Iterable[int]) -> "ProcessGroup":
        """The group of these positions alone. A collective's root counts among them."""
        among = tuple(sorted(positions))
        return self._replace(name=f"{self.name} (some)", among=among if len(among) < self.size else ())

    def members(self, ranks: int) -> list[list[int]]:
        firsts = (rank for rank in range(ranks) if self.position(rank) == 0)
        return [[first + i * self.stride for i in self.among or range(self.size)] for first in firsts]


class RankMask(NamedTuple):
    """The ranks at one position of a process group, or with `others`, the ranks at every other position."""

    group: ProcessGroup
    position: int
    others: bool = False

    def admits(self, rank: int) -> bool:
        return (self.group.position(rank) == self.position) != self.others


RankMasks = frozenset[RankMask | None]  # those that admit one rank. None admits all


@dataclass(frozen=True)
class Mesh:
    """Named axes. Ranks count row-major."""

    axes: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()

    @property
    def ranks(self) -> int:
        return math.prod(self.shape)

    def group(self, axis: str) -> ProcessGroup:
        index = self.axes.index(axis)
        return ProcessGroup(axis, math.prod(self.shape[index + 1 :]), self.shape[index])

    def dim_groups(self, dims_mapping: Iterable[int]) -> list[ProcessGroup | None]:
        """The process group that shards each dimension, from the positions of axes, where -1 is none."""
        return [self.group(self.axes[axis]) if axis >= 0 else None for axis in dims_mapping]

    @property
    def replicas(self) -> ProcessGroup:
        """The axis that splits the batch. Without one, all ranks are one replica."""
        return self.group(BATCH_AXIS) if BATCH_AXIS in self.axes else ProcessGroup(BATCH_AXIS, 1, 1)

    def with_slices(self, degree: int) -> "Mesh":
        """The same ranks, with an axis of their own for the `degree` replicas that share one copy of the state."""
        at = self.axes.index(BATCH_AXIS)
        axes, sizes = (f"{BATCH_AXIS} (outer)", SLICE_AXIS), (self.shape[at] // degree, degree)
        return Mesh((*self.axes[:at], *axes, *self.axes[at + 1 :]), (*self.shape[:at], *sizes, *self.shape[at + 1 :]))

    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axes, self.shape))

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.sizes().items())
