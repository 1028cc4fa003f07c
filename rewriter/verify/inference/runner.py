"""Run the part of a model that is compared."""

import hashlib
from collections.abc import Collection

import numpy as np

from ...analysis.liveness import names_used
from ...ir import HALF, DType, Op
from ...ir.numbers import NUMPY_TYPES, Array, rounded
from ...simulate.machine import Hook
from ...simulate.single import Values, foreign_types, ops_for, run_once
from .model import Model


class Runner:
    """The part of a model that gives some of its tensors."""

    def __init__(self, model: Model, wanted: Collection[str]) -> None:
        self.model, self.wanted = model, set(wanted)
        self.ops: list[Op] = ops_for(model.program, wanted)
        self.state = model.state_behind(wanted)
        used, declared = names_used(model.behind(wanted)) | self.wanted, model.program.declared()
        self.feeds = [name for name in model.feeds if name in used]
        self.halves = {declared[name].dtype for name in used if name in declared} & HALF

    @property
    def missing(self) -> list[str]:
        return [name for name in self.state if name not in self.model.tensors]

    def foreign_types(self) -> list[str]:
        return foreign_types(self.model.program, self.ops)

    def weights(self) -> Values:
        return {name: self.model.weight(name) for name in self.state}

    def run(self, given: Values, *, rounds: bool, whole: bool = False, after: Hook | None = None) -> Values:
        """`given` has the feeds, and any weights to use in place of the saved ones."""
        values = self.weights() | given
        for var in (self.model.vars[name] for name in self.feeds):
            value = np.asarray(given[var.name], NUMPY_TYPES[var.dtype])
            values[var.name] = rounded(value, var.dtype) if rounds else value
        keep = None if whole else self.wanted
        found = run_once(self.model.program, self.ops, values, rounds=rounds, keep=keep, after=after)
        return {name: values[name] for name in self.wanted if name in values} | found


def rounded_alike(a: Runner, b: Runner) -> tuple[Values, Values] | None:
    """For each model, its fp32 weights that the other stores in half, rounded in the same way.

    None if some half weight has no such counterpart, as after a fold. The two then differ even in exact arithmetic.
    """
    stored = [{_digest(side.model.weight(n)) for n, var in side.state.items() if var.dtype in HALF} for side in (a, b)]
    halves = {var.dtype for side in (a, b) for var in side.state.values()} & HALF
    changed: tuple[Values, Values] = {}, {}
    for side, own, replaced in zip((a, b), [set(each) for each in stored], changed):
        for name, dtype in (
            (n, half) for n, var in side.state.items() if var.dtype == DType.FLOAT32 for half in halves
        ):
            value = rounded(side.model.weight(name), dtype)
            if any((digest := _digest(value)) in each for each in stored):
                replaced[name] = value
                own.add(digest)
        if not own >= stored[0] | stored[1]:
            return None
    return changed


def before_rounding(half: Runner, full: Runner) -> Values | None:
    """For each half weight of one model, its fp32 namesake in the other or in its fold, if each rounds to it.

    This does not trust the fold: it only supplies the digits that were rounded off, and the unfolded model is run.
    """
    restored: Values = {}
    for name, dtype in ((name, var.dtype) for name, var in half.state.items() if var.dtype in HALF):
        source = full.model if name in full.model.tensors else full.model.folded
        if name not in source.tensors or source.tensors[name].dtype != DType.FLOAT32:
            return None
        restored[name] = source.weight(name)
        if not np.array_equal(rounded(restored[name], dtype), half.model.weight(name)):
            return None
    return restored


def _digest(value: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(value).data).digest()
