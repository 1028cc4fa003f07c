"""Where each rank's shard lies in a whole tensor."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, repeat
from typing import Any, NamedTuple

from .layout import CONTIGUOUS, Sections
from .mesh import BATCH_AXIS, Mesh, ProcessGroup
from .variable import Shape


class DimShards(NamedTuple):
    """A dimension that is sharded over a group."""

    group: ProcessGroup
    sections: Sections = CONTIGUOUS

    def spans(self, rank: int, length: int) -> list[range]:
        """The rank's part of each section."""
        parts = [length * share // sum(self.sections) // self.group.size for share in self.sections]
        starts, position = accumulate((part * self.group.size for part in parts), initial=0), self.group.position(rank)
        return [range(start + position * part, start + (position + 1) * part) for start, part in zip(starts, parts)]


Sharding = Sequence[DimShards | None]  # by dimension. Those past its end are whole


def sharding_of(
    mesh: Mesh, dims_mapping: Iterable[int], sections: Iterable[Sequence[int]] = (), slices: int | None = None
) -> Sharding:
    """`dp` counts only where ZeRO has made `slices`. Otherwise it marks the batch, whose size is one replica's."""

    def shards(group: ProcessGroup | None, sizes: Sequence[int]) -> DimShards | None:
        if group is not None and group.name == BATCH_AXIS:
            group = group._replace(size=slices) if slices else None
        return None if group is None else DimShards(group, tuple(sizes))

    return tuple(map(shards, mesh.dim_groups(dims_mapping), chain(sections, repeat(CONTIGUOUS))))


def whole_shape(sharding: Sharding, shard: Shape) -> Shape:
    return tuple(size * dim.group.size if dim else size for size, dim in zip(shard, chain(sharding, repeat(None))))


def shard_index(sharding: Sharding, rank: int, whole: Shape) -> tuple[Any, ...]:
    """The numpy index of a rank's shard."""
    spans = [dim.spans(rank, size) if dim else [range(size)] for size, dim in zip(whole, sharding)]
    if all(len(each) == 1 for each in spans):
        return tuple(slice(span.start, span.stop) if dim else slice(None) for (span,), dim in zip(spans, sharding))
    import numpy as np  # which is slow to import, and which a rewrite does not need

    return np.ix_(*map(np.concatenate, spans))


def shard_number(sharding: Sharding, rank: int) -> tuple[int, ...]:
    """Equal for the ranks that hold the same shard."""
    return tuple(dim.group.position(rank) for dim in sharding if dim)
