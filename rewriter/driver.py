"""From a job as it was read, and a user's arguments, to the job after its passes."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from .analysis.damage import require_slots
from .budget import fit_budget
from .emit.lift import lift
from .errors import MeshpassError
from .ir import Mesh
from .ir.job import Job
from .ir.plan import ShardRule
from .pass_manager import run_pass
from .passes.base import Pass
from .passes.options import format_pass
from .passes.recompute import Recompute
from .registry import in_usual_order

Announce = Callable[[str], None]  # is told the name of each pass as it starts


def rewrite(
    job: Job,
    passes: Sequence[Pass],
    mesh: Mesh | None = None,
    shards: Sequence[ShardRule] = (),
    announce: Announce = lambda name: None,
    batch: int | None = None,
) -> Job:
    passes = [_with_batch(instance, batch) for instance in passes]
    if shards and not any(instance.takes_shards for instance in passes):
        raise MeshpassError("no pass here uses --shard. Add -p annotate or -p tensor-parallel")
    if not passes:
        if mesh is not None and mesh.ranks > 1:
            raise MeshpassError(f"no pass uses the mesh {mesh}. Add one, such as -p data-parallel")
        return job
    require_slots(job.main)
    job = lift(job)
    plan, mesh = job.plan, mesh or job.mesh
    if mesh != job.mesh and (plan.split or (plan.annotated and set(job.mesh.axes) - set(mesh.axes))):
        raise MeshpassError(f"the program is already laid out for the mesh {job.mesh}, not {mesh}")
    reserved = next((instance.takes_axis for instance in passes if instance.takes_axis), plan.reserved_axis)
    job = replace(job, plan=replace(plan, mesh=mesh, reserved_axis=reserved, shard_rules=(*plan.shard_rules, *shards)))
    try:
        return _run(job, passes, announce)
    except MeshpassError as error:
        raise MeshpassError(f"{error}{_working_order(job, passes)}") from error


def _with_batch(instance: Pass, batch: int | None) -> Pass:
    """As an option, the batch size gets into the manifest's pipeline, from which the job can be made again."""
    if isinstance(instance, Recompute) and instance.budget is not None and instance.batch is None:
        return replace(instance, batch=batch)
    return instance


def _run(job: Job, passes: Sequence[Pass], announce: Announce = lambda name: None) -> Job:
    for index, instance in enumerate(passes):
        announce(instance.name)
        if isinstance(instance, Recompute) and instance.budget is not None:
            job = run_pass(job, instance, partial(fit_budget, instance, instance.budget, passes[index + 1 :]))
        else:
            job = run_pass(job, instance, instance.run)
    return job


def _working_order(job: Job, passes: Sequence[Pass]) -> str:
    """A line that gives an order in which the same passes are accepted, if the usual order is one."""
    usual = in_usual_order(passes)
    if usual == list(passes):
        return ""
    try:
        _run(job, usual)
    except MeshpassError:
        return ""
    return "\nThis order works: " + " ".join(f"-p {shlex.quote(format_pass(instance))}" for instance in usual)
