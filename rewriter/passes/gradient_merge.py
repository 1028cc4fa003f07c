"""Gradient accumulation."""

from dataclasses import dataclass

from ..errors import MeshpassError
from ..ir.edit import Edit
from ..ir.job import Job
from .base import Pass, option
from .merging import merge_gradients, require_mergeable


@dataclass(frozen=True)
class GradientMerge(Pass):
    """Sum the gradients of several micro-steps in fp32, and update once.

    The reduction, clip, decay, schedule and optimizer move into a conditional block, which then clears the
    accumulators. The other micro-steps send no gradients.
    """

    name = "gradient-merge"

    steps: int = option(1, "Micro-steps for each update", alias="k_steps", least=1)
    avg: bool | None = option(None, "Divide the sum by the number of steps, or do not. By default the loss decides")

    def run(self, job: Job) -> Edit:
        if job.plan.pipelining is not None:
            raise MeshpassError("the pipeline merges the gradients of its micro-batches. Give it more of them instead")
        require_mergeable(job.main)
        edit = Edit(job, self.name)
        if self.steps == 1:
            edit.note("steps is 1, so there is nothing to merge")
        else:
            merge_gradients(edit, self.steps, self.avg)
        return edit
