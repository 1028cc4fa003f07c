"""Replay as little as fits a memory budget."""

from bisect import bisect_left
from functools import cache

from meshpass import ops as table
from meshpass.errors import MeshpassError
from meshpass.ir.edit import Edit
from meshpass.ir.job import Job
from meshpass.passes.recompute.forward import Forward
from meshpass.passes.recompute.replay import Replay
from meshpass.spellings import spell_size

_STEPS = 64  # each try runs the later passes too, so the search is no finer than this


def fit(job: Job, pass_name: str, forward: Forward, droppable: set[str], budget: int) -> Edit:
    """Drop more and more until the job fits, in two orders: earliest first, and cheapest for its size first."""
    measure = job.peak_bytes
    assert measure is not None

    def cost(name: str) -> int:
        return table.flops(forward.maker[name], forward.step.vars, forward.batch) or 0

    @cache
    def attempt(dropped: frozenset[str]) -> tuple[int, int]:
        replay = Replay(Edit(job, pass_name), forward, set(dropped))
        peak = measure(replay.insert().apply(), forward.batch)
        return peak, sum(table.flops(op, forward.step.vars, forward.batch) or 0 for op in replay.replayed)

    earliest = sorted(droppable, key=lambda name: (forward.index[forward.maker[name]], name))
    cheapest = sorted(earliest, key=lambda name: cost(name) / max(forward.nbytes(name), 1))
    counts = sorted({len(droppable) * step // _STEPS for step in range(_STEPS + 1)})
    nothing, everything = frozenset[str](), frozenset(droppable)
    least = min(attempt(nothing)[0], attempt(everything)[0])
    if least > budget:
        raise MeshpassError(
            f"the budget of {spell_size(budget)} is too small. The least that fits is {spell_size(least)} "
            f"({least} bytes). Lower the batch, or use more of amp, sharding and tensor-parallel"
        )
    fitting = [nothing] if attempt(nothing)[0] <= budget else []
    for order in () if fitting else (earliest, cheapest):
        first = bisect_left(counts, True, key=lambda count: attempt(frozenset(order[:count]))[0] <= budget)
        fitting.append(frozenset(order[: counts[first]]))
    chosen = min(fitting, key=lambda dropped: attempt(dropped)[1])
    edit = Replay(Edit(job, pass_name), forward, set(chosen)).insert()
    edit.note(
        f"the fullest rank needs an estimated {spell_size(attempt(chosen)[0])} of the {spell_size(budget)} allowed"
    )
    return edit
