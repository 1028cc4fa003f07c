"""Run two models on the same inputs."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ...errors import MeshpassError
from ...ir import DType, Op, Var, dtype_name
from ...ir.numbers import Array
from ...ops import shapes_agree
from ...simulate.machine import Machine, RunError
from ...simulate.samples import Batch, batches_of, read_arrays
from ...simulate.single import Values
from ...text import elided
from .. import Settings
from ..result import Mismatch
from ..size import require_feasible_runs
from ..tolerance import TOLERANCES
from .evidence import squashed
from .inputs import RUNS, made_up_batches, sized
from .limits import LIMITS
from .model import Model
from .pairing import Pair
from .result import ModelVerdict
from .runner import Runner, before_rounding, rounded_alike


class UndecidedError(Exception):
    """The two models cannot be compared. The message says why, and what to do."""


class UnfitInputsError(UndecidedError):
    """The leading model fails on these inputs, which says nothing about the other."""


class Manner(NamedTuple):
    precision: DType  # to which half values are rounded. In float32, none are
    title: str = ""
    weights: tuple[Values, Values] = ({}, {})  # of each model, to use in place of the saved ones

    @property
    def rounds(self) -> bool:
        return self.precision != DType.FLOAT32

    @property
    def limit(self) -> float:
        return LIMITS[self.precision]


class Sides:
    """One model leads: it is fed, and the other is given its feeds, or its inner tensors where a cut begins there."""

    def __init__(self, a: Model, b: Model, inputs: list[Pair], outputs: list[Pair], verdict: ModelVerdict) -> None:
        self._verdict = verdict
        wanted = [[pair.a for pair in outputs], [pair.b for pair in outputs]]
        wanted[0] += [source for name in wanted[0] if (source := squashed(a, name))]
        self._runners = [Runner(model, names) for model, names in zip((a, b), wanted)]
        self._lead, self._supplies = self._leader(inputs)
        self._runners[self._lead] = Runner((a, b)[self._lead], [*wanted[self._lead], *self._supplies.values()])
        for runner in self._runners:
            if runner.missing:
                raise UndecidedError(
                    f"no weights were found for {runner.model.title}, which needs {elided(runner.missing)}. "
                    "Put NAME.pdiparams beside NAME.pdmodel or NAME.json"
                )
            verdict.note(*(f"{name} has no kernel here, so Paddle ran it" for name in runner.foreign_types()))

    def _leader(self, inputs: list[Pair]) -> tuple[int, dict[str, str]]:
        """Which model leads, and its tensor for each feed of the other."""
        for lead in (0, 1):
            own, other = self._runners[lead], self._runners[1 - lead]
            supplies = {pair[1 - lead]: pair[lead] for pair in inputs}
            is_cut = any(fed in own.feeds and name not in other.model.feeds for name, fed in supplies.items())
            if supplies.keys() >= set(other.feeds) and not is_cut:
                return lead, {name: supplies[name] for name in other.feeds}
        takes = (f"{each.model.title} takes {elided(each.feeds) or 'nothing'}" for each in self._runners)
        raise UndecidedError(f"the inputs cannot be paired: {', and '.join(takes)}. Cut both to the same inputs")

    def manners(self) -> list[Manner]:
        """Half precision runs twice. Without rounding, a small fault shows; with it, one of range does."""
        a, b = self._runners
        half = next((dtype for dtype in (DType.BFLOAT16, DType.FLOAT16) if dtype in a.halves | b.halves), None)
        if half is None:
            return [Manner(DType.FLOAT32)]
        real = Manner(half, f" in {dtype_name(half)}")
        weights = rounded_alike(a, b)
        if weights is None and (restored := before_rounding(b, a)):
            weights = {}, restored
        if weights is None and (restored := before_rounding(a, b)):
            weights = restored, {}
        if weights is not None:
            return [Manner(DType.FLOAT32, " without rounding", weights), real]
        self._verdict.note(
            f"some {dtype_name(half)} weights are not the other model's weights rounded, so only a "
            f"difference past the limit of {dtype_name(half)} shows"
        )
        return [real]

    def batches(self, settings: Settings, manner: Manner) -> list[Batch]:
        """The user's, or the first made-up ones that the leading model can take."""
        lead, feeds = self._runners[self._lead], self._feeds()
        programs = [runner.model.program for runner in self._runners]
        if settings.feeds is not None:
            arrays = read_arrays(settings.feeds)  # it may name a feed as either model does
            renamed = {own: arrays[other] for other, own in self._supplies.items() if other in arrays}
            batches = batches_of(renamed | arrays, feeds, settings.feeds)
            samples = max((len(value) for value in batches[0].values() if value.ndim), default=1)
            require_feasible_runs(programs, min(samples, settings.batch), len(batches))
            return batches
        require_feasible_runs(programs, settings.batch, RUNS)
        failures: list[Exception] = []
        for fixed in sized(feeds, settings.batch):
            try:
                batches = made_up_batches(lead.model.program, fixed, settings.seed)
                lead.run(batches[0] | manner.weights[self._lead], rounds=manner.rounds)  # the mildest values
            except (RunError, MeshpassError) as error:
                failures.append(error)
                continue
            return batches
        raise UndecidedError(f"{_failure(lead.model, failures[0])}. Give inputs that it takes, with `verify --feeds`")

    def _feeds(self) -> list[Var]:
        """Those of the leading model, in shapes that suit both. Where each fixes another size, the second's counts."""
        lead, other = self._runners[self._lead], self._runners[1 - self._lead].model
        feeds = {name: lead.model.vars[name] for name in lead.feeds}
        for theirs, own in ((other.vars[name], feeds[own]) for name, own in self._supplies.items() if own in feeds):
            first, second = (theirs, own) if self._lead else (own, theirs)
            if len(first.shape) != len(second.shape):
                continue
            shape = tuple(old if new < 0 else new for old, new in zip(first.shape, second.shape))
            feeds[own.name] = own.replace(shape=shape)
            if not shapes_agree(first.shape, second.shape):
                self._verdict.note(f"{first.name} was {list(first.shape)}, and both were run with {list(shape)}")
        return list(feeds.values())

    def run(self, batch: Batch, manner: Manner, when: str, *, whole: bool = False) -> tuple[Values, Values]:
        """The values of the first model and of the second."""
        led = self._run(self._lead, batch, manner, when, whole)
        followed = self._run(1 - self._lead, self._supplied(batch, led), manner, when, whole)
        return (followed, led) if self._lead else (led, followed)

    def _supplied(self, batch: Batch, led: Values) -> Batch:
        return {name: batch[own] if own in batch else led[own] for name, own in self._supplies.items()}

    def _run(self, side: int, batch: Batch, manner: Manner, when: str, whole: bool = False) -> Values:
        runner = self._runners[side]
        try:
            values = runner.run(batch | manner.weights[side], rounds=manner.rounds, whole=whole)
            for name in sorted(runner.wanted - values.keys()):
                raise RunError(f"{name} holds no value", op=runner.model.writer(name))
        except (RunError, MeshpassError) as error:
            if side == self._lead:
                raise UnfitInputsError(f"{_failure(runner.model, error)}. Give inputs that it takes") from error
            if isinstance(error, MeshpassError):
                raise UndecidedError(_failure(runner.model, error)) from error
            written = next(iter(error.op.writes), None) if error.op else None
            raise Mismatch(f"{runner.model.title} cannot run: {error}", written, op=error.op, when=when) from error
        return values

    def _first_inputs(self, batch: Batch, manner: Manner) -> Batch:
        return self._supplied(batch, self._run(1, batch, manner, "")) if self._lead else batch

    def run_with(self, weights: Values, batch: Batch, manner: Manner) -> Values:
        """The first model, with other values for some weights."""
        return self._run(
            0, self._first_inputs(batch, manner), manner._replace(weights=(manner.weights[0] | weights, {})), ""
        )

    def run_noisy(self, batch: Batch, manner: Manner, seed: int) -> Values:
        """The first model, with noise of the size of rounding on its weights and activations."""
        runner, random = self._runners[0], np.random.default_rng(seed)
        size = np.float32(2.0 ** -TOLERANCES[manner.precision].bits)

        def noisy(value: Array) -> Array:
            if value.dtype != np.float32:
                return value
            moved = value * (1 + size * (2 * random.random(value.shape, np.float32) - 1))
            return np.where(value == np.rint(value), value, moved)  # whole numbers are exact

        def disturb(machine: Machine, op: Op) -> None:
            for name in (name for name in op.writes if name in runner.model.varying and name in machine.values):
                machine.values[name] = noisy(machine.values[name])

        weights = {name: noisy(value) for name, value in (runner.weights() | manner.weights[0]).items()}
        return runner.run(weights | self._first_inputs(batch, manner), rounds=manner.rounds, after=disturb)

    def other_runs(self, like: Batch, manner: Manner, seed: int) -> list[Values]:
        """The first model on made-up inputs of the same shapes, if it can take them."""
        model = self._runners[self._lead].model
        feeds = [model.vars[name].replace(shape=value.shape) for name, value in like.items()]
        with suppress(UndecidedError, Mismatch):
            batch = made_up_batches(model.program, feeds, seed)[0]
            return [self._run(0, self._first_inputs(batch, manner), manner, "")]
        return []


def _failure(model: Model, error: Exception) -> str:
    where = f" at {error.op}" if isinstance(error, RunError) and error.op else ""
    return f"{model.title} fails{where}: {str(error).rstrip('.')}"
