"""Data parallelism. The pass is an entry in the plan, and `partition.gradients` places the collectives."""

from dataclasses import dataclass, replace

from ..analysis.requirements import require_gradients, require_replicable
from ..analysis.step import step_of
from ..errors import MeshpassError
from ..ir.edit import Edit
from ..ir.job import Job
from ..ir.plan import BUCKET_BYTES, GradientSync
from ..syntax import matching
from .base import MEGABYTE, Pass, batch_group, option
from .splitting import split_batch


@dataclass(frozen=True)
class DataParallel(Pass):
    """Split the batch over the axis dp, and reduce each gradient across it to that of the whole batch.

    Each gradient is reduced once, after its last writer and before the clip, the decay or the optimizer reads it.
    Startup makes the replicas equal.
    """

    name = "data-parallel"

    bucket_mb: float = option(
        BUCKET_BYTES // MEGABYTE, "Fuse gradients into buckets of this many MiB; 0 reduces each alone", least=0
    )
    rings: int = option(1, "Alternate the reductions over this many rings", least=1)
    skip: tuple[str, ...] = option((), "Globs of parameters that are already split across ranks, and are left out")

    def run(self, job: Job) -> Edit:
        group = batch_group(job)
        if job.plan.gradient_sync is not None:
            raise MeshpassError("the gradients are already averaged over dp. Give the pass once")
        step = step_of(job.main)
        require_gradients(step)
        local = frozenset(matching(self.skip, (g.parameter for g in step.gradients), "trained parameter"))
        if len(local) == len(step.gradients):
            raise MeshpassError("skip matches every parameter, so nothing is left to reduce")

        edit = Edit(job, self.name)
        sync = GradientSync(self.name, round(self.bucket_mb * MEGABYTE), self.rings, local)
        edit.plan = replace(job.plan, gradient_sync=sync, split={group.name: self.name} | job.plan.split)
        if group.size == 1:
            edit.note("dp has one rank, so there is nothing to reduce")
        split_batch(edit, replicas=group.size)
        require_replicable(step, but=local)
        return edit
