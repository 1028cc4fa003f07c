"""The part of a serial tensor that a rank holds."""

from collections.abc import Sequence

from meshpass.ir import Mesh, Var
from meshpass.ir.attrs import DIMS_MAPPING
from meshpass.ir.mesh import BATCH_AXIS

Part = tuple[slice, ...]


def replica_of(mesh: Mesh, rank: int) -> int:
    return mesh.replicas.position(rank)


def split_axes(mesh: Mesh, var: Var | None) -> list[int]:
    """For each dimension, the position of the mesh axis that splits it, or -1. The batch axis is left out."""
    numbers = var.attr(DIMS_MAPPING, ()) if var is not None else ()
    return [n if 0 <= n < len(mesh.axes) and mesh.axes[n] != BATCH_AXIS else -1 for n in numbers]


def whole_shape(mesh: Mesh, axes: Sequence[int], shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(
        size * mesh.shape[axis] if axis >= 0 else size for size, axis in zip(shape, [*axes, *[-1] * len(shape)])
    )


def part_of(mesh: Mesh, rank: int, axes: Sequence[int], shape: tuple[int, ...]) -> Part:
    """The rank's part of a whole tensor of this shape."""
    return tuple(cut.part(rank, size) if cut else slice(None) for size, cut in zip(shape, mesh.cuts(axes)))
