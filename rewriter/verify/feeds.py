"""Batches: made up from a seed, or from the user's file."""

import copy
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from meshpass import ops as table
from meshpass.analysis.dataflow import Flow, flow_of
from meshpass.analysis.interface import needed_inputs
from meshpass.errors import MeshpassError
from meshpass.ir import Op, Program, Var
from meshpass.ir.numbers import NUMPY_TYPES, Array
from meshpass.ir.variable import FLOATS

Batch = dict[str, Array]

OPEN_SIZE = 4  # for a size that the file leaves open, other than the batch's
_PASSES_ON = ("reshape", "squeeze", "unsqueeze", "flatten", "transpose", "cast", "assign", "slice", "split", "concat")


def joined(parts: list[Batch], settings: Collection[str]) -> Batch:
    """The whole batch."""
    return {
        name: value if name in settings or not parts[1:] else np.concatenate([part[name] for part in parts])
        for name, value in parts[0].items()
    }


def feed_variables(program: Program) -> list[Var]:
    return [var for var in needed_inputs(program) if var.dtype in NUMPY_TYPES]


class Feeds:
    """Each batch is a list of micro-batches, one for each replica and micro-step."""

    def __init__(self, program: Program, parts: int, size: int, seed: int, path: Path | None) -> None:
        self.program, self.parts, self.size, self.seed = program, parts, size, seed
        self.variables = feed_variables(program)
        # Beside feeds whose batch size is open, one of a fixed size is a setting, such as a rate. All get the same.
        is_open = any(var.shape[:1] == (-1,) for var in self.variables)
        self._fixed = {var.name: var.shape[:1] for var in self.variables if is_open and -1 not in var.shape}
        self.given = None if path is None else self._read(path)
        self.positive = False

    def alternatives(self) -> "Iterator[Feeds]":
        """These batches, and then others for a model that cannot take them.

        It may divide by a length or take a logarithm, or fix the batch size of some feeds and not of others.
        """
        yield self
        fixed = [var.shape[0] for var in self.variables if var.shape and var.shape[0] > 0]
        for size in dict.fromkeys([self.size, *fixed]) if self.given is None else ():
            for positive in (True,) if size == self.size else (False, True):
                other = copy.copy(self)
                other.size, other.positive = size, positive
                yield other

    def excuse(self) -> str:
        """The note for one of the alternatives."""
        kind = f"micro-batches of {self.size}{' with positive values' if self.positive else ''}"
        return f"the serial program cannot take the usual made-up batches, so it got {kind}"

    @property
    def samples(self) -> int:
        """In one micro-batch."""
        batched = (steps for name, steps in (self.given or {}).items() if name not in self.settings)
        return next((len(steps[0]) // self.parts for steps in batched), self.size)

    def batch(self, step: int) -> list[Batch]:
        if self.given is not None:
            whole = {name: steps[step % len(steps)] for name, steps in self.given.items()}
            split = {name: np.split(values, self.parts) for name, values in whole.items() if name not in self.settings}
            return [whole | {name: values[part] for name, values in split.items()} for part in range(self.parts)]
        random = np.random.default_rng([self.seed, step])
        parts = [{var.name: self._made_up(var, random) for var in self.variables} for _ in range(self.parts)]
        return [part | {name: parts[0][name] for name in self.settings} for part in parts]

    @property
    def settings(self) -> set[str]:
        """The feeds that hold no samples."""
        if self.given is None:
            return {name for name, first in self._fixed.items() if first != (self.size,)}
        return {name for name, first in self._fixed.items() if self.given[name].shape[1:2] == first}

    def _made_up(self, var: Var, random: np.random.Generator) -> Array:
        shape = tuple(size if size >= 0 else OPEN_SIZE if dim else self.size for dim, size in enumerate(var.shape))
        uses = _uses(flow_of(self.program), var.name)
        values: Array
        if var.dtype in FLOATS:
            is_label = any(slot in ("Label", "Labels", "Target") for _, slot in uses)
            values = random.uniform(0.05, 0.95, shape) if is_label or self.positive else random.standard_normal(shape)
        else:
            bounds = [bound for op, slot in uses if (bound := self._bound(op, slot)) > 0]
            lowest = int((self.positive and not bounds) or any(slot == "SequenceLength" for _, slot in uses))
            values = random.integers(lowest, min(bounds, default=2), shape)
        return np.asarray(values, NUMPY_TYPES[var.dtype])

    def _bound(self, op: Op, slot: str) -> int:
        """How many values an index in this slot can take; 0 where that is not known."""
        variables = self.program.vars
        if op.type == "one_hot_v2":
            return int(op.attr("depth", 0))
        indexed = {"Ids": ("W", 0), "Index": ("X", op.attr("axis", 0)), "Label": ("Logits", op.attr("axis", -1))}
        source, axis = indexed.get(slot, ("", 0))
        if slot == "Label" and source not in op.inputs:
            source, axis = "X", 1 if op.type == "nll_loss" else -1
        var = variables.get(op.input(source) or "")
        return (
            var.shape[axis]
            if var is not None and isinstance(axis, int) and -len(var.shape) <= axis < len(var.shape)
            else 0
        )

    def _read(self, path: Path) -> dict[str, Array]:
        """Each array is [step, batch, ...], or [batch, ...] for one batch that is used at every step."""
        try:
            if not zipfile.is_zipfile(path):
                raise ValueError("it is not an .npz archive" if path.is_file() else "there is no such file")
            with np.load(path, allow_pickle=False) as archive:
                arrays = dict(archive)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise MeshpassError(f"cannot read the feeds in {path}: {error}") from error
        wanted = [var.name for var in self.variables]
        unknown = arrays.keys() - self.program.vars.keys()
        if unknown or not arrays.keys() >= set(wanted):
            raise MeshpassError(f"{path} holds {', '.join(arrays) or 'nothing'}, but the feeds are {', '.join(wanted)}")
        return {var.name: self._fitted(var, np.asarray(arrays[var.name]), path) for var in self.variables}

    def _fitted(self, var: Var, array: Array, path: Path) -> Array:
        steps = array[None] if array.ndim == len(var.shape) else array
        expected = [size * self.parts if dim == 0 else size for dim, size in enumerate(var.shape)]
        fits = steps.ndim == len(expected) + 1 > 1 and all(
            want < 0 or want == has for want, has in zip(expected, steps.shape[1:])
        )
        is_setting = var.name in self._fixed and steps.shape[1:] == var.shape
        if not steps.size or not (is_setting or (fits and not steps.shape[1] % self.parts)):
            raise MeshpassError(
                f"{var.name} in {path} has the shape {list(array.shape)}. It must be [step, batch, ...] for the "
                f"variable's {list(var.shape)}, with a batch that splits into {self.parts} micro-batches"
            )
        if steps.dtype.kind not in ("fiub" if var.dtype in FLOATS else "iub"):
            raise MeshpassError(f"{var.name} in {path} is {steps.dtype}, but the variable is {NUMPY_TYPES[var.dtype]}")
        return steps.astype(NUMPY_TYPES[var.dtype])


def _uses(flow: Flow, name: str) -> list[tuple[Op, str]]:
    """The slots that read the variable, or a rearranged copy of it."""
    found, names = [], [name]
    for current in names:
        for op in flow.readers(current):
            found += [(op, slot) for slot, given in op.inputs.items() if current in given]
            if op.type.startswith(_PASSES_ON) and not table.is_gradient(op.type):
                names += (written for written in op.writes if written not in names)
    return found
