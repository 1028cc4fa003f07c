"""The loss of the whole batch, from what each share of it reports."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from ..analysis.batch_facts import BatchSizes, MaskedOrder, Pool, Rows
from ..analysis.liveness import slice_between, subprogram
from ..analysis.loss import loss_of
from ..ir import ProcessGroup, Program
from ..ir.manifest import Manifest
from .backend import Array, paddle
from .batches import sample_counts
from .connections import Message
from .device import Device
from .peers import Replies

Share = Mapping[str, Array]


class WholeLoss:
    """The mean of the shares' losses.

    `fetched` names what a run of each share must give, and `stored` the state to read before that run.
    """

    def __init__(self, name: str, device: Device) -> None:
        self.name, self._device = name, device
        self.fetched, self.stored = [name], list[str]()

    def over_ranks(self, call: str, shares: Sequence[Share], sizes: Mapping[str, int]) -> float:
        """Each rank gives its own shares and the open sizes of its feed, and gets the loss."""

        def weigh(messages: list[Message]) -> Replies:
            losses = [message.header["loss"] for message in messages]
            counts = sample_counts([message.header["sizes"] for message in messages])
            mean = sum(each * count for each, count in zip(losses, counts) if count) / (sum(counts) or math.nan)
            return lambda _: Message({"loss": mean})

        own = sum(float(share[self.name].sum()) for share in shares) / len(shares)
        reply = self._device.peers.gather_and_reply(call, Message({"loss": own, "sizes": sizes}), weigh)
        return float(reply.header["loss"])


def whole_loss(main: Program, manifest: Manifest, device: Device) -> WholeLoss | None:
    if manifest.loss is None:
        return None
    replicas = manifest.mesh.replicas
    if replicas.size * manifest.micro_steps == 1 or loss_of(main).is_mean:  # or nothing better is known of it
        return WholeLoss(manifest.loss, device)
    return _PooledLoss(manifest.loss, device, main, replicas)


class _PooledLoss(WholeLoss):
    """Each share reports its sums and counts. The few ops from those to the loss then run again, on the totals."""

    def __init__(self, name: str, device: Device, main: Program, replicas: ProcessGroup) -> None:
        super().__init__(name, device)
        loss = loss_of(main)
        self._main, self._loss, self._replicas = main, loss, replicas
        self._heads: dict[str, tuple[Any, list[str]]] = {}  # by their results: as loaded, and their inputs
        self._divided = {name: divisor for name in loss.head_inputs if (divisor := loss.divisor_of(name))}
        self._masks = {selection: loss.unguarded(mask) for selection, mask in loss.samples.masks.items()}
        divisors = [divisor.name for divisor in self._divided.values() if divisor.name]
        names = dict.fromkeys([*loss.head_inputs, *divisors, *self._masks.values()])
        self.stored = [name for name in names if main.vars[name].persistable]
        self.fetched = [name for name in names if name not in self.stored]

    def over_ranks(self, call: str, shares: Sequence[Share], sizes: Mapping[str, int]) -> float:
        """Each rank gets the shares of the ranks that hold the same shards as it does, and works the loss out."""

        def collect(messages: list[Message]) -> Replies:
            counts = sample_counts([message.header["sizes"] for message in messages])
            groups = self._replicas.members(len(messages))

            def reply(rank: int) -> Message:
                members = next(each for each in groups if rank in each)
                given = enumerate(messages[member].arrays for member in members)
                arrays = {f"{replica}/{key}": value for replica, each in given for key, value in each.items()}
                return Message({"samples": [counts[member] for member in members]}, arrays)

            return reply

        own = {f"{index}/{name}": value for index, share in enumerate(shares) for name, value in share.items()}
        header, arrays = self._device.peers.gather_and_reply(call, Message({"sizes": sizes}, own), collect)
        places = list(product(range(self._replicas.size), range(len(shares))))
        every = [{name: arrays[f"{replica}/{index}/{name}"] for name in shares[0]} for replica, index in places]
        return self._value(every, [header["samples"][replica] for replica, _ in places])

    def _value(self, shares: Sequence[Share], samples: Sequence[int]) -> float:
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
