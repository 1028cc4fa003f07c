"""Annotation alone: the mesh and the mappings go into the file, and no op comes or goes."""

from dataclasses import dataclass, replace

from ..analysis.propagation import Propagation
from ..analysis.shapes import with_known_sizes
from ..analysis.step import step_of
from ..ir import Layout
from ..ir.edit import Edit
from ..ir.job import Job
from .base import Pass
from .shards import given_mappings


@dataclass(frozen=True)
class Annotate(Pass):
    """Write the mesh, and a mapping for every variable and op, into the file.

    The batch is on dp and all else is replicated, but for what --shard sets and what follows from that.
    """

    name = "annotate"
    takes_shards = True

    def run(self, job: Job) -> Edit:
        edit = Edit(job, self.name)
        edit.plan = replace(job.plan, annotated=True)
        if job.plan.split.keys() & job.plan.tensor_axes:
            edit.note("the program is partitioned, and so has its mappings already")
            return edit
        step = step_of(with_known_sizes(job.main))
        mappings = Propagation(step, job.mesh, given_mappings(job, step.vars)).mappings
        for name, mapping in mappings.items():
            edit.main.declare(step.vars[name].laid_out(Layout(mapping)))
            var = job.startup.vars.get(name)
            if var is not None and var.persistable and len(var.shape) == len(mapping):
                edit.startup.declare(var.laid_out(Layout(mapping)))
        return edit
