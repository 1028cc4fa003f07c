"""A pipeline's schedule: the order in which each stage runs the ranges of its main program, on which micro-batch."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from .attrs import STARTS
from .op import Op
from .program import Program

PIPELINE_AXIS = "pp"
RANGES = ("receive", "forward", "send", "receive_gradients", "backward", "send_gradients", "update")  # in file order
RECEIVE, FORWARD, SEND, RECEIVE_GRADIENTS, BACKWARD, SEND_GRADIENTS, UPDATE = RANGES
# For each transfer, where the other stage lies, and the range that it runs meanwhile.
_PARTNERS = {
    SEND: (1, RECEIVE),
    RECEIVE: (-1, SEND),
    SEND_GRADIENTS: (-1, RECEIVE_GRADIENTS),
    RECEIVE_GRADIENTS: (1, SEND_GRADIENTS),
}


class Turn(NamedTuple):
    op_range: str
    micro_batch: int


Schedule = Sequence[Sequence[Turn]]  # by stage


class Stages(NamedTuple):
    """What a manifest says of a pipeline."""

    cuts: Sequence[str]  # the tensor with which each stage but the last ends
    schedule: Schedule


def one_forward_one_backward(stages: int, micro_batches: int) -> Schedule:
    """1F1B. Transfers block, so each is a turn of its own, and all stages take them in one global order."""
    queues = [deque(_computations(stages - 1 - stage, micro_batches)) for stage in range(stages)]
    schedule: list[list[Turn]] = [[] for _ in queues]
    arrived = {(0, Turn(FORWARD, index)) for index in range(micro_batches)}
    arrived |= {(stages - 1, Turn(BACKWARD, index)) for index in range(micro_batches)}
    while any(queues):
        done = [
            (stage, queue.popleft()) for stage, queue in enumerate(queues) if queue and (stage, queue[0]) in arrived
        ]
        for stage, turn in done:
            schedule[stage].append(turn)
        for stage, turn in done:
            peer = stage + 1 if turn.op_range == FORWARD else stage - 1
            if 0 <= peer < stages:
                send, receive = (SEND, RECEIVE) if peer > stage else (SEND_GRADIENTS, RECEIVE_GRADIENTS)
                schedule[stage].append(Turn(send, turn.micro_batch))
                schedule[peer].append(Turn(receive, turn.micro_batch))
                arrived.add((peer, turn))
        for stage, turn in done:
            if turn.op_range == BACKWARD:
                schedule[stage].append(Turn(UPDATE, turn.micro_batch))
    return schedule


def _computations(later_stages: int, micro_batches: int) -> list[Turn]:
    """A stage runs one forward pass ahead for each later stage, and then takes the two kinds in turn."""
    turns = [Turn(FORWARD, index) for index in range(min(later_stages, micro_batches))]
    for index in range(micro_batches):
        if index + later_stages < micro_batches:
            turns.append(Turn(FORWARD, index + later_stages))
        turns.append(Turn(BACKWARD, index))
    return turns


def end_times(schedule: Schedule, duration: Callable[[int, str], float]) -> list[list[float]]:
    """When each turn ends, given how long a range takes on a stage. Turns that would wait for ever are left out."""
    ends: list[list[float]] = [[] for _ in schedule]

    def waiting(stage: int) -> Turn | None:
        has_turn = 0 <= stage < len(ends) and len(ends[stage]) < len(schedule[stage])
        return schedule[stage][len(ends[stage])] if has_turn else None

    pending = list(range(len(schedule)))
    while pending:
        if (turn := waiting(stage := pending.pop())) is None:
            continue
        step, other = _PARTNERS.get(turn.op_range, (0, turn.op_range))
        if waiting(stage + step) == Turn(other, turn.micro_batch):
            both = {stage, stage + step}
            end = max(ends[each][-1] if ends[each] else 0 for each in both)
            end += max(duration(stage, turn.op_range), duration(stage + step, other))
            for each in both:
                ends[each].append(end)
            pending += both
    return ends


def in_flight(turns: Sequence[Turn]) -> int:
    """The most micro-batches whose activations a stage holds at once."""
    return max(accumulate((turn.op_range == FORWARD) - (turn.op_range == BACKWARD) for turn in turns), default=1)


def bubble(stages: int, micro_batches: int) -> float:
    """The share of an update in which a stage waits, if all stages are equally fast."""
    return (stages - 1) / (micro_batches + stages - 1)


def with_ranges(program: Program) -> Program:
    """A stage's program as it was read, with each op placed in its range. The file marks only the first of each."""
    current, ops = None, []
    for op in program.ops:
        current = op.attr(STARTS, op.place.op_range or current)
        ops.append(op.placed(op_range=current))
    return program.with_ops(ops)


def ops_by_range(program: Program) -> dict[str, list[Op]]:
    """Of a program whose ops are placed. A range that has none is there too."""
    return {name: [op for op in program.ops if op.place.op_range == name] for name in RANGES}
