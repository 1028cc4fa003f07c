"""From programs as they were read to the form that passes work on: the inverse of emitting, for one rank."""

from dataclasses import replace

from ..errors import MeshpassError
from ..ir.attrs import PASS
from ..ir.job import Job
from .annotations import read_annotations
from .blocks import unfold


def lift(job: Job) -> Job:
    if job.lifted:
        return job
    require_whole(job)
    initialised = {name for op in job.startup.ops for name in op.writes}
    for var in job.main.vars.values():
        if var.persistable and var.inserted and var.name not in initialised:
            raise MeshpassError(
                f"{var.attr(PASS)} added {var.name} to this program, and the startup given does not initialise it. "
                "Give the whole job folder, with no --startup"
            )
    return read_annotations(replace(job, main=unfold(job.main), lifted=True))


def require_whole(job: Job) -> None:
    for op in (*job.main.all_ops(), *job.startup.all_ops()):
        if PASS in op.attrs and "ring_id" in op.attrs and not op.blocks:
            raise MeshpassError(
                f"this is one rank of a job: {op.attr(PASS)} inserted {op}. "
                "Apply all the passes to the serial program in one command"
            )
