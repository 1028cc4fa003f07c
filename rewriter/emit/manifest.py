"""A job's manifest, from its plan and its variables' layouts."""

from functools import cache

from ..analysis.step import Step
from ..errors import MeshpassError
from ..ir import Mesh, ProcessGroup, RankMask
from ..ir.attrs import MASTER_OF, MICRO_STEPS
from ..ir.job import Job
from ..ir.layout import all_sections, axes_of
from ..ir.manifest import Manifest, StateEntry, Target
from ..ir.mesh import BATCH_AXIS, SLICE_AXIS
from ..ir.schedule import PIPELINE_AXIS, Stages, one_forward_one_backward
from .annotations import axis_numbers


def manifest_of(stages: list[Job], step: Step, mesh: Mesh, rings: dict[ProcessGroup, int], target: Target) -> Manifest:
    """`stages` has a partitioned job for each pipeline stage, or one. `step` is that of the program before."""
    job, pipelining = stages[0], stages[0].plan.pipelining
    schedule = one_forward_one_backward(len(stages), pipelining.micro_batches) if pipelining and stages[1:] else None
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
        state=_state_of_all(stages, step, mesh),
        warnings=job.warnings,
        stages=Stages(pipelining.cuts, schedule) if pipelining and schedule else None,
    )


def _state_of_all(stages: list[Job], step: Step, mesh: Mesh) -> dict[str, StateEntry]:
    if len(stages) == 1:
        return _state(stages[0], step, mesh, None)
    state: dict[str, StateEntry] = {}
    for position, job in enumerate(stages):
        for name, entry in _state(job, step, mesh, RankMask(mesh.group(PIPELINE_AXIS), position)).items():
            earlier = state.get(name, entry._replace(ranks=[]))
            if earlier._replace(ranks=entry.ranks) != entry:
                raise MeshpassError(f"two stages would keep {name} in different layouts. Use a lower sharding stage")
            state[name] = entry._replace(ranks=sorted([*earlier.ranks, *entry.ranks]))
    return dict(sorted(state.items()))


def _state(job: Job, step: Step, mesh: Mesh, stage: RankMask | None) -> dict[str, StateEntry]:
    variables = job.startup.vars | job.main.vars
    masters = {var.attr(MASTER_OF): name for name, var in variables.items() if MASTER_OF in var.attrs}
    axes: dict[str | None, int] = {axis: index for axis, index in axis_numbers(mesh).items() if axis != BATCH_AXIS}
    statistics = step.statistics()

    @cache
    def ranks(holder: RankMask | None) -> list[int]:
        return [rank for rank in range(mesh.ranks) if all(mask.admits(rank) for mask in (holder, stage) if mask)]

    state = {}
    for name in sorted([var.name for var in variables.values() if var.is_state_tensor and not var.inserted]):
        precise = variables[masters.get(name, name)]
        layout, mapping = precise.layout, [axes.get(axis, -1) for axis in axes_of(precise.mapping)]
        differs = BATCH_AXIS in mesh.axes and (layout.per_replica or name in statistics)
        holder = RankMask(mesh.replicas, 0) if differs else layout.owner
        slices = job.plan.zero.degree if job.plan.zero and SLICE_AXIS in precise.mapping else None
        sections = all_sections(precise.mapping) if max(mapping, default=-1) >= 0 else ()
        state[name] = StateEntry(precise.name, mapping, ranks(holder), layout.per_replica, sections, slices)
    return state
