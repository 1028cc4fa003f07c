"""The serial side: what one update should give."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .. import ops as table
from ..analysis.step import Step, step_of
from ..errors import MeshpassError
from ..ir import Mesh, Op, Program, Shape
from ..ir.numbers import Array
from ..simulate.machine import Hook, Machine, RunError
from ..simulate.ranks import run_together
from ..simulate.samples import Batch
from ..simulate.single import Values
from .draws import Draws
from .feeds import Feeds, joined
from .result import UnfitBatchError
from .split import Split
from .whole import MicroBatch, WholeBatch, is_batch_norm


class Expected(NamedTuple):
    loss: Array  # of the whole batch
    gradients: Values  # by parameter, as they reach the clip
    values: Values  # every variable, once the backward pass has ended
    losses: Array  # of each micro-batch, where they were run
    statistics: Sequence[Values]  # of each replica

    def finite(self) -> "Expected":
        if not all(np.isfinite(value).all() for value in (self.loss, *self.gradients.values())):
            raise UnfitBatchError("the serial program gives NaN or infinity on these batches. Give others with --feeds")
        return self


class Method(NamedTuple):
    """How the serial program can be run on a job's batches. `Reference.survey` finds it out."""

    whole: bool = True  # whether it takes the whole batch at once
    common_draws: Sequence[Op] = ()  # these three are as in `WholeBatch`
    unmatched_draws: Sequence[Op] = ()
    split_norms: Sequence[Op] = ()


class Jitter:
    """A hook that moves every result as rounding to `bits` might. It shows how much rounding matters to a model."""

    def __init__(self, bits: int, seed: int) -> None:
        self.most, self.random = 2.0 ** -(bits + 1), np.random.default_rng(seed)

    def moved(self, value: Array) -> Array:
        if value.dtype != np.float32:
            return value
        is_exact = (value == np.round(value)) & (np.abs(value) * self.most <= 1)  # such as a mask or a count
        moved = value * (1 + self.random.uniform(-self.most, self.most, value.shape))
        return np.asarray(np.where(is_exact, value, moved), np.float32)

    def __call__(self, machine: Machine, op: Op) -> None:
        if table.row(op.type).precision is not table.Precision.ANY and op.reads:  # constants and shapes stay exact
            machine.values |= {name: self.moved(machine.values[name]) for name in op.writes if name in machine.values}


