"""The stages of partitioning, in order.

Passes only say what is sharded, replicated and owned. These stages place the ops that follow from that, so no pass has
to find or mend another's collectives. The stages of one list add to one batch of edits, and share one analysis.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from ..analysis.propagation import Propagation
from ..analysis.shapes import with_known_sizes
from ..analysis.step import step_of
from ..analysis.structure import check_structure
from ..errors import MeshpassError
from ..ir.edit import Edit
from ..ir.job import Job
from ..ir.schedule import PIPELINE_AXIS
from ..ir.tracing import OBSERVER, observed
from .cross_entropy import split_cross_entropies
from .gradients import reduce_gradients
from .model import ModelPartition, note_gathered_updates, require_split_axes, shard_variables
from .operations import shard_ops
from .parameters import broadcast_on_demand, broadcast_updated
from .pipeline import cut_into_stages
from .random_ops import agree_on_draws
from .replicas import ReplicaPartition, assign_layouts, note_limits
from .role_vars import mend_role_vars
from .sharded_startup import shard_startup
from .slices import scatter_gradients, slicing
from .startup import start_equal
from .startup_order import one_tensor_at_a_time
from .unknown_ops import agree_across_replicas, agree_across_shards
from .update import partition_update
from .weighting import weigh_shares

T = TypeVar("T", ModelPartition, ReplicaPartition)

# These run as soon as a pass has chosen layouts, so that later passes see the sizes of one rank.
MODEL_STAGES = (
    require_split_axes,
    shard_variables,
    shard_ops,
    shard_startup,
    agree_on_draws,
    agree_across_shards,
    note_gathered_updates,
)
# The other lists run after the last pass, when the computation is final.
LOSS_STAGES = (weigh_shares, split_cross_entropies)
SLICE_STAGES = (shard_variables, shard_ops, shard_startup, scatter_gradients, note_gathered_updates)
REPLICA_STAGES = (
    assign_layouts,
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
    propagation = Propagation(step_of(with_known_sizes(job.main)), job.mesh, job.plan.chosen.mappings)
    return _run(MODEL_STAGES, ModelPartition(edit, job.mesh, propagation))


def partition_replicas(job: Job) -> list[Job]:
    """A job for each stage of the pipeline, or one."""
    whole = _signing_errors(LOSS_STAGES, ReplicaPartition(job))
    try:
        stages = cut_into_stages(whole)
    except MeshpassError as error:
        raise MeshpassError(f"{job.plan.split[PIPELINE_AXIS]}: {error}") from error
    return [_partition_stage(job, stage) for stage in stages]


def _partition_stage(before: Job, job: Job) -> Job:
    if (sliced := slicing(job)) is not None:
        job = _signing_errors(SLICE_STAGES, sliced)
    job = _signing_errors(REPLICA_STAGES, ReplicaPartition(job))
    job = observed("one_tensor_at_a_time", one_tensor_at_a_time(job))
    check_structure(before, job)
    return job


def _signing_errors(stages: Sequence[Callable[[T], None]], partition: T) -> Job:
    try:
        return _run(stages, partition)
    except MeshpassError as error:
        raise MeshpassError(f"{partition.edit.main.pass_name}: {error}") from error


def _run(stages: Sequence[Callable[[T], None]], partition: T) -> Job:
    for stage in stages:
        stage(partition)
        if OBSERVER.get():  # the job so far is built only for someone who looks
            observed(stage.__name__, partition.edit.apply())
    return partition.edit.apply()
