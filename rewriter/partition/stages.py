"""The stages of partitioning, in order.

Passes only say what is sharded, replicated and owned. These stages place the ops that follow from that, so no pass has
to find or mend another's collectives. The stages of one list add to one batch of edits, and share one analysis.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from ..analysis.structure import check_structure
from ..errors import MeshpassError
from ..ir.edit import Edit
from ..ir.job import Job
from ..ir.tracing import OBSERVER, observed
from .gradients import reduce_gradients
from .model import ModelPartition, note_gathered_updates, shard_variables
from .operations import shard_ops
from .parameters import broadcast_on_demand, broadcast_updated
from .random_ops import agree_on_draws
from .replicas import ReplicaPartition, assign_layouts, note_limits
from .role_vars import mend_role_vars
from .sharded_startup import shard_startup
from .startup import start_equal
from .unknown_ops import agree_across_replicas, agree_across_shards
from .update import partition_update
from .weighting import weigh_shares

T = TypeVar("T", ModelPartition, ReplicaPartition)

# These run as soon as a pass has chosen layouts, so that later passes see the sizes of one rank.
MODEL_STAGES = (shard_variables, shard_ops, shard_startup, agree_on_draws, agree_across_shards, note_gathered_updates)
# These run after the last pass, when the computation is final.
REPLICA_STAGES = (
    assign_layouts,
    weigh_shares,
    reduce_gradients,
    partition_update,
    agree_across_replicas,
    broadcast_updated,
    broadcast_on_demand,
    start_equal,
    mend_role_vars,
    note_limits,
)


def shard_model(job: Job) -> Job:
    assert job.plan.chosen is not None
    if job.plan.partitioned_by is not None:  # the stages would take one rank's shards for whole tensors
        raise MeshpassError(
            f"{job.plan.partitioned_by} has partitioned the program already. Choose all the layouts in one pass"
        )
    edit = Edit(job, job.plan.chosen.pass_name)
    edit.plan = replace(job.plan, chosen=None, partitioned_by=job.plan.chosen.pass_name)
    return _run(MODEL_STAGES, ModelPartition(edit, job.plan.chosen))


def partition_replicas(job: Job) -> Job:
    partition = ReplicaPartition(job)
    try:
        result = _run(REPLICA_STAGES, partition)
    except MeshpassError as error:
        raise MeshpassError(f"{partition.edit.main.pass_name}: {error}") from error
    check_structure(job, result)
    return result


def _run(stages: Sequence[Callable[[T], None]], partition: T) -> Job:
    for stage in stages:
        stage(partition)
        if OBSERVER.get():  # the job so far is built only for someone who looks
            observed(stage.__name__, partition.edit.apply())
    return partition.edit.apply()
