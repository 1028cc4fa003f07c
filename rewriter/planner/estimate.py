"""A candidate's time and memory from formulas, which take microseconds where a rewrite takes seconds."""

from typing import NamedTuple

from ..costs.cluster import Cluster
from ..costs.time import exchange_seconds
from ..ir.plan import BUCKET_BYTES
from ..ops import Pattern
from .candidates import Candidate
from .samples import Replica

_FLOAT = 4  # bytes


class Estimate(NamedTuple):
    seconds: float
    memory: float


def estimate(candidate: Candidate, replica: Replica, cluster: Cluster) -> Estimate:
    """The stages and the owners count as perfectly balanced, so both figures tend to be a little low."""
    return Estimate(_seconds(candidate, replica, cluster), _memory(candidate, replica))


def _owners_accumulate(candidate: Candidate) -> bool:
    return candidate.sharding > 1 and candidate.accumulate == "owner" and candidate.micro_steps > 1


def _seconds(candidate: Candidate, replica: Replica, cluster: Cluster) -> float:
    pp, dp, stage, steps = candidate.pp, candidate.dp, candidate.sharding, candidate.micro_steps
    tensors, parameters, owners = replica.tensors / pp, replica.parameter_bytes / pp, dp if stage else 1
    gradients = _FLOAT * replica.elements / pp if steps > 1 else parameters  # they are merged in float32
    group, memory_rate = range(0, dp * candidate.mp, candidate.mp), 1e9 * cluster.memory_gb_per_s

    def exchange(pattern: Pattern, size: float, count: float | None = None) -> float:
        buckets = min(tensors, max(size / BUCKET_BYTES, owners))
        return exchange_seconds(cluster, pattern, group, size, count or buckets)

    launch = cluster.launch_us * 1e-6
    each_step = (float(replica.kernels.clip(min=launch).sum()) + replica.collectives) / pp
    if steps > 1:  # each gradient is read, and its accumulator is read and written
        each_step += max((parameters + 2 * gradients) / memory_rate, tensors * launch)
    if stage == 3:  # for the forward and for the backward pass
        each_step += 2 * exchange(Pattern.ALL_GATHER, parameters, tensors)
    reduction = exchange(Pattern.REDUCE_SCATTER if stage > 1 else Pattern.ALL_REDUCE, gradients)
    once = replica.update / pp / owners
    once += exchange(Pattern.ALL_GATHER, parameters) if stage in (1, 2) else 0
    once += reduction * (steps + pp - 1 if _owners_accumulate(candidate) else 1)
    return (steps + pp - 1) * each_step + once


def _memory(candidate: Candidate, replica: Replica) -> float:
    """Of the first stage, which has the most micro-batches in flight."""
    pp, dp, stage, steps = candidate.pp, candidate.dp, candidate.sharding, candidate.micro_steps
    state = replica.parameter_bytes / (dp if stage == 3 else 1) + replica.optimizer_bytes / (dp if stage else 1)
    if steps > 1:
        state += _FLOAT * replica.elements / (dp if _owners_accumulate(candidate) else 1)
    activations = replica.activations + replica.saved * (min(pp, steps) / pp - 1)
    keeps_gradients = steps == 1 and stage < 2
    return state / pp + max(activations, replica.temporaries / pp if keeps_gradients else 0)
