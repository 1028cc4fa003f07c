"""A pipeline's schedule runs every range of every micro-batch once, and no stage waits for ever."""

from collections.abc import Iterator, Sequence

from ..ir import Program
from ..ir.attrs import STARTS
from ..ir.schedule import RANGES, Turn, ops_by_range, with_ranges
from .collectives import CollectiveCall, calls_of
from .finding import Diagnostic


def schedule_diagnostics(main: Program, turns: Sequence[Turn], micro_batches: int) -> Iterator[Diagnostic]:
    marks = [op.attr(STARTS) for op in main.ops if STARTS in op.attrs]
    if marks != [name for name in RANGES if name in marks] or (main.ops and STARTS not in main.ops[0].attrs):
        yield Diagnostic("schedule", None, f"does not mark its ranges in the order {', '.join(RANGES)}")
        return
    done = dict.fromkeys(marks, 0)  # by range, the micro-batches that it has run
    for op_range, index in (turn for turn in turns if turn.op_range in done):
        waiting = next((name for name in marks[: marks.index(op_range)] if done[name] <= index), None)
        if index != done[op_range] or waiting:
            problem = f"before its {waiting}" if waiting else f"where micro-batch {done[op_range]} is due"
            yield Diagnostic("schedule", None, f"is scheduled to run {op_range} for micro-batch {index} {problem}")
            return
        done[op_range] += 1
    for op_range in (name for name in marks if done[name] != micro_batches):
        yield Diagnostic("schedule", None, f"runs {op_range} for {done[op_range]} of {micro_batches} micro-batches")


def scheduled_calls(main: Program, turns: Sequence[Turn], micro_batches: int, rings: set[int]) -> list[CollectiveCall]:
    """The collectives of one update on these rings. Those in a conditional update come with the last micro-batch."""
    ranges = ops_by_range(with_ranges(main))
    calls = {
        name: [each for each in calls_of(main.with_ops(ops)) if each.ring in rings] for name, ops in ranges.items()
    }
    return [
        call._replace(micro_batch=index)
        for op_range, index in turns
        for call in calls[op_range]
        if not call.conditions or index == micro_batches - 1
    ]
