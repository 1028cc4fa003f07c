"""The values that are known before a run: weights, and what ops compute from those alone."""

from collections.abc import Iterable, Mapping

import numpy as np

from ... import ops as table
from ...analysis.interface import named_in_attributes, stored_variables
from ...ir import Op, Shape
from ...ir.job import Job
from ...ir.numbers import NUMPY_TYPES, Array, rounded
from ...ops import Trait
from ...simulate.call import Call, UnsupportedError
from ...simulate.kernels import kernel_for
from ...simulate.kernels.agreement import are_ordinary, has_ties
from .uses import Uses


class NotComputedError(Exception):
    """A kernel does not cover an op's form, or its result is not what the program declares."""


class DisputedError(NotComputedError):
    """The result may depend on the version of Paddle, or on the device."""


class Values:
    def __init__(self, job: Job) -> None:
        self.uses = Uses(job.main)
        stored = stored_variables(job.main)
        at_hand = job.weights.tensors() if job.weights else {}
        self.has_weights = stored.keys() <= at_hand.keys()
        self.marks_parameters = any(var.is_parameter for var in stored.values())  # if none is marked, all count
        unchanged = [name for name in stored if self.uses.is_fixed(name) and self.uses.writer(name) is None]
        self.weights = {name: at_hand[name] for name in unchanged if self.has_weights}

    def is_computable(self, op: Op) -> bool:
        """Whether the op's results follow from its inputs, and are not changed afterwards."""
        is_pure = table.effect(op) is table.Effect.PURE and not table.row(op.type).statistics
        if not (is_pure and kernel_for(op.type) and op.writes) or table.has(op, Trait.ALLOCATES):
            return False
        return not (op.blocks or named_in_attributes(op)) and all(self.uses.writer(name) is op for name in op.writes)

    def is_given(self, name: str) -> bool:
        """Whether the variable is a weight, or a constant that an op spells out."""
        writer = self.uses.writer(name)
        return name in self.weights if writer is None else not writer.reads and self.is_computable(writer)

    def given(self, name: str) -> Array:
        writer = self.uses.writer(name)
        if writer is not None:
            return self._run(writer, {})[name]
        return rounded(self.weights[name].whole(), self.uses.vars[name].dtype)

    def compute(self, ops: Iterable[Op]) -> dict[str, Array]:
        """All that the ops read and write. They read only given values and each other's results."""
        found: dict[str, Array] = {}
        for op in ops:
            found |= {name: self.given(name) for name in op.reads if name not in found and self.is_given(name)}
            found |= self._run(op, found)
            if not are_ordinary(found[name] for name in (*op.reads, *op.writes) if name in found):
                raise DisputedError
        return found

    def _run(self, op: Op, known: Mapping[str, Array]) -> dict[str, Array]:
        function, variables = kernel_for(op.type), self.uses.vars
        assert function is not None
        try:
            inputs = {slot: [known[name] for name in names] for slot, names in op.inputs.items() if names}
            call = Call(op, inputs, variables, _no_draws)
            with np.errstate(all="ignore"):
                if has_ties(call):
                    raise DisputedError
                results = function(call)
        except (UnsupportedError, ValueError, LookupError, TypeError, MemoryError) as error:
            raise NotComputedError from error
        found = {}
        for slot in op.outputs.keys() - table.NO_DATA:
            given = results.get(slot)
            for name, value in zip(op.outputs[slot], given if isinstance(given, list | tuple) else [given]):
                if value is None:
                    continue
                var, array = variables[name], np.asarray(value)
                if var.dtype not in NUMPY_TYPES or not table.shapes_agree(array.shape, var.shape):
                    raise NotComputedError
                if array.dtype.kind == "f" and NUMPY_TYPES[var.dtype].kind != "f":
                    raise NotComputedError  # as for the square root of integers, which Paddle does not merely truncate
                found[name] = rounded(array.astype(NUMPY_TYPES[var.dtype], copy=False), var.dtype)
        return found


def _no_draws(shape: Shape) -> Array:
    raise UnsupportedError("a random op")
