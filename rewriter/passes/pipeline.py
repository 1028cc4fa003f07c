"""Pipeline parallelism. The pass merges gradients and adds to the plan, and `partition.pipeline` cuts the step."""

from dataclasses import dataclass, replace

from ..analysis.requirements import require_an_optimizer_each
from ..analysis.step import step_of
from ..errors import MeshpassError
from ..ir.edit import Edit
from ..ir.job import Job
from ..ir.plan import Pipelining
from ..ir.schedule import PIPELINE_AXIS
from ..syntax import suggestion
from .base import Pass, option
from .merging import merge_gradients, require_mergeable

_MOST_TURNS = 2**20  # stages times micro-batches. The manifest lists each


@dataclass(frozen=True)
class Pipeline(Pass):
    """Cut the program into stages along the axis pp, and run micro-batches through them, one forward, one backward.

    The stages are balanced by cost, unless `cuts` names the tensors at which they end. It includes gradient merge.
    """

    name = "pipeline"
    takes_axis = PIPELINE_AXIS

    micro_batches: int = option(1, "Micro-batches for each update", least=1)
    cuts: tuple[str, ...] = option((), "For each stage but the last, the tensor with which it ends")

    def run(self, job: Job) -> Edit:
        if PIPELINE_AXIS not in job.mesh.axes:
            raise MeshpassError(f"the mesh has no axis {PIPELINE_AXIS}. Give one, as in --mesh {PIPELINE_AXIS}=4")
        if job.plan.pipelining is not None:
            raise MeshpassError("the program is cut into stages already. Give the pass once")
        if PIPELINE_AXIS in job.plan.split:
            raise MeshpassError(
                f"{job.plan.split[PIPELINE_AXIS]} has split tensors along {PIPELINE_AXIS}. Give all passes at once"
            )
        stages, step = job.mesh.group(PIPELINE_AXIS).size, step_of(job.main)
        if any(gradient.accumulated for gradient in step.gradients):
            raise MeshpassError("the pass includes gradient merge. Leave that out, and give its steps as micro_batches")
        require_mergeable(job.main)
        if stages > 1:
            require_an_optimizer_each(step)
        self._require_options(job, stages)

        edit = Edit(job, self.name)
        pipelining = Pipelining(self.name, self.micro_batches, self.cuts)
        edit.plan = replace(job.plan, pipelining=pipelining, split=job.plan.split | {PIPELINE_AXIS: self.name})
        if stages == 1:
            edit.note(f"{PIPELINE_AXIS} has one rank, so there is nothing to cut")
        elif self.micro_batches < stages:
            edit.note(f"with fewer than {stages} micro-batches, some stages are always idle")
        if self.micro_batches > 1:
            merge_gradients(edit, self.micro_batches)
        return edit

    def _require_options(self, job: Job, stages: int) -> None:
        if stages * self.micro_batches > _MOST_TURNS:
            raise MeshpassError(f"{stages} stages take at most {_MOST_TURNS // stages} micro-batches")
        if self.cuts and len(set(self.cuts)) != stages - 1:
            raise MeshpassError(f"{stages} stages need {stages - 1} cuts, and cuts names {len(set(self.cuts))}")
        for name in self.cuts:
            if name not in job.main.vars:
                raise MeshpassError(f"there is no variable {name}.{suggestion(name, job.main.vars)}")
