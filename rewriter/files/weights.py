"""The weights beside an inference program, and the file that matches its rewrite."""

import pickle
from collections.abc import Iterator, Mapping
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from meshpass.proto.weights import header

from .. import ops as table
from ..analysis.interface import is_training, stored_variables
from ..ir import HALF, DType, Program, Var
from ..ops import Trait
from ..text import elided
from .locate import read_bytes
from .weight_files import SUFFIX, TensorInFile, stored_tensors, weight_files

if TYPE_CHECKING:
    from ..ir.tensor import LazyTensor

NAMES_SUFFIX = ".pdiparams.info"


class SavedWeights:
    """`model` is the program's file. Nothing is read until it is needed."""

    def __init__(self, model: Path, program: Program) -> None:
        self._model, self._program = model, program
        self._made: dict[str, LazyTensor] = {}

    @cached_property
    def _variables(self) -> dict[str, Var]:
        return stored_variables(self._program)

    @cached_property
    def _files(self) -> dict[Path, list[Var]]:
        return weight_files(self._model, self._variables)

    @cached_property
    def _stored(self) -> dict[str, TensorInFile]:
        quantized = {name for op in table.having(self._program.all_ops(), Trait.QUANTIZES) for name in op.reads}
        files = (stored_tensors(path, variables, quantized) for path, variables in self._files.items())
        return {name: found for file in files for name, found in file.items()}

    def tensors(self) -> "dict[str, LazyTensor]":
        return {name: stored.lazy() for name, stored in self._stored.items()} | self._made

    def with_tensors(self, made: "Mapping[str, LazyTensor]") -> "SavedWeights":
        weights = copy(self) if made else self
        weights._made = {**self._made, **made}
        return weights

    def largest(self) -> dict[str, float]:
        return {name: _largest(tensor) for name, tensor in self.tensors().items() if tensor.dtype == DType.FLOAT32}

    def companions(self, program: Program) -> dict[str, Iterator[bytes]]:
        if not ((self._files or self._made) and self._serves(program)):
            return {}
        found = {SUFFIX: self._rewritten(program)}
        # paddle.jit.save's pickle about each weight. paddle.jit.load needs it to list them all, and allows more.
        if (names := self._model.with_name(self._model.stem + NAMES_SUFFIX)).is_file():
            stored = stored_variables(program)
            found[NAMES_SUFFIX] = iter(
                [read_bytes(names) if stored.keys() <= self._variables.keys() else _listed(stored)]
            )
        return found

    def caveat(self, program: Program, *, written: bool) -> str | None:
        if written or (not self._files and is_training(self._program)):
            return None
        was, now = self._variables, stored_variables(program)
        same = {n for n in now.keys() & was if (now[n].dtype, now[n].shape) == (was[n].dtype, was[n].shape)}
        groups = {
            "dropped": [name for name in was if name not in now],
            "new": [name for name in now if name not in was],
            "changed": [name for name in now if name in was and (name not in same or name in self._made)],
        }
        if not any(groups.values()):
            return None
        changes = "; ".join(f"{what}: {elided(names)}" for what, names in groups.items() if names)
        if not self._files:
            way = "Name the program X.pdmodel and its combined weights X.pdiparams, and they are rewritten with it"
        elif self._serves(program):
            way = "Write a .pdmodel file, and they are rewritten with it"
        else:
            way = "meshpass.runtime can load them by name, into a job with its startup"
        return f"no weights were written, and those saved for the input no longer match ({changes}). {way}"

    def _serves(self, program: Program) -> bool:
        """Whether it holds all that the program needs, in a form that can be converted."""
        held: dict[str, Var | LazyTensor] = {**(self._variables if self._files else {}), **self._made}
        return all(
            (known := held.get(name)) is not None
            and known.shape == var.shape
            and (known.dtype == var.dtype or (known.dtype == DType.FLOAT32 and var.dtype in HALF))
            for name, var in stored_variables(program).items()
        )

    def _rewritten(self, program: Program) -> Iterator[bytes]:
        for name, var in stored_variables(program).items():
            stored = self._stored.get(name)
            if stored is None or name in self._made:
                yield from _encoded(self._made[name], var)
            elif var.dtype == self._variables[name].dtype:
                yield from stored.as_it_is()
            else:
                yield from _encoded(stored.lazy(), var)


def _listed(variables: Mapping[str, Var]) -> bytes:
    """A new list. The old one cannot be extended, since reading a pickle runs its code."""
    entry = {"stop_gradient": True, "trainable": False}
    return pickle.dumps({name: dict(entry) for name in variables}, protocol=2)


def _largest(tensor: "LazyTensor") -> float:
    sizes = map(abs, tensor.pieces())
    return max((float(size.max(initial=0, where=size < float("inf"))) for size in sizes), default=0.0)


def _encoded(tensor: "LazyTensor", var: Var) -> Iterator[bytes]:
    from meshpass.proto.values import encode_values

    assert var.dtype is not None
    yield header(var.dtype, tensor.shape)
    yield from (encode_values(piece, var.dtype) for piece in tensor.pieces())
