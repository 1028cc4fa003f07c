"""Average each gradient over the replicas, between the backward pass and the update."""

from bisect import bisect_left
from collections.abc import Hashable

from ..analysis.loss import loss_of
from ..analysis.step import Gradient
from ..ir import Layout, Role, build
from ..ir.plan import GradientSync
from .buckets import fused, pack
from .replicas import ReplicaPartition
from .ties import Ties


def reduce_gradients(partition: ReplicaPartition) -> None:
    """Each gradient is a partial sum over dp. It becomes replicated, or from stage 2 on, its owner's alone."""
    if (batch := partition.batch) is None:
        return
    edit, step, position = partition.edit.main, partition.step, partition.step.flow.position
    sync = partition.job.plan.gradient_sync or GradientSync(partition.split_by[batch], partition.bucket_bytes)
    owners = partition.owners if partition.owners and partition.owners.stage > 1 else None
    if owners is not None:
        sync = sync._replace(pass_name=owners.pass_name, bucket_bytes=partition.bucket_bytes)
    partition.edit.on_behalf_of(sync.pass_name)
    source = Layout(partial=frozenset([batch] if owners is None else owners.groups))
    gradients = [gradient for gradient in step.gradients if gradient.parameter not in sync.local]
    readers = sorted((g.reader for g in gradients if g.reader is not None), key=position.__getitem__)
    read_at = [position[reader] for reader in readers]

    def target(gradient: Gradient) -> Layout:
        return Layout(owner=None if owners is None else owners.updates[gradient.name])

    def key(gradient: Gradient) -> Hashable:
        # With several optimizers, a bucket must not wait for a gradient that comes after an update.
        return bisect_left(read_at, position[gradient.writer]), target(gradient)

    buckets = pack(gradients, step.sized, key, sync.bucket_bytes)
    buckets.sort(key=lambda bucket: position[bucket[-1].writer])
    ties, adds = Ties(step), partition.job.plan.weighs_shares and loss_of(partition.job.main).is_sum
    for index, bucket in enumerate(buckets):
        last = bucket[-1]
        role = Role.OPTIMIZE if last.accumulated else Role.BACKWARD
        name, enclose = fused(edit, [step.sized(gradient) for gradient in bucket], role)
        total = partition.resharder(role, index % sync.rings).in_place(name, source, target(last))
        average = [] if adds else [build.scale(name, 1 / batch.size, role)]
        ops = enclose([*total, *build.masked(average, target(last).owner)])
        what = "the gradient" if len(bucket) == 1 else f"{len(bucket)} gradients"
        reason = f"{'add up' if adds else 'average'} {what} over {batch.name}"
        reason += "" if owners is None else ", on the owner"
        if last.accumulated:
            edit.before(readers[0], ops, reason)
        else:
            edit.after(last.writer, ops, reason)
            edit.after(last.writer, ties.after(last.writer, last.name), "the backward pass waits for this reduction")
