"""Gradient accumulation, for the passes that run several micro-steps for each update."""

from dataclasses import replace

from ..analysis.caveats import gradient_gain
from ..analysis.liveness import live_ops
from ..analysis.loss import loss_of
from ..analysis.phases import Phase
from ..analysis.requirements import require_dense, require_one_update, require_update_from_gradients
from ..analysis.step import Gradient, Step, step_of
from ..errors import MeshpassError
from ..ir import HALF, DType, Op, Program, Role, Var, build
from ..ir.attrs import MICRO_STEPS
from ..ir.edit import Edit
from ..ir.plan import Merge
from .splitting import split_batch


def merge_gradients(edit: Edit, steps: int, avg: bool | None = None) -> None:
    job, step = edit.job, step_of(edit.job.main)
    edit.plan = replace(edit.plan, merge=Merge(edit.main.pass_name, steps), average=avg)
    split_batch(edit, micro_steps=steps)
    if (gain := gradient_gain(job.main, steps, avg)) != 1:
        edit.note(f"avg is given, and makes the gradient {gain:g} times the serial program's")
    averages = not loss_of(job.main).is_sum if avg is None else avg

    first, last = step.update[0], step.update[-1]
    predicates = (_count(edit, first, steps),)
    renames: dict[str, str] = {}
    for gradient in step.gradients:
        merged = _accumulate(edit, step, gradient)
        if averages:
            average = build.scale(merged.name, 1 / steps, Role.OPTIMIZE)
            edit.main.before(first, [average], "average over the micro-steps", predicates)
        renames |= _hand_over(edit, step, gradient, merged, predicates)
        edit.main.after(last, [build.fill(merged, 0.0, Role.OPTIMIZE)], "clear for the next update", predicates)
    for op in step.schedule:
        if step.flow.position[op] < step.flow.position[first]:
            edit.main.move(op, first)
    for op in step.schedule + step.update:
        if not renames.keys().isdisjoint(op.reads + op.writes):
            edit.main.change(op, op.renamed(renames, renames), "reads the merged gradient")
        edit.main.place(op, predicates=predicates + op.place.predicates)


def _count(edit: Edit, anchor: Op, steps: int) -> str:
    """Count micro-steps on the CPU, so that a GPU need not be waited for. Returns the condition."""
    reason, role = f"update once in {steps} micro-steps", Role.BACKWARD
    counter = edit.state("micro_step", Var("", DType.INT32, (1,)), 0, reason, on_cpu=True)
    edit.main.declare(counter.with_attrs({MICRO_STEPS: steps}))
    period, zero = (edit.main.temporary(f"micro_step.{name}", counter) for name in ("period", "zero"))
    due = edit.main.temporary("update_due", counter, dtype=DType.BOOL)
    ops = [
        build.fill(period, steps, role, on_cpu=True),
        build.fill(zero, 0, role, on_cpu=True),
        build.increment(counter.name, role),
        build.remainder(counter.name, period.name, counter.name, role),
        build.equal(counter.name, zero.name, due.name, role),
    ]
    edit.main.before(anchor, [op.with_attrs({"op_device": "cpu"}) for op in ops], reason, ())
    return due.name


def require_mergeable(program: Program) -> None:
    step = step_of(program)
    require_one_update(step)
    require_dense(step)
    require_update_from_gradients(step)
    flow, gradients = step.flow, {gradient.name for gradient in step.gradients}
    forward_reads = set[str]().union(*map(flow.reads.__getitem__, step.forward))
    for gradient in step.gradients:
        if gradient.accumulated:
            raise MeshpassError(f"{gradient.writer} already accumulates. Merge once, with the product of the steps")
    for op in step.schedule + step.update:
        if (op.blocks or "ring_id" in op.attrs) and not gradients.isdisjoint(flow.reads[op]):
            raise MeshpassError(f"{op} reads a gradient in a way that cannot be redirected. Start from a plain update")
        for name in flow.writes[op]:
            kept = step.phase[op] is Phase.UPDATE and step.is_state(name)
            if kept or name not in forward_reads:
                continue
            for reader in flow.readers(name):
                if step.phase[reader] is Phase.FORWARD:
                    raise MeshpassError(
                        f"{reader} runs at every micro-step but reads {name}, which {op} would write once for each "
                        "update. Give the forward pass a variable of its own"
                    )
    served = (name for op in step.schedule + step.update for name in flow.reads[op])
    for op in sorted(live_ops(program, step.forward, served), key=flow.position.__getitem__):
        if any(map(step.is_state, flow.writes[op])):
            raise MeshpassError(
                f"{op} moves state that both the forward pass and the update read, so it has no right place. "
                "Give each a variable of its own"
            )


def _accumulate(edit: Edit, step: Step, gradient: Gradient) -> Var:
    """Add the gradient to a new accumulator. fp32 += half is one kernel, so a cast just before it is needless."""
    source, writer = step.vars[gradient.name], gradient.writer
    dtype = DType.FLOAT32 if source.dtype in HALF else source.dtype
    shape = step.sized(gradient).shape
    merged = edit.state(f"{gradient.parameter}@GRAD.merged", source, 0.0, "an accumulator", dtype=dtype, shape=shape)
    if step.is_widening(writer):
        edit.main.remove(writer, "the fp32 accumulator takes the half gradient")
        source = step.vars[writer.reads[0]]
    add = build.add(merged.name, source.name, merged.name, Role.BACKWARD)
    edit.main.after(writer, [add], "accumulate the gradient")
    return merged


def _hand_over(edit: Edit, step: Step, gradient: Gradient, merged: Var, predicates: tuple[str, ...]) -> dict[str, str]:
    """Give the accumulator to the update. Returns the variables that it stands in for."""
    expected = step.vars[gradient.name]
    if expected.dtype == merged.dtype:
        return {expected.name: merged.name}
    if (late := step.late_cast(gradient)) is not None:
        edit.main.remove(late, "the accumulator is already fp32")
        return {late.writes[0]: merged.name}
    narrowed = edit.main.temporary(f"{merged.name}.half", expected)
    narrow = build.cast(merged, narrowed, Role.OPTIMIZE)
    edit.main.before(step.update[0], [narrow], "the update takes a half gradient", predicates)
    return {expected.name: narrowed.name}
