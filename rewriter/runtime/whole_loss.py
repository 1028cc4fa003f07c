"""The loss of the whole batch, where that is not the mean of the shares' losses.

Each share reports its sums and counts. The few ops that lead from those to the loss then run again, on the totals.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..analysis.batch_facts import BatchSizes, MaskedOrder, Pool, Rows
from ..analysis.liveness import slice_between, subprogram
from ..analysis.loss import Loss, loss_of
from ..ir import Program
from .backend import Array, paddle
from .device import Device

Share = Mapping[str, Array]


class WholeLoss:
    """`fetched` names what a run of each share must give, and `stored` the state to read before that run."""

    def __init__(self, main: Program, loss: Loss, device: Device) -> None:
        self._main, self._loss, self._device = main, loss, device
        self._heads: dict[str, tuple[Any, list[str]]] = {}  # by their results: as loaded, and their inputs
        self._divided = {name: divisor for name in loss.head_inputs if (divisor := loss.divisor_of(name))}
        self._masks = {selection: loss.unguarded(mask) for selection, mask in loss.samples.masks.items()}
        divisors = [divisor.name for divisor in self._divided.values() if divisor.name]
        names = dict.fromkeys([*loss.head_inputs, *divisors, *self._masks.values()])
        self.stored = [name for name in names if main.vars[name].persistable]
        self.fetched = [name for name in names if name not in self.stored]

    @classmethod
    def of(cls, main: Program, device: Device) -> "WholeLoss | None":
        """None for a plain mean, and for a loss of which nothing better is known."""
        loss = loss_of(main)
        return None if loss.is_mean else cls(main, loss, device)

    def value(self, shares: Sequence[Share], samples: Sequence[int]) -> float:
        """`samples` has the number of samples in each share."""
        weights = np.divide(samples, sum(samples))
        totals = {name: self._total(name, shares, weights) for name in self._loss.head_inputs}
        for name, divisor in self._divided.items():
            counts = [each[divisor.name] if divisor.name else self._count(each, divisor.selection) for each in shares]
            whole = self._computed(divisor.name, totals) if divisor.name else sum(counts)
            undivided = [share[name] * (count.item() or 1) for share, count in zip(shares, counts)]
            totals[name] = self._added(undivided, weights, self._loss.is_summed(name)) / (np.sum(whole) or 1)
        return float(self._computed(self._loss.step.loss or "", totals).sum())

    def _count(self, share: Share, selection: MaskedOrder | None) -> Array:
        return np.asarray(share[self._masks[selection]].sum())

    def _total(self, name: str, shares: Sequence[Share], weights: Array) -> Array:
        fact, values = self._loss.samples.fact(name), [share[name] for share in shares]
        if isinstance(fact, BatchSizes):
            (rows,) = fact.entries
            if isinstance(rows, Rows) and isinstance(rows.order, MaskedOrder):  # an empty mask selected everything
                values = [value * bool(self._count(share, rows.order)) for value, share in zip(values, shares)]
        if isinstance(fact, Pool | BatchSizes):
            return self._added(values, weights, isinstance(fact, BatchSizes) or fact.summed)
        return values[0]

    @staticmethod
    def _added(values: list[Array], weights: Array, summed: bool) -> Array:
        return np.asarray(sum(value * (1 if summed else weight) for value, weight in zip(values, weights)))

    def _computed(self, name: str, totals: Share) -> Array:
        if name in totals:
            return totals[name]
        if name not in self._heads:
            self._heads[name] = self._load(name)
        program, inputs = self._heads[name]
        feed = {each: self._device.stored(totals[each], self._main.vars[each].dtype) for each in inputs}
        return self._device.run(program, paddle.static.Scope(), "compute the batch's loss", feed, [name])[name]

    def _load(self, name: str) -> tuple[Any, list[str]]:
        kept, needed = slice_between(self._main, self._loss.head_inputs, [name])
        used = {*needed, *(written for op in kept for written in op.writes)}
        variables = {each: self._main.vars[each].as_temporary() for each in sorted(used)}
        return self._device.load(subprogram(self._main, [*reversed(kept)], variables, used)), sorted(needed)
