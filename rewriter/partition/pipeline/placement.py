"""The stages that run each op, and that keep each piece of state.

Anchored ops, and those that follow from them, get their stages from dataflow. Any other op runs wherever its result
is needed, and state is kept wherever it is used.
"""

from bisect import bisect_right
from collections import defaultdict

from ... import ops as table
from ...analysis.interface import named_in_attributes
from ...analysis.linearity import non_linear_ops
from ...analysis.step import LOSS_SCALING
from ...errors import MeshpassError
from ...ir import Op, Program
from ...ir.attrs import RECOMPUTED
from ...ops import Trait
from .parts import StepParts, is_repeatable

StageSet = frozenset[int]
_NONE: StageSet = frozenset()


class StagePlacement:
    def __init__(self, program: Program, parts: StepParts, starts: list[int]) -> None:
        self.parts, self.step, self.flow, self.count = parts, parts.step, parts.step.flow, len(starts) + 1
        self.every: StageSet = frozenset(range(self.count))
        self.bound = {op: frozenset([bisect_right(starts, index)]) for index, op in enumerate(parts.anchored)}
        self.runs: defaultdict[Op, StageSet] = defaultdict(frozenset)
        self.holders: defaultdict[str, StageSet] = defaultdict(frozenset)
        self.originals: dict[tuple[str, int], str] = {}  # what a stage reads in the place of another stage's replay
        self.inputs_at: dict[Op, dict[str, StageSet]] = {}  # for an op of the update, the stages that have each input
        self._home: dict[str, int] = {}  # by serial value, the stage that first computes it
        self._replays: dict[Op, int] = {}
        self._made: dict[tuple[object, ...], str] = {}
        for op in parts.anchored:
            for var in (self.step.vars[name] for name in self.flow.writes[op] if name in self.step.vars):
                self._home.setdefault(var.identity.stands_for or var.name, min(self.bound[op]))
                self._made[var.identity.stands_for, var.dtype, var.shape, var.layout] = var.name
        self._place_backward(set(non_linear_ops(program)))
        self._place_by_need(parts.forward + parts.backward)
        before = None
        while before != self.holders:  # an op of the update runs wherever the state that it writes is kept
            before = self.holders.copy()
            self._place_update()
            self._place_by_need(parts.forward + parts.backward + parts.update)
            self._keep_unread_state()

    def reads(self, op: Op) -> list[str]:
        return [*self.flow.reads[op], *named_in_attributes(op), *op.place.predicates]

    def source(self, name: str, reader: Op) -> StageSet:
        """The stages that compute the value, if only they can. Several hold a summand each."""
        producer = self.flow.producer(name, reader)
        return _NONE if producer is None else self.bound.get(producer, _NONE)

    def has_own_scratch(self, name: str, stage: int) -> bool:
        """The calls of one RNN share a variable for their generator's state. Each stage that calls it has its own."""
        writers = self.flow.writers(name)
        draws = all(table.row(op.type).is_random for op in writers) and any(stage in self.runs[op] for op in writers)
        return (
            draws and not self.step.is_state(name) and all(table.is_gradient(op.type) for op in self.flow.readers(name))
        )

    def _place_backward(self, non_linear: set[Op]) -> None:
        """An op runs as late in the pipeline as the gradients that it reads allow, and no later than its forward op."""
        flow, last = self.flow, self.count - 1
        backward, read_by = set[Op](), dict[str, int]()
        for op in self.parts.backward:
            sources = [self.source(name, op) for name in flow.reads[op] if flow.producer(name, op) in backward]
            values = [self.step.gradient_of.get(name, "") for name in flow.reads[op]]
            homes = [self._home[value] for value in values if value in self._home]
            if RECOMPUTED in op.attrs:
                self._note_replay(op)
                continue
            if not sources and op not in self.step.seeds and is_repeatable(op):
                if any(map(self.step.is_state, flow.writes[op])):  # it counts over the micro-batches
                    self.bound[op] = frozenset([last])
                continue
            several = _NONE.union(*(stages for stages in sources if len(stages) > 1))
            if table.has(op, Trait.SUMS_INPUTS) and values[0] and not homes:  # the summands of a tied weight's gradient
                self.bound[op] = _NONE.union(*sources)
            elif several:
                if op in non_linear or any(stages != several for stages in sources):
                    raise MeshpassError(f"{op} works on a gradient that several stages add to. Keep its weight on one")
                self.bound[op] = several
            else:
                limits = [*map(min, sources), *(homes if table.is_gradient(op.type) else [])]
                self.bound[op] = frozenset(
                    [min([last, *limits, *(read_by.get(name, last) for name in flow.writes[op])])]
                )
            backward.add(op)
            read_by |= {name: min([read_by.get(name, last), *self.bound[op]]) for name in flow.reads[op]}

    def _note_replay(self, op: Op) -> None:
        values = (self.step.vars[name].identity.stands_for or "" for name in op.writes)
        if homes := [self._home[value] for value in values if value in self._home]:
            self._replays[op] = homes[0]

    def _place_by_need(self, ops: list[Op]) -> None:
        for op in reversed(ops):
            state = [name for name in self.flow.writes[op] if self.step.is_state(name)]
            if op in self.bound:
                self.runs[op] = self.bound[op]
            elif not self.parts.predicates.isdisjoint(op.writes) or table.has(op, Trait.MOVES_LOSS_SCALE):
                self.runs[op] = self.every
            else:
                self.runs[op] = self.runs[op].union(*map(self.holders.__getitem__, state))
            at = self.inputs_at.get(op, {})
            for name in state:
                self.holders[name] |= at.get(name, self.runs[op])
            for name in self.reads(op) if self.runs[op] else []:
                if name not in at:
                    self._need(name, op)

    def _need(self, name: str, reader: Op) -> None:
        stages, producer = self.runs[reader], self.flow.producer(name, reader)
        if self.step.is_state(name):
            self.holders[name] |= stages
        if producer in self._replays:
            var, home = self.step.vars[name], self._replays[producer]
            original = self._made.get((var.identity.stands_for, var.dtype, var.shape, var.layout))
            if original is not None:
                self.originals |= {(name, stage): original for stage in stages - {home}}
                stages &= {home}
        if producer is not None and producer not in self.bound:
            self.runs[producer] |= stages

    def _keep_unread_state(self) -> None:
        """State that no stage needs, such as a count of steps, moves on the stage where its op stands."""
        stages = frozenset([0])
        for op in self.parts.forward + self.parts.backward + self.parts.update:
            stages = frozenset([min(self.bound[op])]) if op in self.bound else stages
            for name in filter(self.step.is_state, self.flow.writes[op]):
                self.holders[name] = self.holders[name] or stages

    def _place_update(self) -> None:
        """An op runs where its inputs are. One that joins those of different stages runs on all."""
        flow, update = self.flow, set(self.parts.update)
        at: dict[str, StageSet] = {}
        joined: set[str] = set()  # all stages have these, as they have the global norm, so they bind no op to a stage
        for op in self.parts.forward + self.parts.backward:
            if op in self.bound:
                at |= dict.fromkeys(flow.writes[op], self.bound[op])
        for gradient in self.step.gradients:
            names = gradient.parameter, gradient.master, gradient.name, *gradient.state
            at |= dict.fromkeys(names, at.get(gradient.name, _NONE).union(*map(self.holders.__getitem__, names[:2])))
        for op in filter(update.__contains__, flow.ops):
            inputs = self.inputs_at[op] = {name: at[name] for name in flow.reads[op] if name in at}
            state = [name for name in flow.writes[op] if self.step.is_state(name)]
            if not inputs and is_repeatable(op) and at.keys().isdisjoint(state):
                for name in flow.writes[op]:
                    at.pop(name, None)
                continue
            if op.type in LOSS_SCALING:  # each stage runs it on its own gradients
                self.bound[op] = self.every
                at |= {name: self.every for name in op.writes if name not in inputs}
                joined.update(name for name in op.writes if name not in inputs)
                continue
            places = {stages for name, stages in inputs.items() if name not in joined}
            keepers = _NONE.union(*(at.get(name, self.holders[name]) for name in state))
            joins = not self.parts.predicates.isdisjoint(op.writes) or (len(places) != 1 and not keepers)
            self.bound[op] = self.every if joins else keepers or places.pop()
            at |= dict.fromkeys(flow.writes[op], self.bound[op])
            (joined.update if joins else joined.difference_update)(flow.writes[op])
