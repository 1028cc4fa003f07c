"""From one step to a job for each stage of a pipeline. The stages of partitioning then work on each as on any job."""

from dataclasses import replace

from ...ir.edit import Edit
from ...ir.job import Job
from ...ir.schedule import PIPELINE_AXIS
from .cuts import Cuts
from .parts import StepParts
from .placement import StagePlacement
from .programs import StagePrograms
from .startup import with_startups


def cut_into_stages(job: Job) -> list[Job]:
    pipelining = job.plan.pipelining
    if pipelining is None or (group := job.mesh.group(PIPELINE_AXIS)).size == 1:
        return [job]
    edit, parts = Edit(job, pipelining.pass_name), StepParts(job.main)
    cuts = Cuts(job.main, parts)
    starts = cuts.named(pipelining.cuts) if pipelining.cuts else cuts.balanced(group.size)
    placement = StagePlacement(job.main, parts, starts)
    mains = StagePrograms(edit.main, job.mesh, placement).programs()
    programs = with_startups(edit, group, mains)

    ends = tuple(cuts.end_of(start) for start in starts)
    edit.note(f"the stages end at {', '.join(ends)} and the loss, and have {cuts.shares(starts)} of the cost")
    tied = tuple(sorted(name for name, stages in placement.holders.items() if len(stages) > 1))
    if shared := [name for name in tied if job.main.vars[name].is_parameter]:
        more = f" and {len(shared) - 1} more parameters are" if shared[1:] else " is"
        edit.note(f"{shared[0]}{more} kept by several stages, which add up their gradients")
    edit.plan = replace(job.plan, pipelining=pipelining._replace(cuts=ends, tied=tied))
    whole = edit.apply()
    return [replace(whole, main=main, startup=startup, edited=True) for main, startup in programs]
