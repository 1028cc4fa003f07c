"""The serial side: what one update should give."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .. import ops as table
from ..analysis.caveats import split_caveats
from ..analysis.randomness import may_differ
from ..analysis.step import Step, step_of
from ..errors import MeshpassError
from ..ir import Mesh, Op, Program
from ..ir.numbers import Array
from ..simulate.machine import Hook, Machine, RunError
from ..simulate.ranks import run_together
from .draws import Draws
from .feeds import Batch, feed_variables, joined
from .result import UnfitBatchError

Values = dict[str, Array]


class Expected(NamedTuple):
    loss: Array
    gradients: Values  # by parameter, as they reach the clip
    values: Values  # every variable, once the backward pass has ended
    statistics: Sequence[Values] = ()  # of each replica

    def finite(self) -> "Expected":
        if not all(np.isfinite(value).all() for value in (self.loss, *self.gradients.values())):
            raise UnfitBatchError("the serial program gives NaN or infinity on these batches. Give others with --feeds")
        return self


class Jitter:
    """A hook that moves every result as rounding to `bits` might. It shows how much rounding matters to a model."""

    def __init__(self, bits: int, seed: int) -> None:
        self.most, self.random = 2.0 ** -(bits + 1), np.random.default_rng(seed)

    def moved(self, value: Array) -> Array:
        if value.dtype != np.float32:
            return value
        return np.asarray(value * (1 + self.random.uniform(-self.most, self.most, value.shape)), np.float32)

    def __call__(self, machine: Machine, op: Op) -> None:
        if table.row(op.type).precision is not table.Precision.ANY and op.reads:  # constants and shapes stay exact
            machine.values |= {name: self.moved(machine.values[name]) for name in op.writes if name in machine.values}


class Reference:
    """It runs the whole batch at once where the program allows: that needs no belief about what may be averaged.

    With batch statistics, a loss that pools the batch, random ops or a fixed batch size, it runs one micro-batch at a
    time instead.
    """

    def __init__(self, main: Program, startup: Program, seed: int, micro_steps: int, rounds: bool) -> None:
        self.main, self.startup, self.step = main, startup, step_of(main)
        self.micro_steps = micro_steps
        self.draws = Draws(seed, Mesh())
        self.machine = Machine(0, self.draws, rounds=rounds)
        fixed = any(var.shape[:1] != (-1,) for var in feed_variables(main))
        random = any(may_differ(op) and not op.attr("is_test") for op in main.all_ops())
        self.by_micro_batch = fixed or random or bool(split_caveats(main, 2, 1))
        self._update = _from_the_update_on(self.step)
        self._before_update = [op for op in main.ops if op not in self._update]
        self._statistics = [name for name, op in self.step.statistics().items() if op not in self._update]

    def start(self) -> Values:
        self._run(self.startup, None)
        self.machine.forget_temporaries(self.main)
        return self.machine.values

    def gradients(self, state: Values, batch: list[Batch], step: int, jitter: Jitter | None = None) -> Expected:
        if jitter is not None:
            state = state | {g.parameter: jitter.moved(state[g.parameter]) for g in self.step.gradients}
            batch = [{name: jitter.moved(value) for name, value in micro_batch.items()} for micro_batch in batch]
        if not self.by_micro_batch or len(batch) == 1:
            return self.one_micro_batch(state, joined(batch, ()), (step, 0), jitter)
        losses, gradients = [], []
        statistics: list[Values] = []
        first: Values = {}
        for index, micro_batch in enumerate(batch):
            if index % self.micro_steps == 0:  # another replica, with statistics of its own
                statistics.append({})
            result = self.one_micro_batch(state | statistics[-1], micro_batch, (step, index), jitter)
            losses.append(result.loss)
            gradients.append(result.gradients)
            statistics[-1] = {name: result.values[name] for name in self._statistics}
            if index < self.micro_steps:  # the job's state is that of its first replica
                first = result.values
        mean = {name: np.mean([each[name] for each in gradients], 0) for name in gradients[0]}
        return Expected(np.asarray(np.mean(losses)), mean, first, statistics)

    def one_micro_batch(
        self, state: Values, feeds: Batch, moment: tuple[int, int], after: Hook | None = None
    ) -> Expected:
        self.machine.values = state | feeds
        self.draws.moments[0] = moment
        self.draws.again()
        self._run(self.main, self._before_update, after)
        values = self.machine.values
        for name in (self.step.loss or "", *(gradient.name for gradient in self.step.gradients)):
            if name not in values:
                raise MeshpassError(f"the serial program gives {name} no value. Run `check` on it")
        gradients = {gradient.parameter: values[gradient.name] for gradient in self.step.gradients}
        return Expected(np.asarray(np.mean(values[self.step.loss or ""])), gradients, values)

    def update(self, expected: Expected, gradients: Values) -> Values:
        """The state after an update by these gradients."""
        self.machine.values = expected.values | {g.name: gradients[g.parameter] for g in self.step.gradients}
        self._run(self.main, self._update)
        self.machine.forget_temporaries(self.main)
        return self.machine.values

    def _run(self, program: Program, ops: Iterable[Op] | None, after: Hook | None = None) -> None:
        self.machine.after = after
        try:
            run_together([self.machine.play(program, ops)], {})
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
