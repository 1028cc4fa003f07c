"""The memory that a job needs, for passes that have a budget."""

from meshpass.analysis.memory import Timeline
from meshpass.ir.job import Job
from meshpass.lower.ranks import Lowered


def peak_bytes(job: Job, batch: int) -> int:
    """On the fullest rank."""
    lowered = Lowered(job)
    spread = lowered.spread()
    timeline = Timeline(spread.program, batch)
    return max(timeline.peak(guards, spread.absent(guards)) for guards in {*map(spread.guards, range(lowered.ranks))})
