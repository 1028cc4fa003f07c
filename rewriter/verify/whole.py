"""The serial program on the whole batch, with the random numbers and the batch statistics of its micro-batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .. import ops as table
from ..ir import Op, Shape
from ..ir.numbers import Array
from ..simulate.machine import Machine
from ..simulate.single import Values
from .tolerance import distance


class MicroBatch(NamedTuple):
    """A run of the serial program on one micro-batch."""

    values: Values
    draws: dict[Op, Array]


class Arrangement(NamedTuple):
    """Where each micro-batch lies in a tensor of the whole batch."""

    axis: int
    positions: list[Array]  # along that axis, for each micro-batch

    def joined(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts, self.axis).take(np.argsort(np.concatenate(self.positions)), self.axis)


def arrangements(whole: Shape, parts: Sequence[Shape]) -> Iterator[Arrangement]:
    """Micro-batches follow one another, or take turns, as when [time, batch] is flattened or two views are joined."""
    if any(len(part) != len(whole) for part in parts):
        return
    for axis, length in enumerate(whole):
        sizes = [part[axis] for part in parts]
        if sum(sizes) != length or any(part != (*whole[:axis], part[axis], *whole[axis + 1 :]) for part in parts):
            continue
        yield Arrangement(axis, np.split(np.arange(length), np.cumsum(sizes)[:-1]))
        for turns in range(2, min(sizes) + 1):
            if len(set(sizes)) == 1 and sizes[0] % turns == 0:
                grid = np.arange(length).reshape(turns, len(parts), -1)
                yield Arrangement(axis, [grid[:, index].ravel() for index in range(len(parts))])


def arrangement_of(whole: Array, parts: Sequence[Array]) -> Arrangement | None:
    """The one in which the parts come closest to the whole."""
    found = arrangements(whole.shape, [part.shape for part in parts])
    return min(found, key=lambda arrangement: distance(arrangement.joined(parts), whole), default=None)


def is_batch_norm(op: Op) -> bool:
    return bool(table.row(op.type).statistics) and not table.is_gradient(op.type) and not table.is_frozen(op)


class WholeBatch(Machine):
    """Every op sees the whole batch, but for batch norm and its gradient, which run on one micro-batch at a time."""

    def __init__(self, micro_batches: Sequence[MicroBatch], *, rounds: bool) -> None:
        super().__init__(0, lambda _, op, shape: self._joined_draw(op, shape), rounds=rounds)
        self.micro_batches = micro_batches
        self.common_draws: list[Op] = []  # whose result has no batch dimension
        self.unmatched_draws: list[Op] = []  # whose result cannot be put together from the micro-batches'
        self.split_norms: list[Op] = []
        self._saved: dict[str, tuple[Arrangement, list[Array]]] = {}  # what a norm keeps for its gradient op

    def _joined_draw(self, op: Op, shape: Shape) -> Array:
        parts = [run.draws[op] for run in self.micro_batches if op in run.draws]
        if len(parts) == len(self.micro_batches):
            if all(part.shape == shape for part in parts):
                self.common_draws.append(op)
                return parts[0]
            operand = self.values.get(op.input("X") or "")
            by_operand = self._arrangement(op) if operand is not None and operand.shape == shape else None
            arrangement = by_operand or next(arrangements(shape, [part.shape for part in parts]), None)
            if arrangement is not None:
                return arrangement.joined(parts)
        self.unmatched_draws.append(op)
        return np.random.default_rng(0).random(shape)

    def _arrangement(self, op: Op) -> Arrangement | None:
        name = op.input("X") or ""
        if not all(name in values for values in (self.values, *(run.values for run in self.micro_batches))):
            return None
        return arrangement_of(self.values[name], [run.values[name] for run in self.micro_batches])

    def compute(self, op: Op) -> None:
        if is_batch_norm(op):
            arrangement = self._arrangement(op)
        else:
            arrangement = next((self._saved[name][0] for name in op.reads if name in self._saved), None)
        if arrangement is None or not (is_batch_norm(op) or table.is_gradient(op.type)):
            super().compute(op)
            return
        activation = self.read(op.input("X") or "", op)
        for name, parts in self._on_each(op, arrangement, activation.shape).items():
            if parts[0].ndim == activation.ndim:
                self.write(name, arrangement.joined(parts))
            elif table.is_gradient(op.type):  # of the scale or the bias
                self.write(name, np.sum(parts, 0))
            else:
                self.write(name, parts[0])
                if not self.variables[name].persistable:
                    self._saved[name] = arrangement, parts
        if is_batch_norm(op):
            self.split_norms.append(op)

    def _on_each(self, op: Op, arrangement: Arrangement, activation: Shape) -> dict[str, list[Array]]:
        """The op's results for each micro-batch."""
        whole, results = self.values, dict[str, list[Array]]()
        for index, positions in enumerate(arrangement.positions):
            self.values = {name: whole[name] for name in op.reads if name in whole}
            for name, value in self.values.items():
                if name in self._saved:
                    self.values[name] = self._saved[name][1][index]
                elif value.shape == activation:
                    self.values[name] = value.take(positions, arrangement.axis)
            super().compute(op)
            for name in filter(self.values.__contains__, dict.fromkeys(op.writes)):
                results.setdefault(name, []).append(self.values[name])
        self.values = whole
        return results