class Reference:
    """It runs the whole batch at once wherever the file allows, so it relies on no analysis of what may be split."""

    def __init__(
        self, main: Program, startup: Program, split: Split, feeds: Feeds, seed: int, rounds: bool, method: Method
    ) -> None:
        self.main, self.startup, self.step = main, startup, step_of(main)
        self.split, self.feeds, self.rounds, self.method = split, feeds, rounds, method
        self.draws = Draws(seed, Mesh(), method.common_draws)
        self.machine = Machine(0, self._draw, rounds=rounds)
        self._drawn: dict[Op, Array] = {}
        self._update = _from_the_update_on(self.step)
        self._before_update = [op for op in main.ops if op not in self._update]
        self._is_per_sample = not any(table.row(op.type).is_random or is_batch_norm(op) for op in main.all_ops())
        self._statistics = [  # that each replica moves on its own
            name
            for name, op in self.step.statistics().items()
            if op not in self._update and (is_batch_norm(op) or not method.whole)
        ]

    def start(self, as_rank: int | None = None) -> Values:
        """With a rank, from the random values that this rank draws when each has its own."""
        machine, self.draws.apart = Machine(as_rank or 0, self.draws, rounds=self.rounds), as_rank is not None
        self.draws.moments.clear()
        self._run(machine, self.startup, None)
        machine.forget_temporaries(self.main)
        return machine.values

    def survey(self) -> Method:
        """A trial run, since a size that fixes the batch may be anywhere in the file."""
        if self.split.micro_batches == 1:
            return Method()
        if self.feeds.fixed:
            return Method(whole=False)
        state, batch = self.start(), self.feeds.batch(0)
        runs, _ = self.micro_batches(state, batch, 0)
        try:
            machine = self._whole_batch(state, batch, runs, None)
        except UnfitBatchError:
            return Method(whole=False)
        return Method(True, machine.common_draws, machine.unmatched_draws, machine.split_norms)

    def weights(self) -> list[float] | None:
        """What each micro-batch counts for, where the whole batch cannot be run. None if that is not known."""
        count = self.split.micro_batches
        return [1 / count] * count if self.split.is_mean else [1.0] * count if self.split.is_sum else None

    def gradients(self, state: Values, step: int, jitter: Jitter | None = None) -> Expected:
        batch, loss = self.feeds.batch(step), self.step.loss or ""
        if jitter is not None:
            state = state | {g.parameter: jitter.moved(state[g.parameter]) for g in self.step.gradients}
            batch = [{name: jitter.moved(value) for name, value in micro_batch.items()} for micro_batch in batch]
        whole_alone = len(batch) > 1 and self.method.whole and self.split.is_mean and self._is_per_sample
        runs, statistics = ([], []) if whole_alone else self.micro_batches(state, batch, step, jitter)
        if len(batch) == 1:
            values = runs[0].values
        elif self.method.whole:
            values = self._whole_batch(state, batch, runs, jitter).values | (statistics[0] if statistics else {})
        else:
            values = self._combined(runs)
        gradients = {gradient.parameter: values[gradient.name] for gradient in self.step.gradients}
        losses = np.array([np.mean(run.values[loss]) for run in runs])
        return Expected(np.asarray(np.mean(values[loss])), gradients, values, losses, statistics)

    def micro_batches(
        self, state: Values, batch: list[Batch], step: int, after: Hook | None = None
    ) -> tuple[list[MicroBatch], list[Values]]:
        """A run on each, and the statistics with which each replica ends."""
        runs, statistics = [], list[Values]()
        for index, feeds in enumerate(batch):
            if index % self.split.micro_steps == 0:
                statistics.append({})
            self.machine.values, self._drawn = state | statistics[-1] | feeds, {}
            self.draws.moments[0] = step, index
            self.draws.again()
            self._run_to_the_update(self.machine, after)
            runs.append(MicroBatch(self.machine.values, self._drawn))
            statistics[-1] = {name: self.machine.values[name] for name in self._statistics}
        return runs, statistics

    def update(self, expected: Expected, gradients: Values) -> Values:
        """The state after an update by these gradients."""
        self.machine.values = expected.values | {g.name: gradients[g.parameter] for g in self.step.gradients}
        self._run(self.machine, self.main, self._update)
        self.machine.forget_temporaries(self.main)
        return self.machine.values

    def inexact_state(self) -> set[str]:
        """What the model moves by values of its own precision: statistics, and updates that bypass the optimizer."""
        step = self.step
        found = {name for op in (*step.forward, *step.backward) for name in step.flow.writes[op]} & step.from_batch
        found -= {gradient.name for gradient in step.gradients}
        for op in self._update:
            if not found.isdisjoint(step.flow.reads[op]):
                found.update(step.flow.writes[op])
        return found

    def _whole_batch(self, state: Values, batch: list[Batch], runs: list[MicroBatch], after: Hook | None) -> WholeBatch:
        machine = WholeBatch(runs, rounds=self.rounds)
        machine.values = state | joined(batch, self.feeds.settings)
        self._run_to_the_update(machine, after)
        return machine

    def _combined(self, runs: list[MicroBatch]) -> Values:
        """The values of the first replica, whose state is the job's, with the loss and the gradients of all."""
        weights, flow = self.weights(), self.step.flow
        assert weights is not None
        read = {name for op in self._update for name in flow.reads[op]}
        gradients = [name for op in self.step.backward for name in flow.writes[op] if name in read]
        values = dict(runs[self.split.micro_steps - 1].values)
        for name in filter(values.__contains__, (self.step.loss or "", *gradients)):
            values[name] = np.sum([run.values[name] * weight for run, weight in zip(runs, weights)], 0)
        return values

    def _draw(self, machine: Machine, op: Op, shape: Shape) -> Array:
        self._drawn[op] = self.draws(machine, op, shape)
        return self._drawn[op]

    def _run_to_the_update(self, machine: Machine, after: Hook | None) -> None:
        self._run(machine, self.main, self._before_update, after)
        for name in (self.step.loss or "", *(gradient.name for gradient in self.step.gradients)):
            if name not in machine.values:
                raise MeshpassError(f"the serial program gives {name} no value. Run `check` on it")

    def _run(self, machine: Machine, program: Program, ops: Iterable[Op] | None, after: Hook | None = None) -> None:
        machine.after = after
        try:
            run_together([machine.play(program, ops)], {})
        except RunError as error:
            raise UnfitBatchError(
                f"the serial program does not run: {error.op}: {error}. If it needs real data, give --feeds"
            ) from error


def _from_the_update_on(step: Step) -> dict[Op, None]:
    """The update, and the later ops that cannot run ahead of it, such as a layer that reads the new parameters."""
    ops: dict[Op, None] = {}
    update, read, written = set(step.update), set[str](), set[str]()
    for op in step.flow.ops:
        reads, writes = step.flow.reads[op], step.flow.writes[op]
        if op in update or not written.isdisjoint(reads + writes) or not read.isdisjoint(writes):
            ops[op] = None
            read.update(reads)
            written.update(writes)
    return ops
