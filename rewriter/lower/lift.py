"""From programs as they were read to the form that passes work on: the inverse of lowering, for one rank."""

from dataclasses import replace

from meshpass.errors import MeshpassError
from meshpass.ir.attrs import PASS
from meshpass.ir.job import Job
from meshpass.lower.annotations import read_annotations
from meshpass.lower.gates import unfold


def lift(job: Job) -> Job:
    if job.lifted:
        return job
    for program in (job.main, job.startup):
        for op in program.all_ops():
            if PASS in op.attrs and "ring_id" in op.attrs:
                raise MeshpassError(
                    f"this is one rank of a job: {op.attr(PASS)} inserted {op}. "
                    "Apply all the passes to the serial program in one command"
                )
    return read_annotations(replace(job, main=unfold(job.main), lifted=True))
