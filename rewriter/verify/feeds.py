"""Batches: made up from a seed, or from the user's file."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..analysis.samples import batched_feeds
from ..errors import MeshpassError
from ..ir import Program, Var
from ..ir.numbers import NUMPY_TYPES, Array
from ..simulate.samples import Batch, feed_variables, in_dtype_of, read_arrays
from .made_up import Domain, domain_of, made_up
from .result import UnfitBatchError

T = TypeVar("T")

OPEN_SIZE = 4  # for a size that the file leaves open, other than the batch's


def joined(micro_batches: list[Batch], settings: Collection[str]) -> Batch:
    """The whole batch."""
    first, *others = micro_batches
    batched = [name for name in first if others and name not in settings]
    return first | {name: np.concatenate([each[name] for each in micro_batches]) for name in batched}


def _fits(steps: Array, shape: Sequence[int]) -> bool:
    """Whether the array of each step has this shape, whose open sizes are negative."""
    return steps.ndim == len(shape) + 1 and all(want < 0 or want == has for want, has in zip(shape, steps.shape[1:]))


class Feeds:
    """Each batch is a list of `count` micro-batches, one for each replica and micro-step."""

    def __init__(self, program: Program, count: int, size: int, seed: int, path: Path | None) -> None:
        self.program, self.count, self.size, self.seed = program, count, size, seed
        self.variables = feed_variables(program)
        batched = batched_feeds(program)
        self._others = {var.name: var for var in self.variables if var.name not in batched}
        self.given = None if path is None else self._read(path)
        self.positive = False
        self._domains: dict[str, Domain] = {var.name: domain_of(program, var) for var in self.variables}

    def first_fit(self, attempt: "Callable[[Feeds], T]") -> tuple[T, list[str]]:
        """The result on the first batches that the serial program can take, and a note if they are not these."""
        failures = []
        for feeds in self._alternatives():
            try:
                result = attempt(feeds)
            except UnfitBatchError as error:
                failures.append(error)
                continue
            kind = f"micro-batches of {feeds.size}{' with positive values' if feeds.positive else ''}"
            excuse = f"the serial program cannot take the usual made-up batches, so it got {kind}"
            return result, [] if feeds is self else [excuse]
        raise failures[0]

    def _alternatives(self) -> "Iterator[Feeds]":
        """These batches, and then others for a model that cannot take them.

        It may divide by a length or take a logarithm, or fix the batch size of some feeds and not of others.
        """
        yield self
        if self.given is not None:
            return
        fixed = [var.shape[0] for var in self.variables if var.shape and var.shape[0] > 0]
        for size in dict.fromkeys([self.size, *fixed]):
            for positive in (True,) if size == self.size else (False, True):
                other = copy.copy(self)
                other.size, other.positive = size, positive
                yield other

    @property
    def samples(self) -> int:
        """In one micro-batch."""
        batched = (steps for name, steps in (self.given or {}).items() if name not in self.settings)
        return next((len(steps[0]) // self.count for steps in batched), self.size)

    def batch(self, step: int) -> list[Batch]:
        if self.given is not None:
            whole = {name: steps[step % len(steps)] for name, steps in self.given.items()}
            split = {name: np.split(values, self.count) for name, values in whole.items() if name not in self.settings}
            return [whole | {name: parts[index] for name, parts in split.items()} for index in range(self.count)]
        random = np.random.default_rng([self.seed, step])
        # Each micro-batch has another share of padding, so that a job that weights them wrongly shows.
        filled = np.roll(np.linspace(0.8, 0.3, self.count), step)
        micro_batches = [{var.name: self._made_up(var, share, random) for var in self.variables} for share in filled]
        return [micro_batch | {name: micro_batches[0][name] for name in self.settings} for micro_batch in micro_batches]

    @property
    def settings(self) -> set[str]:
        """The feeds that hold no samples, such as a learning rate. Every micro-batch gets the same."""
        given = self.given
        return {name for name, var in self._others.items() if given is None or _fits(given[name], var.shape)}

    @property
    def fixed(self) -> list[str]:
        """The feeds that fix the batch size."""
        return [var.name for var in self.variables if var.shape[:1] != (-1,) and var.name not in self.settings]

    def _made_up(self, var: Var, filled: float, random: np.random.Generator) -> Array:
        shape = tuple(size if size >= 0 else OPEN_SIZE if dim else self.size for dim, size in enumerate(var.shape))
        domain = self._domains[var.name]
        if self.positive or (var.name in self.settings and var.elements(1) == 1):  # such as a learning rate
            domain = domain.positive()
        return np.asarray(made_up(domain, shape, filled, random), NUMPY_TYPES[var.dtype])

    def _read(self, path: Path) -> dict[str, Array]:
        """Each array is [step, batch, ...], or [batch, ...] for one batch that is used at every step."""
        arrays = read_arrays(path)
        wanted = [var.name for var in self.variables]
        unknown = arrays.keys() - self.program.vars.keys()
        if unknown or not arrays.keys() >= set(wanted):
            raise MeshpassError(f"{path} holds {', '.join(arrays) or 'nothing'}, but the feeds are {', '.join(wanted)}")
        return {var.name: self._fitted(var, arrays[var.name], path) for var in self.variables}

    def _fitted(self, var: Var, array: Array, path: Path) -> Array:
        steps = array[None] if array.ndim == len(var.shape) else array
        whole = [size * self.count if dim == 0 else size for dim, size in enumerate(var.shape)]
        fits, is_setting = bool(whole) and _fits(steps, whole), var.name in self._others and _fits(steps, var.shape)
        if not steps.size or not (is_setting or (fits and not steps.shape[1] % self.count)):
            raise MeshpassError(
                f"{var.name} in {path} has the shape {list(array.shape)}. It must be [step, batch, ...] for the "
                f"variable's {list(var.shape)}, with a batch that splits into {self.count} micro-batches"
            )
        return in_dtype_of(var, steps, path)
