"""Search for the least recomputation that fits a memory budget, by running the later passes on each try."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

from .analysis.memory import Timeline
from .analysis.sizes import open_batch_feeds, require_known
from .emit.lowered import Lowered
from .errors import MeshpassError
from .ir.edit import Edit
from .ir.job import Job
from .ir.schedule import in_flight
from .pass_manager import run_passes
from .passes.base import Pass
from .passes.recompute import Recompute
from .passes.recompute.replay import Replay
from .syntax import format_size

_STEPS = 64  # each try runs the later passes too, so the search is no finer than this


def fit_budget(recompute: Recompute, budget: int, later: Sequence[Pass], job: Job) -> Edit:
    """Drop more and more until the job fits, in two orders: earliest first, and cheapest for its size first."""
    forward, droppable = recompute.choices(job)
    if recompute.batch is None and open_batch_feeds(job.main):
        raise MeshpassError("the file leaves the batch size open, so a budget needs batch=N, or --batch N")

    def cost(name: str) -> int:
        return forward.flops(forward.maker[name])

    @cache
    def attempt(dropped: frozenset[str]) -> tuple[int, int]:
        replay = Replay(Edit(job, recompute.name), forward, set(dropped))
        peak = _peak_bytes(run_passes(replay.insert().apply(), later), forward.batch)
        return peak, sum(map(forward.flops, replay.replayed))

    def fewest(order: list[str]) -> frozenset[str]:
        counts = sorted({len(order) * step // _STEPS for step in range(_STEPS + 1)})
        first = bisect_left(counts, True, key=lambda count: attempt(frozenset(order[:count]))[0] <= budget)
        return frozenset(order[: counts[first]])

    earliest = sorted(droppable, key=lambda name: (forward.index[forward.maker[name]], name))
    cheapest = sorted(earliest, key=lambda name: cost(name) / max(forward.nbytes(name), 1))
    nothing, everything = frozenset[str](), frozenset(droppable)
    least = min(attempt(nothing)[0], attempt(everything)[0])
    if least > budget:
        raise MeshpassError(
            f"the budget of {format_size(budget)} is too small. The least that fits is {format_size(least)} "
            f"({least} bytes). Lower the batch, or use more of amp, sharding and tensor-parallel"
        )
    chosen = nothing
    if attempt(nothing)[0] > budget:
        chosen = min(map(fewest, (earliest, cheapest)), key=lambda dropped: attempt(dropped)[1])
    edit = Replay(Edit(job, recompute.name), forward, set(chosen)).insert()
    edit.note(
        f"the fullest rank needs an estimated {format_size(attempt(chosen)[0])} of the {format_size(budget)} allowed"
    )
    if not edit.main:
        edit.note("nothing needs to be replayed")
    return edit


def _peak_bytes(job: Job, batch: int) -> int:
    """On the fullest rank."""
    lowered, peaks = Lowered(job), []
    stages = lowered.manifest.stages if job.plan.pipelining else None
    for stage, held in enumerate(map(in_flight, stages.schedule) if stages else [1]):
        spmd = lowered.spmd("main", stage)
        timeline = Timeline(spmd.program, batch, in_flight=held)
        require_known(timeline.unknown_sizes(), "a budget")
        peaks += [timeline.peak(masks, spmd.absent(masks)) for masks in {*map(spmd.masks, range(lowered.ranks))}]
    return max(peaks)
