"""One run of the job beside the serial program.

Both sides start each update from the job's state, and the serial update is given the job's gradients. So errors do
not add up from step to step, and the update can be held to fp32's tolerance whatever the precision before it.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np

from .. import ops as table
from ..ir import BATCH_AXIS, Op, Role
from ..ir.identity import final_gradients
from ..ir.numbers import Array
from ..ir.shards import shard_index, shard_number
from ..simulate.machine import Hook, Machine, RunError
from ..simulate.single import Values
from . import tolerance as measure
from .reference import Expected, Jitter, Reference
from .result import Mismatch, UnfitBatchError, Verdict, ZeroGradientsError
from .scaling import LossScale
from .subject import LocalTensor, Subject
from .tolerance import Tolerance, distance, finite_norm, norm
from .trace import Tracer

Noisy = Callable[[int], Expected]  # the serial run with jitter, by seed

_MOST_RESCALES = 16
_RESCALE = 256.0
_ENLARGE = 4096.0


class Trial:
    def __init__(self, reference: Reference, subject: Subject, tolerance: Tolerance, verdict: Verdict) -> None:
        self.reference, self.subject, self.feeds = reference, subject, reference.feeds
        self.tolerance, self.verdict = tolerance, verdict
        self.gain = reference.split.gain
        self.inexact = reference.inexact_state()
        self.always_zero = [gradient.parameter for gradient in reference.step.gradients]  # their serial gradients
        self.loss = reference.step.loss or ""
        self.scale = LossScale(subject)
        self.steps = 0
        self.state: Values = {}

    def start(self) -> None:
        expected = self.reference.start()
        self.subject.start()
        declared = self.reference.main.declared() | self.reference.startup.declared()
        if extra := self.subject.manifest.state.keys() - declared:
            raise Mismatch("the job has this state, and the serial program has not", min(extra))
        for name, value in expected.items():
            rounding = self._rounding(name, value) + measure.storage_error(value)
            self._require(self.subject.everywhere(name), value, rounding, "it starts from other values")
        self._take_state(expected)
        self.scale.start()

    def start_apart(self) -> None:
        """Whatever each rank draws, startup must make replicas equal, and take a tensor's shards from one draw."""
        as_rank = cache(self.reference.start)
        self.subject.draws.apart = True
        self.subject.start()
        self._take_state(as_rank(0))
        for name, value in self.state.items():
            shards = self.subject.state(name)
            if shards[0].value.size == value.size:
                continue
            limit = self._rounding(name, value) + measure.storage_error(value)
            if not any(distance(value, as_rank(rank)[name]) <= limit for rank in range(self.subject.mesh.ranks)):
                problem = "it starts from other values: its shards are not those of one tensor that a rank has drawn"
                raise Mismatch(problem, shards[-1].variable, shards[-1].rank, shards[-1].op)

    def require_gradients(self) -> None:
        """Call it after the updates."""
        if len(self.always_zero) == len(self.reference.step.gradients):
            raise ZeroGradientsError
        self.verdict.note_zero_gradients(self.always_zero)

    def update(self) -> None:
        for attempt in range(_MOST_RESCALES):
            before, step = self.state, self.steps
            saved = [dict(machine.values) for machine in self.subject.machines]
            try:
                overflow = self._run()
            except RunError:  # batches that the serial program cannot take are no fault of the job's
                self.reference.gradients(before, step)
                raise
            if self.subject.gradients:
                try:
                    self._compare(before, step)
                except Mismatch:
                    self._trace(before, step, saved)
                    raise
                self.scale.follow(overflowed=False)
                return
            if not attempt:
                self.reference.gradients(before, step).finite()
            if overflow is None:
                raise Mismatch("no gradient reached the update")
            self._require_unchanged(before)
            if not self.scale.is_dynamic:
                break
            self.verdict.note("the loss scale overflows on these batches, so it was lowered faster than the job would")
            self.scale.divide(_RESCALE)
        raise overflow or Mismatch("every update is skipped")

    def clipped_update(self) -> None:
        """A clip that these batches do not reach would hide a wrong norm. So this update gets far larger gradients."""
        before, step = self.state, self.steps

        def enlarge(machine: Machine, op: Op) -> None:
            if op.role == Role.BACKWARD | Role.LOSS:
                machine.values |= {name: machine.values[name] * _ENLARGE for name in op.writes}

        saved = [dict(machine.values) for machine in self.subject.machines]
        self._run(enlarge)
        if self.subject.gradients:  # or the update was skipped, as after an overflow
            expected = self.reference.gradients(before, step)
            applied = {
                name: self.subject.joined([*self.subject.gradients[name].values()]).reshape(gradient.shape)
                for name, gradient in expected.gradients.items()
            }
            for name, value in self.reference.update(expected, applied).items():
                if name not in self.inexact and np.isfinite(value).all():
                    self._compare_state(name, self.subject.state(name), value, None)
        for machine, values in zip(self.subject.machines, saved):
            machine.values = values

    def overflow(self, parameter: str) -> None:
        """An infinity in one replica's gradient, and where that is split, in one shard of it alone."""
        before, mesh = self.state, self.subject.mesh
        sharding = [dim for dim in self.subject.state(parameter)[0].sharding if dim and dim.group.name != BATCH_AXIS]
        first_replica = [rank for rank in range(mesh.ranks) if mesh.replicas.position(rank) == 0]
        last = shard_number(sharding, first_replica[-1])
        ranks = [rank for rank in first_replica if shard_number(sharding, rank) == last]

        def poison(machine: Machine, op: Op) -> None:
            if machine.rank in ranks and op.role & Role.BACKWARD and op.origin is None:
                for var in filter(None, map(machine.variables.get, op.writes)):
                    if self.subject.parameter_of(var) == parameter:
                        machine.values[var.name] = np.full_like(machine.values[var.name], np.inf)

        self.scale.about_to_shrink()
        self._run(poison)
        self._require_unchanged(before)
        self.scale.about_to_grow()
        self.verdict.overflows += 1

    def _run(self, also: Hook | None = None) -> Mismatch | None:
        """One update of the job. Returns the first overflow in it."""
        found: list[Mismatch] = []

        def watch(machine: Machine, op: Op) -> None:
            if found:
                return
            for name in op.writes + machine.views_of(op.writes):
                # Gradients that each fit may overflow where they are added up, cast, or reduced across ranks.
                var = machine.variables.get(name)
                is_gradient = table.is_gradient(op.type) or (var is not None and var.identity.gradient_of is not None)
                if is_gradient and name in machine.values and not np.isfinite(machine.values[name]).all():
                    found.append(Mismatch("it overflows, and every update is skipped", name, machine.rank, op))

        self.subject.step(self.feeds.batch(self.steps), self.steps, self.loss, also or watch)
        self.steps += 1
        return found[0] if found else None

    def _compare(self, before: Values, step: int) -> None:
        run_serial = partial(self.reference.gradients, before, step)
        expected, noisy = run_serial().finite(), cache(lambda seed: run_serial(Jitter(self.tolerance.bits, seed)))
        self.always_zero = [name for name in self.always_zero if not expected.gradients[name].any()]
        self._compare_loss(expected, noisy)
        applied = {
            name: self._compare_gradient(name, expected.gradients[name], scale, noisy)
            for name, scale in measure.gradient_scales(expected.gradients).items()
        }
        after = self.reference.update(expected, applied)
        for name, value in after.items():
            again = partial(lambda name, seed: self.reference.update(noisy(seed), applied)[name], name)
            self._compare_state(name, self.subject.state(name), value, again if name in self.inexact else None)
        for replica, statistics in list(enumerate(expected.statistics))[1:]:
            for name, value in statistics.items():
                again = partial(lambda at, name, seed: noisy(seed).statistics[at][name], replica, name)
                self._compare_state(name, self.subject.everywhere(name, replica), value, again)
        self._take_state(after)
        self.verdict.updates += 1
        self.verdict.tensors = len(after)

    def _compare_loss(self, serial: Expected, noisy: Noisy) -> None:
        """A job's loss is that of its micro-batch. Only for a plain mean does their average give the whole batch's."""
        losses = [each for _, each in sorted(self.subject.losses.items())]
        found = np.array([np.mean([np.mean(local.value) for local in each]) for each in losses])
        is_mean = self.reference.split.is_mean
        counts = np.isfinite(serial.losses)  # a micro-batch with no counted sample has no loss

        def compared(run: Expected) -> Array:
            return run.loss if is_mean else run.losses[counts]

        found, expected = np.asarray(found.mean()) if is_mean else found[counts], compared(serial)
        scale = max(norm(expected), 1e-6)
        limit = self._limit("the loss", found, expected, self.tolerance.loss, scale, lambda s: compared(noisy(s)))
        error = self._require([losses[0][0]._replace(value=found)], expected, limit, "the loss differs")
        self.verdict.loss_error = max(self.verdict.loss_error, error / scale)

    def _compare_gradient(self, name: str, expected: Array, scale: float, noisy: Noisy) -> Array:
        """Returns the job's gradient."""
        shards, expected, scale = [*self.subject.gradients[name].values()], expected * self.gain, scale * self.gain
        if not shards:
            raise Mismatch("its gradient never reaches the update", name)
        found = self.subject.joined(shards)

        def again(seed: int) -> Array:
            return noisy(seed).gradients[name] * self.gain

        limit = self._limit(f"the gradient of {name}", found, expected, self.tolerance.tensor, scale, again)
        error = self._require(shards, expected, limit, "the gradient that reaches the update differs")
        self.verdict.gradient_error = max(self.verdict.gradient_error, error / (scale or 1))
        return found.reshape(expected.shape)

    def _compare_state(
        self, name: str, shards: list[LocalTensor], expected: Array, noisy: Callable[[int], Array] | None
    ) -> None:
        """`noisy` is given for state that the model moves in its own precision, such as a statistic."""
        moved = measure.moved(self.state.get(name), expected)
        if not np.isfinite(moved):
            raise UnfitBatchError(f"the serial program makes {name} NaN or infinite. Give other batches with --feeds")
        limit = self._rounding(name, expected) + measure.storage_error(expected)
        if noisy is None:
            limit += measure.UPDATE * moved
        elif shards:
            limit += self._limit(name, self.subject.joined(shards), expected, self.tolerance.tensor, moved, noisy)
        error = self._require(shards, expected, limit, "it differs after the update")
        if moved > measure.storage_error(expected) / measure.UPDATE:
            self.verdict.state_error = max(self.verdict.state_error, error / moved)

    def _limit(
        self, what: str, found: Array, expected: Array, usual: float, scale: float, noisy: Callable[[int], Array]
    ) -> float:
        """Some models amplify rounding. Where the usual limit is passed, the serial program shows by how much."""
        error = distance(found, expected)
        if error <= usual * scale or not scale:
            return usual * scale
        # A ReLU that flips, or a maximum that moves, does so in some runs only.
        limits = (measure.NOISE_MARGIN * distance(noisy(seed), expected) for seed in range(measure.NOISY_RUNS))
        widened = next((limit for limit in limits if error <= limit < float("inf")), None)
        if widened is None:
            return usual * scale
        if error / scale > self.tolerance.ceiling:
            self.verdict.cannot_tell(
                f"{what} is off by {error / scale:.0%}. Rounding does the like to the serial program, but excuses no "
                f"more than {self.tolerance.ceiling:.0%}. Try more precision, a larger --batch, or real --feeds"
            )
        else:
            self.verdict.widened = max(self.verdict.widened, error / scale)
        return widened

    def _rounding(self, name: str, value: Array) -> float:
        """For frozen state that the job alone stores in half. What moves needs a master, or small steps are lost."""
        first, serial = self.subject.state(name)[0], self.reference.main.vars.get(name)
        stored = self.subject.ranks[first.rank]["main"].vars.get(first.variable)
        is_narrowed = stored and serial and stored.dtype != serial.dtype and not self.reference.step.flow.writers(name)
        return self.tolerance.step * finite_norm(value) if is_narrowed else 0.0

    def _require(self, shards: Iterable[LocalTensor], expected: Array, limit: float, problem: str) -> float:
        worst = 0.0
        for local in shards:
            wanted = np.asarray(expected)
            wanted = wanted[shard_index(local.sharding, local.rank, wanted.shape)]
            error = distance(local.value, wanted)
            if not error <= limit < float("inf"):  # a limit of NaN must not pass everything
                how = measure.describe(local.value, wanted)
                raise Mismatch(f"{problem}: {how}", local.variable, local.rank, local.op)
            worst = max(worst, error)
        return worst

    def _take_state(self, names: Iterable[str]) -> None:
        """The job's state, in which replicas must agree, and half parameters with their masters."""
        self.state = {}
        for name in names:
            shards = self.subject.state(name)
            value = self.state[name] = self.subject.joined(shards)
            slack = measure.storage_error(value)
            self._require(shards, value, slack, f"it differs from its replica on rank {shards[0].rank}")
            subnormal = value.size**0.5 * 2.0**-24 if self.tolerance.step else 0
            slack += self.tolerance.step * finite_norm(value) + subnormal
            self._require(self.subject.working_copies(name), value, slack, "it differs from its master")
        self.subject.align_statistics(self.state)

    def _require_unchanged(self, before: Values) -> None:
        step = self.reference.step
        moved = {name for op in step.forward for name in step.flow.writes[op]}  # whether or not the update is skipped
        written = (name for op in step.update for name in step.flow.writes[op])
        for name in dict.fromkeys(name for name in written if name in before and name not in moved):
            self._require(self.subject.state(name), before[name], 0.0, "it changed in a step that overflows")
        self._take_state(before)
        self.scale.follow(overflowed=True)

    def _trace(self, before: Values, step: int, saved: list[Values]) -> None:
        """Run the step again beside the serial values, and raise at the first op that gives others."""
        runs, _ = self.reference.micro_batches(before, self.feeds.batch(step), step)
        for machine, values in zip(self.subject.machines, saved):
            machine.values = values
        self.subject.draws.again()
        self.steps = step
        is_weighted = len(runs) > 1 and not self.reference.split.is_mean
        loss_gradient = None if is_weighted else final_gradients(self.reference.main).get(self.loss, "")
        self._run(Tracer(self.subject, [run.values for run in runs], loss_gradient, 10 * self.tolerance.tensor))
