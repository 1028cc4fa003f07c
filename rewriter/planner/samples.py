"""A few real rewrites of one replica, from which the figures of every other follow by interpolation."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..costs.cluster import Cluster
from ..costs.rank import Meter
from ..driver import rewrite
from ..emit.lowered import Lowered
from ..errors import MeshpassError
from ..ir.job import Job
from ..ir.schedule import BACKWARD, FORWARD, UPDATE
from ..pass_manager import run_passes
from ..registry import parse_pass
from .candidates import Candidate

_LARGE_BATCH = 16  # the second size at which a sample is measured. Time and memory are near linear in the batch


class Refusal(NamedTuple):
    what: str
    reason: str

    def __str__(self) -> str:
        return f"{self.what}: {self.reason}"


class Replica(NamedTuple):
    """The figures of one rank, without dp, pp and gradient merge. Times are in seconds, and sizes in bytes."""

    kernels: NDArray[np.float64]  # of each op of the forward and the backward pass, without its launch
    collectives: float
    update: float
    tensors: float  # that are trained
    elements: float
    parameter_bytes: float
    optimizer_bytes: float
    saved: float  # between the forward and the backward pass
    activations: float  # at their most
    temporaries: float  # at their most, with the gradients

    def towards(self, other: "Replica", share: float) -> "Replica":
        pairs: Iterable[tuple[Any, Any]] = zip(self, other)
        return Replica(*(mine + (theirs - mine) * share for mine, theirs in pairs))


class _Sample(NamedTuple):
    mp: int
    small: Replica  # at a batch of 1
    large: Replica

    def at(self, batch: int) -> Replica:
        return self.small.towards(self.large, (batch - 1) / (_LARGE_BATCH - 1))


class ReplicaSamples:
    """Each set of the options of tensor-parallel is rewritten once, on the largest axis that it accepts."""

    def __init__(self, job: Job, cluster: Cluster, wanted: Sequence[Candidate], announce: Callable[[str], None]):
        self._job, self._cluster = job, cluster
        self._samples: dict[tuple[bool, bool, bool, bool], _Sample] = {}
        self._recomputes = any(each.recompute for each in wanted)
        self.refusals: list[Refusal] = []
        replicas = {Candidate(each.precision, mp=each.mp, vocab=each.vocab, sequence=each.sequence) for each in wanted}
        whole = Candidate(wanted[0].precision)
        announce("sampling one device")
        self._take(whole)  # every candidate needs this one, so its refusal ends the search
        for each in sorted(replicas, key=lambda each: (each.vocab + each.sequence, each.sequence, -each.mp)):
            if _key(each) not in self._samples:
                described = f"{each.passes[0]} on {each.mesh}"
                announce(f"sampling {described}")
                try:
                    self._take(each)
                except MeshpassError as error:
                    self.refusals.append(Refusal(described, str(error)))

    def replica(self, candidate: Candidate) -> Replica | None:
        """None if the passes refuse it."""
        split = self._samples.get(_key(candidate))
        whole = self._samples.get((False, False, False, candidate.recompute))
        if split is None or whole is None or candidate.mp > split.mp:
            return None
        figures = split.at(candidate.batch)
        if candidate.mp == split.mp:
            return figures
        # What tensor-parallel splits falls as 1 / mp, and its traffic grows as 1 - 1 / mp. The number of ops stays.
        unsplit = whole.at(candidate.batch)
        unsplit = unsplit._replace(kernels=figures.kernels * unsplit.kernels.sum() / figures.kernels.sum())
        return unsplit.towards(figures, (1 - 1 / candidate.mp) / (1 - 1 / split.mp))

    def _take(self, candidate: Candidate) -> None:
        job = rewrite(self._job, [*map(parse_pass, candidate.passes)], candidate.mesh)
        self._samples[_key(candidate)] = self._measured(job, candidate.mp)
        if not self._recomputes:
            return
        try:
            recomputed = run_passes(job, [parse_pass("recompute")])
        except MeshpassError as error:
            self.refusals.append(Refusal("replaying activations", str(error)))
        else:
            self._samples[_key(replace(candidate, recompute=True))] = self._measured(recomputed, candidate.mp)

    def _measured(self, job: Job, mp: int) -> _Sample:
        lowered = Lowered(job)
        small = Meter(lowered.spmd(), None, lowered.manifest, 1, 0, self._cluster)
        if not small.timeline.sizes.takes_batch:
            return _Sample(mp, *[_replica(small)] * 2)
        large = Meter(lowered.spmd(), None, lowered.manifest, _LARGE_BATCH, 0, self._cluster)
        return _Sample(mp, _replica(small), _replica(large))


def _key(candidate: Candidate) -> tuple[bool, bool, bool, bool]:
    return candidate.mp > 1, candidate.vocab, candidate.sequence, candidate.recompute


def _replica(meter: Meter) -> Replica:
    rank, line = meter.measure(0), meter.timeline
    assert meter.clock is not None
    kernels = meter.clock.kernels[None, FORWARD] + meter.clock.kernels[None, BACKWARD]
    return Replica(
        np.array([each.compute + each.memory for each in kernels]),
        sum(seconds.collectives for phase, seconds in rank.phases.items() if phase != UPDATE),
        sum(rank.phases.get(UPDATE, ())),
        len({line.variables[name].identity.gradient_of for name in meter.gradients}),
        rank.parameters,
        rank.parameter_bytes,
        rank.optimizer_bytes,
        line.alive(among=meter.activations)[meter.is_backward.index(True)],
        rank.activation_bytes,
        max(line.alive()),
    )
