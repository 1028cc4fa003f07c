"""ZeRO sharding. The pass says what is owned; `lower.owners` and its neighbours place the ops."""

from dataclasses import dataclass
from typing import Literal

from meshpass.analysis.caveats import batch_caveats
from meshpass.analysis.demands import demand_one_update, demand_replicable
from meshpass.analysis.step import step_of
from meshpass.errors import MeshpassError
from meshpass.ir.edit import Edit
from meshpass.ir.job import Job, Ownership
from meshpass.passes.base import MEGABYTE, Pass, batch_span, option


@dataclass(frozen=True)
class Sharding(Pass):
    """Give each parameter an owner among the replicas, which alone keeps its optimizer state and updates it.

    It includes data parallelism. Stage 1 broadcasts the updated parameters. Stage 2 also reduces each gradient to
    its owner alone. Stage 3 keeps the parameter there too, and sends it to the others just before they read it.
    """

    name = "sharding"

    stage: Literal[1, 2, 3] = option(1, "How much is kept by the owner alone")
    degree: int | None = option(None, "Replicas that share one copy; all of dp unless given", least=1)
    bucket_mb: float | None = option(None, "MiB in a bucket; that of data-parallel, or 32, unless given", least=0)

    def run(self, job: Job) -> Edit:
        span = batch_span(job)
        degree = self.degree or span.size
        if span.size % degree:
            raise MeshpassError(f"degree={degree} does not divide dp={span.size}")
        if job.ownership is not None:
            raise MeshpassError("the parameters have owners already. Give the pass once")
        step = step_of(job.main)
        demand_one_update(step)
        demand_replicable(step, but=job.replicas.local if job.replicas else frozenset())
        for op in step.optimizers:
            if len(op.inputs.get("Param", ())) > 1:
                raise MeshpassError(f"{op} updates several parameters at once. Save it with use_multi_tensor=False")

        edit = Edit(job, self.name)
        bucket_bytes = None if self.bucket_mb is None else round(self.bucket_mb * MEGABYTE)
        edit.record(
            ownership=Ownership(self.name, self.stage, degree, bucket_bytes), split={span.name: self.name} | job.split
        )
        if degree == 1:
            edit.note("with a degree of 1 every replica keeps everything")
        for caveat in batch_caveats(job.main) if span.size > 1 and job.replicas is None else ():
            edit.note(caveat)
        return edit
