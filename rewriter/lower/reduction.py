"""Average each gradient over the replicas, at its hand-over from the backward pass to the update."""

from bisect import bisect_left
from collections.abc import Hashable
from functools import partial

from meshpass.analysis.step import Gradient, Step
from meshpass.ir import Guard, Op, Role, Span, build
from meshpass.ir.edit import ProgramEdit
from meshpass.ir.job import Replicas
from meshpass.lower.buckets import fused, pack
from meshpass.lower.owners import Owners
from meshpass.lower.ties import Ties


def reduce_gradients(edit: ProgramEdit, step: Step, span: Span, replicas: Replicas, owners: Owners | None) -> None:
    """With `owners`, each gradient goes to its owner alone."""
    position = step.flow.position
    gradients = [gradient for gradient in step.gradients if gradient.parameter not in replicas.local]
    readers = sorted((g.reader for g in gradients if g.reader is not None), key=position.__getitem__)
    read_at = [position[reader] for reader in readers]

    def key(gradient: Gradient) -> Hashable:
        # With several optimizers, a bucket must not wait for a gradient that comes after an update.
        return bisect_left(read_at, position[gradient.writer]), owners and owners.updates[gradient.name]

    buckets = pack(gradients, step.sized, key, replicas.bucket_bytes)
    buckets.sort(key=lambda bucket: position[bucket[-1].writer])
    ties = Ties(step)
    for index, bucket in enumerate(buckets):
        last = bucket[-1]
        role = Role.OPTIMIZE if last.accumulated else Role.BACKWARD
        lane = index % replicas.rings
        average = partial(_average, span._replace(lane=lane), role)
        if owners is not None:
            owner = owners.updates[last.name]
            average = partial(_average_on_owner, owner, lane, owners.outer, span.size, role)
        ops = fused(edit, [step.sized(gradient) for gradient in bucket], role, average)
        reason = f"average {'the gradient' if len(bucket) == 1 else f'{len(bucket)} gradients'} over {span.name}"
        reason += "" if owners is None else ", on the owner"
        if last.accumulated:
            edit.before(readers[0], ops, reason)
        else:
            edit.after(last.writer, ops, reason)
            edit.after(last.writer, ties.after(last.writer, last.name), "the backward pass waits for this reduction")


def _average(ring: Span, role: int, name: str) -> list[Op]:
    return [build.all_reduce(name, name, ring, role), build.scale(name, 1 / ring.size, role)]


def _average_on_owner(owner: Guard, lane: int, outer: Span | None, replicas: int, role: int, name: str) -> list[Op]:
    within = build.reduce(name, owner._replace(span=owner.span._replace(lane=lane)), role)
    between = [build.all_reduce(name, name, outer._replace(lane=lane), role)] if outer else []
    return [within, *build.guarded([*between, build.scale(name, 1 / replicas, role)], owner)]
