"""A dynamic loss scale moves as the options in the manifest say."""

from typing import NamedTuple

import numpy as np

from .. import ops as table
from ..ir import Op
from ..ir.plan import LossScaling
from ..ops import Trait
from .result import Mismatch
from .subject import Subject

_SLOTS = ("PrevLossScaling", "InGoodSteps", "InBadSteps")
_UNSCALED = LossScaling(1.0, False, 1, 1, 1.0, 1.0, True)


class Reading(NamedTuple):
    scale: float
    good: float  # updates in a row
    bad: float


class LossScale:
    """It does nothing for a job whose passes ask for no dynamic scale."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.options = subject.manifest.loss_scaling or _UNSCALED
        self.is_dynamic = self.options.use_dynamic_loss_scaling
        self._ops: list[Op] = []  # by rank
        self._now = Reading(self.options.init_loss_scaling, 0, 0)

    def start(self) -> None:
        if not self.is_dynamic:
            return
        for rank, programs in enumerate(self.subject.ranks):
            ops = (op for op in programs["main"].all_ops() if table.has(op, Trait.MOVES_LOSS_SCALE))
            op = next((op for op in ops if all(map(op.input, _SLOTS))), None)
            if op is None:
                raise Mismatch("the loss scale is meant to be dynamic, but no op moves it", rank=rank)
            self._ops.append(op)
        self._require("at the start")

    def follow(self, overflowed: bool) -> None:
        """Call it after each update, whether that was skipped or not."""
        (scale, good, bad), options = self._now, self.options
        good, bad = (0, bad + 1) if overflowed else (good + 1, 0)
        if bad == options.decr_every_n_nan_or_inf:
            scale, bad = max(scale * options.decr_ratio, 1), 0
        elif good == options.incr_every_n_steps:
            grown = scale * options.incr_ratio
            scale, good = grown if np.isfinite(np.float32(grown)) else scale, 0
        if not options.stop_update:
            self._now = Reading(scale, good, bad)
        self._require("after an overflow" if overflowed else "after a good update")

    def about_to_shrink(self) -> None:
        self._set(self._now._replace(bad=self.options.decr_every_n_nan_or_inf - 1))

    def about_to_grow(self) -> None:
        self._set(self._now._replace(good=self.options.incr_every_n_steps - 1))

    def divide(self, by: float) -> None:
        self._set(self._now._replace(scale=self._now.scale / by))

    def _set(self, reading: Reading) -> None:
        self._now = reading
        for machine, op in zip(self.subject.machines, self._ops):
            for slot, value in zip(_SLOTS, reading):
                name = op.inputs[slot][0]
                machine.values[name] = np.full_like(machine.values[name], value)

    def _require(self, when: str) -> None:
        for rank, op in enumerate(self._ops):
            for slot, expected in zip(_SLOTS, self._now):
                local = self.subject.local(rank, op.inputs[slot][0])
                if not np.allclose(local.value, expected, rtol=1e-4, atol=0):
                    problem = f"{when} it is {np.max(local.value):.6g}, where amp's options give {expected:.6g}"
                    raise Mismatch(problem, local.variable, rank, local.op)
