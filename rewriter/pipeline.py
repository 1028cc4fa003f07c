"""Run passes in the order given, and check the structure after each."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from meshpass.analysis.damage import blame_undeclared, demand_slots
from meshpass.analysis.structure import check_structure
from meshpass.errors import MeshpassError
from meshpass.ir import Mesh
from meshpass.ir.job import Job, Shard
from meshpass.lower.lift import lift
from meshpass.lower.peak import peak_bytes
from meshpass.passes.base import Pass
from meshpass.passes.options import spell_pass
from meshpass.registry import in_usual_order

Announce = Callable[[str], None]  # is told the name of each pass as it starts


def run(
    job: Job,
    passes: Sequence[Pass],
    mesh: Mesh | None = None,
    shards: Sequence[Shard] = (),
    announce: Announce | None = None,
) -> Job:
    if shards and not any(instance.takes_shards for instance in passes):
        raise MeshpassError("no pass here uses --shard. Add -p annotate or -p tensor-parallel")
    if not passes:
        if mesh is not None and mesh.ranks > 1:
            raise MeshpassError(f"no pass uses the mesh {mesh}. Add one, such as -p data-parallel")
        return job
    demand_slots(job.main)
    job = lift(job)
    if mesh is not None and mesh != job.mesh:
        if job.split or (job.annotated and set(job.mesh.axes) - set(mesh.axes)):
            raise MeshpassError(f"the program is already laid out for the mesh {job.mesh}, not {mesh}")
        job = replace(job, mesh=mesh)
    job = replace(job, shards=(*job.shards, *shards))
    try:
        return _run(job, passes, announce)
    except MeshpassError as error:
        raise MeshpassError(f"{error}{_working_order(job, passes)}") from error


def _run(job: Job, passes: Sequence[Pass], announce: Announce | None = None) -> Job:
    for index, instance in enumerate(passes):
        if announce is not None:
            announce(instance.name)
        try:
            result = instance.run(replace(job, peak_bytes=partial(_peak_after, passes[index + 1 :]))).apply()
            check_structure(job, result)
        except MeshpassError as error:
            raise MeshpassError(f"{instance.name}: {error}") from error
        except KeyError as error:
            blame_undeclared(job, instance.name, error)
            raise
        job = replace(result, pipeline=(*job.pipeline, spell_pass(instance)), peak_bytes=None)
    return job


def _peak_after(later: Sequence[Pass], job: Job, batch: int) -> int:
    return peak_bytes(_run(job, later), batch)


def _working_order(job: Job, passes: Sequence[Pass]) -> str:
    """A line that gives an order in which the same passes are accepted, if the usual order is one."""
    usual = in_usual_order(passes)
    if usual == list(passes):
        return ""
    try:
        _run(job, usual)
    except MeshpassError:
        return ""
    return "\nThis order works: " + " ".join(f"-p {shlex.quote(spell_pass(instance))}" for instance in usual)
