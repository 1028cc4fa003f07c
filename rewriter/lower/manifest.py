"""What meshpass.json says about a job."""

from functools import cache
from typing import Any

from meshpass.analysis.step import step_of
from meshpass.ir import Guard, Mesh, Span, VarKind
from meshpass.ir.attrs import MASTER_OF, MICRO_STEPS
from meshpass.ir.job import Job
from meshpass.ir.mesh import BATCH_AXIS
from meshpass.lower.collectives import Target
from meshpass.lower.place import Placed
from meshpass.version import VERSION

FORMAT = 1


def manifest(job: Job, placed: Placed, mesh: Mesh, rings: dict[Span, int], target: Target) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "meshpass": VERSION,
        "source": job.source._asdict() if job.source else None,
        "pipeline": list(job.pipeline),
        "shard": [str(shard) for shard in job.shards],
        "target": target,
        "has_startup": job.has_startup,
        "mesh": mesh.sizes(),
        "rings": {str(ring_id): ring.groups(mesh.ranks) for ring, ring_id in rings.items()},
        "micro_steps": max([1, *(var.attr(MICRO_STEPS) for var in job.main.vars.values() if MICRO_STEPS in var.attrs)]),
        "loss": step_of(job.main).loss,
        "state": _state(job, placed, mesh),
    }


def _state(job: Job, placed: Placed, mesh: Mesh) -> dict[str, Any]:
    variables = job.startup.vars | job.main.vars
    masters = {var.attr(MASTER_OF): name for name, var in variables.items() if MASTER_OF in var.attrs}
    axes = {axis: index for index, axis in enumerate(mesh.axes) if axis != BATCH_AXIS}
    batch = mesh.span(BATCH_AXIS) if BATCH_AXIS in mesh.axes else None
    statistics = step_of(job.main).statistics()

    @cache
    def ranks(holder: Guard | None) -> list[int]:
        return [rank for rank in range(mesh.ranks) if holder is None or holder.admits(rank)]

    state: dict[str, Any] = {}
    for name in sorted([name for name, var in variables.items() if var.persistable]):
        if (var := variables[name]).kind != VarKind.DENSE or var.inserted:
            continue
        precise = masters.get(name, name)
        local = batch in placed.pieces.get(precise, ())
        first_replica = batch is not None and (local or name in statistics)
        state[name] = {
            "variable": precise,
            "dims_mapping": [
                axes.get(axis or "", -1) for axis in variables[precise].mapping or [None] * len(var.shape)
            ],
            "ranks": ranks(Guard(batch, 0) if batch and first_replica else placed.holders.get(precise)),
        }
        if local:
            state[name]["per_replica"] = True
    return state
