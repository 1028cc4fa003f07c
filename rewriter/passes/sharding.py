"""ZeRO. The pass is an entry in the plan. Owners depend on the final sizes, so `partition.owners` chooses them."""

from dataclasses import dataclass, replace
from typing import Literal

from ..analysis.requirements import require_an_optimizer_each, require_one_update, require_replicable
from ..analysis.step import step_of
from ..errors import MeshpassError
from ..ir.edit import Edit
from ..ir.job import Job
from ..ir.plan import Zero
from .base import MEGABYTE, Pass, batch_group, option
from .splitting import split_batch


@dataclass(frozen=True)
class Sharding(Pass):
    """Give each parameter an owner among the replicas, which alone keeps its optimizer state and updates it.

    It includes data parallelism. Stage 1 broadcasts the updated parameters. Stage 2 also reduces each gradient to
    its owner alone. Stage 3 keeps the parameter there too, and sends it to the others just before they read it.
    A large tensor that would unbalance the owners is sliced across them.
    """

    name = "sharding"

    stage: Literal[1, 2, 3] = option(1, "How much is kept by the owner alone")
    degree: int | None = option(None, "Replicas that share one copy; all of dp unless given", least=1)
    bucket_mb: float | None = option(None, "MiB in a bucket; that of data-parallel, or 32, unless given", least=0)
    accumulate: Literal["owner", "replica"] = option("owner", "Who adds up the micro-steps' gradients, from stage 2 on")

    def run(self, job: Job) -> Edit:
        group = batch_group(job)
        degree = self.degree or group.size
        if group.size % degree:
            raise MeshpassError(f"degree={degree} does not divide dp={group.size}")
        if job.plan.zero is not None:
            raise MeshpassError("the parameters have owners already. Give the pass once")
        step = step_of(job.main)
        require_one_update(step)
        require_an_optimizer_each(step)

        edit = Edit(job, self.name)
        bucket_bytes = None if self.bucket_mb is None else round(self.bucket_mb * MEGABYTE)
        zero = Zero(self.name, self.stage, degree, bucket_bytes, self.stage > 1 and self.accumulate == "owner")
        edit.plan = replace(job.plan, zero=zero, split={group.name: self.name} | job.plan.split)
        if degree == 1:
            edit.note("with a degree of 1 every replica keeps everything")
        if job.plan.gradient_sync is None:
            split_batch(edit, replicas=group.size)
        require_replicable(step, but=job.plan.gradient_sync.local if job.plan.gradient_sync else frozenset())
        return edit
