"""Average each gradient over the replicas, at its hand-over from the backward pass to the update."""

from bisect import bisect_left
from functools import partial

from meshpass.analysis.step import Gradient, Step
from meshpass.ir import Op, Role, Span, Var, build
from meshpass.ir.edit import ProgramEdit
from meshpass.ir.job import Replicas
from meshpass.lower.buckets import fused, pack


def reduce_gradients(edit: ProgramEdit, step: Step, span: Span, replicas: Replicas) -> None:
    position = step.flow.position
    gradients = [gradient for gradient in step.gradients if gradient.parameter not in replicas.local]
    readers = sorted((g.reader for g in gradients if g.reader is not None), key=position.__getitem__)
    read_at = [position[reader] for reader in readers]

    def var_of(gradient: Gradient) -> Var:
        return step.vars[gradient.name].replace(shape=step.vars[gradient.parameter].shape)

    def key(gradient: Gradient) -> int:
        # With several optimizers, a bucket must not wait for a gradient that comes after an update.
        return bisect_left(read_at, position[gradient.writer])

    buckets = pack(gradients, var_of, key, replicas.bucket_bytes)
    buckets.sort(key=lambda bucket: position[bucket[-1].writer])
    for index, bucket in enumerate(buckets):
        last = bucket[-1]
        role = Role.OPTIMIZE if last.accumulated else Role.BACKWARD
        average = partial(_average, span._replace(lane=index % replicas.rings), role)
        ops = fused(edit, [var_of(gradient) for gradient in bucket], role, average)
        reason = f"average {'the gradient' if len(bucket) == 1 else f'{len(bucket)} gradients'} over {span.name}"
        if last.accumulated:
            edit.before(readers[0], ops, reason)
        else:
            edit.after(last.writer, ops, reason)


def _average(ring: Span, role: int, name: str) -> list[Op]:
    return [build.all_reduce(name, name, ring, role), build.scale(name, 1 / ring.size, role)]
