"""Annotation alone: the mesh and the mappings go into the file, and no op comes or goes."""

from dataclasses import dataclass

from meshpass.analysis.open_sizes import with_known_sizes
from meshpass.analysis.propagation import Layout
from meshpass.analysis.step import step_of
from meshpass.ir.edit import Edit
from meshpass.ir.job import Job
from meshpass.ir.mesh import BATCH_AXIS
from meshpass.passes.base import Pass
from meshpass.passes.shards import given_mappings


@dataclass(frozen=True)
class Annotate(Pass):
    """Write the mesh, and a mapping for every variable and op, into the file.

    The batch is on dp and all else is replicated, but for what --shard sets and what follows from that.
    """

    name = "annotate"
    takes_shards = True

    def run(self, job: Job) -> Edit:
        edit = Edit(job, self.name)
        edit.record(annotated=True)
        if job.split.keys() - {BATCH_AXIS}:
            edit.note("the program is partitioned, and so has its mappings already")
            return edit
        step = step_of(with_known_sizes(job.main))
        mappings = Layout(step, job.mesh, given_mappings(job, step.vars)).mappings
        for name, mapping in mappings.items():
            edit.main.declare(step.vars[name].replace(mapping=mapping))
            var = job.startup.vars.get(name)
            if var is not None and var.persistable and len(var.shape) == len(mapping):
                edit.startup.declare(var.replace(mapping=mapping))
        return edit
