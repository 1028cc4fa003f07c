"""Average each gradient over the replicas, between the backward pass and the update."""

from bisect import bisect_left
from collections.abc import Callable, Hashable

from ..analysis.step import Gradient
from ..ir import Layout, Op, ProcessGroup, Role, Var, build
from ..ir.edit import ProgramEdit
from ..ir.mesh import SLICE_AXIS
from ..ir.plan import GradientSync
from .buckets import fused, pack
from .replicas import ReplicaPartition
from .ties import Ties

_WAIT = "the backward pass waits for this reduction"


def reduce_gradients(partition: ReplicaPartition) -> None:
    """Each gradient is a partial sum over dp. It becomes replicated, or from stage 2 on, its owner's alone."""
    if partition.batch is not None:
        _Reduction(partition, partition.batch).run()


def in_accumulators_dtype(edit: ProgramEdit, gradient: Gradient) -> Var:
    """What a micro-step adds to an accumulator. Reducing it in half precision would lose what that is for."""
    writer, dtype = gradient.writer, edit.vars[gradient.name].dtype
    var = edit.vars[writer.inputs["Y"][0]]
    if var.dtype == dtype:
        return var
    wide = edit.temporary(f"{var.name}.wide", var, dtype=dtype)
    edit.before(writer, [build.cast(var, wide, Role.BACKWARD)], "reduce in the accumulator's precision")
    edit.change(writer, edit.current(writer).renamed({var.name: wide.name}, {}), None)
    return wide


class _Reduction:
    def __init__(self, partition: ReplicaPartition, batch: ProcessGroup) -> None:
        self.partition, self.batch, self.edit, self.step = partition, batch, partition.edit.main, partition.step
        self.sync = partition.job.plan.gradient_sync or GradientSync(partition.split_by[batch], partition.bucket_bytes)
        self.owners = partition.owners if partition.owners and partition.owners.stage > 1 else None
        if self.owners is not None:
            self.sync = self.sync._replace(pass_name=self.owners.pass_name, bucket_bytes=partition.bucket_bytes)
        partition.edit.on_behalf_of(self.sync.pass_name)
        self.gradients = [gradient for gradient in self.step.gradients if gradient.parameter not in self.sync.local]
        self.position, self.ties = self.step.flow.position, Ties(self.step)
        self.readers = sorted((g.reader for g in self.gradients if g.reader is not None), key=self.position.__getitem__)

    def run(self) -> None:
        held = self.owners.holders if self.owners else {}
        scattered = [g for g in self.gradients if SLICE_AXIS in self.step.vars[g.name].mapping]
        by_owner = [g for g in self.gradients if g.name in held]
        self._reduce_each_micro_step(by_owner)
        done = {*scattered, *by_owner}
        groups = [self.batch] if self.owners is None else self.owners.groups
        for index, bucket in self._buckets([g for g in self.gradients if g not in done], self.step.sized):
            self._average(bucket, Layout(partial=frozenset(groups)), index)
        for gradient in scattered + by_owner:  # only the owners of other copies are still to be heard
            self._average([gradient], Layout(partial=frozenset(groups[:-1]), owner=held.get(gradient.name)), 0)

    def _target(self, gradient: Gradient) -> Layout:
        return Layout(owner=self.owners.updates.get(gradient.name) if self.owners else None)

    def _buckets(
        self, gradients: list[Gradient], var_of: Callable[[Gradient], Var]
    ) -> list[tuple[int, list[Gradient]]]:
        """Each with the channel of its ring."""
        read_at = [self.position[reader] for reader in self.readers]

        def key(gradient: Gradient) -> Hashable:
            # With several optimizers, a bucket must not wait for a gradient that comes after an update.
            return bisect_left(read_at, self.position[gradient.writer]), self._target(gradient)

        buckets = pack(gradients, var_of, key, self.sync.bucket_bytes)
        buckets.sort(key=lambda bucket: self.position[bucket[-1].writer])
        return [(index % self.sync.rings, bucket) for index, bucket in enumerate(buckets)]

    def _average(self, bucket: list[Gradient], source: Layout, channel: int) -> None:
        last, adds = bucket[-1], self.partition.job.plan.adds_shares
        role, target = Role.OPTIMIZE if last.accumulated else Role.BACKWARD, self._target(last)
        name, enclose = fused(self.edit, [self.step.sized(gradient) for gradient in bucket], role)
        total = self.partition.resharder(role, channel).in_place(name, source, target)
        average: list[Op] = [] if adds else [build.scale(name, 1 / self.batch.size, role)]
        ops = enclose([*total, *build.masked(average, target.owner)])
        reason = f"{'add up' if adds else 'average'} {_counted(bucket)} over {self.batch.name}"
        reason += "" if target.owner is None else ", on the owner"
        if last.accumulated:
            self.edit.before(self.readers[0], ops, reason)
        else:
            self.edit.after(last.writer, ops, reason)
            self.edit.after(last.writer, self.ties.after(last.writer, last.name) if total else [], _WAIT)

    def _reduce_each_micro_step(self, gradients: list[Gradient]) -> None:
        """The accumulations of a bucket wait for its reduction, and only the owner makes them."""
        addends = {g: in_accumulators_dtype(self.edit, g).replace(shape=self.step.sized(g).shape) for g in gradients}
        for channel, bucket in self._buckets(gradients, addends.__getitem__):
            last, owner = bucket[-1].writer, self._target(bucket[-1]).owner
            assert owner is not None
            tensors = [addends[gradient] for gradient in bucket]
            name, enclose = fused(self.edit, tensors, Role.BACKWARD)
            resharder = self.partition.resharder(Role.BACKWARD, channel)
            ops = enclose(resharder.in_place(name, Layout(partial=frozenset([owner.group])), Layout(owner=owner)))
            self.edit.before(last, ops, f"add up {_counted(bucket)} of this micro-step, on the owner")
            for gradient in bucket:
                self.edit.place(gradient.writer, mask=owner)
                if gradient.writer is not last:
                    self.edit.move(gradient.writer, last)
            self.edit.after(last, self.ties.after(last, tensors[-1].name), _WAIT)


def _counted(bucket: list[Gradient]) -> str:
    return "the gradient" if len(bucket) == 1 else f"{len(bucket)} gradients"
