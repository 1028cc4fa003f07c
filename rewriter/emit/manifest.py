"""A job's manifest, from its plan and its variables' layouts."""

from functools import cache

from ..analysis.step import Step
from ..ir import Mesh, ProcessGroup, RankMask, VarKind
from ..ir.attrs import MASTER_OF, MICRO_STEPS
from ..ir.job import Job
from ..ir.layout import all_sections, axes_of
from ..ir.manifest import Manifest, StateEntry, Target
from ..ir.mesh import BATCH_AXIS, SLICE_AXIS
from .annotations import axis_numbers


def manifest_of(job: Job, step: Step, mesh: Mesh, rings: dict[ProcessGroup, int], target: Target) -> Manifest:
    """`job` is partitioned, and `step` is that of its program before."""
    return Manifest(
        exists=True,
        source=job.source,
        pipeline=job.pipeline,
        shard=tuple(map(str, job.plan.shard_rules)),
        target=target,
        has_startup=job.has_startup,
        mesh=mesh,
        rings={ring_id: ring.members(mesh.ranks) for ring, ring_id in rings.items()},
        micro_steps=max([1, *(var.attr(MICRO_STEPS) for var in job.main.vars.values() if MICRO_STEPS in var.attrs)]),
        average=job.plan.average,
        loss=step.loss,
        loss_scaling=job.plan.loss_scaling,
        state=_state(job, step, mesh),
        warnings=job.warnings,
    )


def _state(job: Job, step: Step, mesh: Mesh) -> dict[str, StateEntry]:
    variables = job.startup.vars | job.main.vars
    masters = {var.attr(MASTER_OF): name for name, var in variables.items() if MASTER_OF in var.attrs}
    axes: dict[str | None, int] = {axis: index for axis, index in axis_numbers(mesh).items() if axis != BATCH_AXIS}
    statistics = step.statistics()

    @cache
    def ranks(holder: RankMask | None) -> list[int]:
        return [rank for rank in range(mesh.ranks) if holder is None or holder.admits(rank)]

    state = {}
    own = [var for var in variables.values() if var.persistable and not var.inserted]
    for name in sorted([var.name for var in own if var.kind == VarKind.DENSE]):
        precise = variables[masters.get(name, name)]
        layout, mapping = precise.layout, [axes.get(axis, -1) for axis in axes_of(precise.mapping)]
        differs = BATCH_AXIS in mesh.axes and (layout.per_replica or name in statistics)
        holder = RankMask(mesh.replicas, 0) if differs else layout.owner
        slices = job.plan.zero.degree if job.plan.zero and SLICE_AXIS in precise.mapping else None
        sections = all_sections(precise.mapping) if max(mapping, default=-1) >= 0 else ()
        state[name] = StateEntry(precise.name, mapping, ranks(holder), layout.per_replica, sections, slices)
    return state
