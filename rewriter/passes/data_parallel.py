"""Data parallelism. The pass says what replicas share; `lower.reduction` places the collectives."""

from dataclasses import dataclass

from meshpass.analysis.caveats import batch_caveats
from meshpass.analysis.demands import demand_gradients, demand_replicable
from meshpass.analysis.step import step_of
from meshpass.errors import MeshpassError
from meshpass.ir.edit import Edit
from meshpass.ir.job import Job, Replicas
from meshpass.passes.base import MEGABYTE, Pass, batch_span, option
from meshpass.spellings import matching


@dataclass(frozen=True)
class DataParallel(Pass):
    """Split the batch over the axis dp, and average each gradient across it.

    Each gradient is reduced once, after its last writer and before the clip, the decay or the optimizer reads it.
    Startup makes the replicas equal.
    """

    name = "data-parallel"

    bucket_mb: float = option(32, "Fuse gradients into buckets of this many MiB; 0 reduces each alone", least=0)
    rings: int = option(1, "Alternate the reductions over this many rings", least=1)
    skip: tuple[str, ...] = option((), "Globs of parameters that are already split across ranks, and are left out")

    def run(self, job: Job) -> Edit:
        span = batch_span(job)
        if job.replicas is not None:
            raise MeshpassError("the gradients are already averaged over dp. Give the pass once")
        step = step_of(job.main)
        demand_gradients(step)
        local = frozenset(matching(self.skip, (g.parameter for g in step.gradients), "trained parameter"))
        if len(local) == len(step.gradients):
            raise MeshpassError("skip matches every parameter, so nothing is left to reduce")
        demand_replicable(step, but=local)

        edit = Edit(job, self.name)
        replicas = Replicas(self.name, round(self.bucket_mb * MEGABYTE), self.rings, local)
        edit.record(replicas=replicas, split={span.name: self.name} | job.split)
        for caveat in batch_caveats(job.main) if span.size > 1 else ["dp has one rank, so there is nothing to reduce"]:
            edit.note(caveat)
        return edit
