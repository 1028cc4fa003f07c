"""How a value is spread over the mesh."""

from enum import IntEnum
from typing import NamedTuple

from .mesh import ProcessGroup, RankMask

Mapping = tuple[str | None, ...]  # for each dimension, the mesh axis that shards it
Groups = frozenset[ProcessGroup]


class Reduction(IntEnum):
    """How the values of a group's ranks combine. The numbers are Paddle's reduce_type."""

    SUM = 0
    MAX = 1
    MIN = 2
    PROD = 3


class Layout(NamedTuple):
    """Along each mesh axis a value is sharded, a partial sum, or owned. Along any other it is replicated."""

    dims: Mapping = ()  # empty if the variable is not annotated
    partial: Groups = frozenset()  # the value is the sum of what the ranks of these groups hold
    owner: RankMask | None = None  # only these ranks hold it
    per_replica: bool = False  # sharded over dp, though along no dimension that the file shows

    def owned_by(self, owner: RankMask | None) -> "Layout":
        return Layout(self.dims, self.partial, owner, self.per_replica)


REPLICATED = Layout()


def first_of(group: ProcessGroup) -> Layout:
    """The layout of a value that each rank draws for itself, and for which the group takes its first rank's."""
    return Layout(owner=RankMask(group, 0))
