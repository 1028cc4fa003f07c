"""The mappings that the user gave, by `--shard` or in the file. Shared by the passes that take them."""

from ..analysis.batch import batch_dimensions
from ..analysis.layouts import mapping_problem
from ..errors import MeshpassError
from ..ir import BATCH_AXIS, Mapping, Var
from ..ir.job import Job
from ..ir.layout import axes_of, format_mapping
from ..syntax import matching


def given_mappings(job: Job, variables: dict[str, Var]) -> dict[str, Mapping]:
    """Checked, and without dp on the batch dimension, where it goes without saying."""
    if not job.mesh.axes:
        raise MeshpassError("there is no mesh. Give one, as in --mesh dp=2,mp=2")
    own = [name for name, var in variables.items() if not var.inserted]
    typed = {
        name: shard.mapping for shard in job.plan.shard_rules for name in matching([shard.pattern], own, "variable")
    }
    stored = {name: var.mapping for name, var in variables.items() if var.layout.dims and job.plan.annotated}
    for name, mapping in (stored | typed).items():
        problem = mapping_problem(variables[name], mapping, job.mesh)
        if job.plan.reserved_axis is not None and job.plan.reserved_axis in axes_of(mapping):
            problem = f"{job.plan.reserved_axis} is the axis of the pipeline's stages"
        if problem:
            raise MeshpassError(f"{name} cannot have the mapping {format_mapping(mapping)}: {problem}")

    batch = batch_dimensions(job.main) if any(BATCH_AXIS in m for m in (stored | typed).values()) else {}
    stored, typed = _without_batch(stored, batch), _without_batch(typed, batch)
    if any(stored.get(name) != mapping for name, mapping in typed.items()):
        # New shards change what followed from the old ones, so only the parameters that were split stay so.
        stored = {name: m for name, m in stored.items() if any(m) and variables[name].is_parameter}
    return stored | typed


def _without_batch(mappings: dict[str, Mapping], batch: dict[str, int]) -> dict[str, Mapping]:
    return {
        name: tuple(None if axis == BATCH_AXIS and batch.get(name) == dim else axis for dim, axis in enumerate(mapping))
        for name, mapping in mappings.items()
    }
