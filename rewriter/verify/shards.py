"""The shard of a serial tensor that a rank holds."""

from collections.abc import Sequence

from ..ir import BATCH_AXIS, Mesh, Var
from ..ir.attrs import DIMS_MAPPING

ShardIndex = tuple[slice, ...]


def split_axes(mesh: Mesh, var: Var | None) -> list[int]:
    """For each dimension, the position of the mesh axis that splits it, or -1. The batch axis is left out."""
    numbers = var.attr(DIMS_MAPPING, ()) if var is not None else ()
    return [n if 0 <= n < len(mesh.axes) and mesh.axes[n] != BATCH_AXIS else -1 for n in numbers]


def whole_shape(mesh: Mesh, axes: Sequence[int], shape: tuple[int, ...]) -> tuple[int, ...]:
    counts = {dim: mesh.shape[axis] for dim, axis in enumerate(axes) if axis >= 0}
    return tuple(size * counts.get(dim, 1) for dim, size in enumerate(shape))


def shard_index(mesh: Mesh, rank: int, axes: Sequence[int], shape: tuple[int, ...]) -> ShardIndex:
    """The rank's shard of a whole tensor of this shape."""
    return tuple(group.shard(rank, size) if group else slice(None) for size, group in zip(shape, mesh.dim_groups(axes)))
