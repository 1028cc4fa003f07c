"""What passes require of a training step. Each refusal names the op and the way out."""

from .. import ops as table
from ..errors import MeshpassError
from ..ir import Op, VarKind
from ..ops import Trait
from .phases import Phase
from .shapes import is_open
from .step import Step


def require_gradients(step: Step) -> None:
    if step.nested_optimizer is not None:
        raise MeshpassError(
            f"{step.nested_optimizer} runs inside a sub-block that meshpass did not make. "
            "Save the program with a plain optimizer, and let the passes add the rest"
        )
    if not step.gradients:
        raise MeshpassError(
            "the program has no op with the backward role (op_role) that writes a parameter's gradient. "
            "Give the training program, saved after optimizer.minimize"
        )


def require_backward(step: Step) -> None:
    """One backward pass, with no update in its midst."""
    if not step.backward:
        raise MeshpassError(
            "no op has the backward role (op_role). Give the training program, saved after optimizer.minimize"
        )
    position = step.flow.position
    if len(step.seeds) > 1:
        raise MeshpassError(f"{step.seeds[1]} starts a second backward pass. Save one program for each loss")
    if step.update and position[step.backward[-1]] > position[step.update[0]]:
        raise MeshpassError(
            f"{step.update[0]} is part of the update, but runs before the backward pass ends at {step.backward[-1]}. "
            "Save one program for each optimizer.minimize"
        )


def require_an_optimizer_each(step: Step) -> None:
    """Ranks that keep different parameters cannot share an op that updates them all."""
    for op in step.optimizers:
        if len(op.inputs.get("Param", ())) > 1:
            raise MeshpassError(f"{op} updates several parameters at once. Save it with use_multi_tensor=False")


def require_dense(step: Step, but: frozenset[str] = frozenset()) -> None:
    for gradient in step.gradients:
        var = step.vars[gradient.name]
        if gradient.parameter in but:
            continue
        if var.kind != VarKind.DENSE:
            raise MeshpassError(
                f"{gradient.writer} makes a sparse (SELECTED_ROWS) gradient for {gradient.parameter}. "
                "Save the model with sparse=False"
            )
        if is_open(step.vars[gradient.parameter].shape):
            raise MeshpassError(f"the parameter {gradient.parameter} has no fixed shape. Declare its sizes")


def require_one_update(step: Step) -> None:
    """One backward pass, and after it one update by optimizer ops."""
    require_gradients(step)
    if not step.optimizers:
        raise MeshpassError("the program has gradients but no optimizer op. Save it after optimizer.minimize")
    require_backward(step)


def require_update_from_gradients(step: Step) -> None:
    """The update must see the batch through the gradients alone, since only they are summed."""
    gradients = {gradient.name for gradient in step.gradients}
    derived: set[str] = set()
    suspects = step.from_batch.union(*map(step.flow.writes.__getitem__, step.schedule)) - gradients
    for op in step.schedule + step.update:
        for name in filter(suspects.__contains__, step.flow.reads[op]):
            if name not in derived and _depends_on_batch(step, name, op):
                # amp checks the gradient first, but the op to change is the model's own.
                own = (each for each in step.update if each.origin is None and name in step.flow.reads[each])
                reader = op if op.origin is None else next(own, op)
                raise MeshpassError(
                    f"{reader} is part of the update but reads {name}, which differs from one micro-batch to "
                    "another and is not a parameter's gradient. Compute that outside the program"
                )
        if step.phase[op] is Phase.UPDATE:
            derived.update(step.flow.writes[op])


def _depends_on_batch(step: Step, name: str, reader: Op) -> bool:
    writer = step.flow.producer(name, reader)
    if writer is None:
        return False  # state, or a setting that is fed, such as a learning rate
    if step.phase[writer] is Phase.SCHEDULE:
        return table.row(writer.type).effect is table.Effect.RANDOM
    return name in step.from_batch and step.phase[writer] is not Phase.UPDATE


def require_replicable(step: Step, but: frozenset[str]) -> None:
    """Replicas that are handed equal gradients must make equal updates."""
    require_gradients(step)
    require_dense(step, but)
    require_update_from_gradients(step)
    for op in step.update:
        if table.row(op.type).is_random:
            raise MeshpassError(f"{op} draws random numbers in the update, so replicas would drift apart. Leave it out")
    shared = {gradient.name for gradient in step.gradients if gradient.parameter not in but}
    fused = {name for op in table.having(step.flow.ops, Trait.FUSES) if shared & {*op.writes} for name in op.writes}
    shared |= fused
    for op in step.flow.ops:
        if "ring_id" in op.attrs and table.row(op.type).collective and shared & {*op.reads, *op.writes}:
            raise MeshpassError(f"{op} already reduces a gradient across ranks. Start from the serial program")
