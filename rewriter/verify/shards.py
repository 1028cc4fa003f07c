"""The shard of a serial tensor that a rank holds."""

from ..emit.annotations import annotated_sections
from ..ir import BATCH_AXIS, Mesh, Var
from ..ir.attrs import DIMS_MAPPING
from ..ir.shards import Sharding, sharding_of


def annotated_sharding(mesh: Mesh, var: Var | None) -> Sharding:
    """The batch axis is left out."""
    if var is None:
        return ()
    axes = [n if 0 <= n < len(mesh.axes) and mesh.axes[n] != BATCH_AXIS else -1 for n in var.attr(DIMS_MAPPING, ())]
    return sharding_of(mesh, axes, annotated_sections(var))
