"""Loss scaling, and the skipping of updates that overflow."""

from collections import defaultdict
from typing import NamedTuple

from ... import ops as table
from ...analysis.step import Step
from ...errors import MeshpassError
from ...ir import DType, Op, Role, Var, VarKind, build
from ...ir.edit import Edit, ProgramEdit
from ...ir.plan import LossScaling
from ...ir.variable import Identity
from ...ops import Trait

_SCALAR = Var("", DType.FLOAT32, (1,))
ROLE = Role.OPTIMIZE
DYNAMIC_OPTIONS = ("incr_every_n_steps", "decr_every_n_nan_or_inf", "incr_ratio", "decr_ratio", "stop_update")


class Unscaled(NamedTuple):
    """What `unscaled.py` has done to the program, and leaves to be done."""

    scale: Var | None = None  # the loss scale, if it is declared already
    ops: frozenset[Op] = frozenset()  # they work on true gradients, which float16 would lose
    also_checked: tuple[str, ...] = ()  # what the update must unscale and check, beside its optimizers' gradients


def declare_scale(edit: Edit, value: float) -> Var:
    return edit.state("loss_scaling", _SCALAR, value, "the loss scale")


def scale_loss(edit: Edit, step: Step, scaling: LossScaling, unscaled: Unscaled) -> str:
    """Returns the condition under which the update now runs: that every gradient is finite.

    A conditional block serves every optimizer, where only some have a SkipUpdate input.
    """
    main, first = edit.main, step.update[0]
    finite = main.temporary("gradients_finite", _SCALAR, dtype=DType.BOOL)
    skip = "skip the update when a gradient overflows"
    checked = [step.vars[name] for name in (*(gradient.name for gradient in step.gradients), *unscaled.also_checked)]
    for var in (var for var in checked if var.kind != VarKind.DENSE):
        raise MeshpassError(f"the update reads {var.name}, a gradient that is not dense. Use dtype=bfloat16")
    if scaling.init_loss_scaling == 1 and not scaling.use_dynamic_loss_scaling and unscaled.scale is None:
        main.before(first, _check_by_norms(main, checked, finite), skip)
    else:
        scale = unscaled.scale or declare_scale(edit, scaling.init_loss_scaling)
        _multiply(main, step, scale)
        found = _unscale(main, first, checked, scale)
        main.before(first, [build.logical_not(found.name, finite.name, ROLE)], skip)
        if scaling.use_dynamic_loss_scaling:
            main.before(first, _adapt(edit, scale, found, scaling), "grow or shrink the loss scale")
    for op in step.update:
        if op not in step.clears:
            main.place(op, predicates=(*op.place.predicates, finite.name))
    return finite.name


def _multiply(edit: ProgramEdit, step: Step, scale: Var) -> None:
    if step.loss is None or len(step.seeds) != 1 or len(step.seeds[0].writes) != 1 or not step.flow.writers(step.loss):
        raise MeshpassError(
            "no op is marked (by op_role) as the start of the backward pass, so the loss cannot be scaled. "
            "Use dtype=bfloat16"
        )
    (seed,) = step.seeds
    loss, gradient = step.vars[step.loss], step.vars[seed.writes[0]]
    for op in step.backward:
        if table.is_gradient(op.type) and Trait.STATISTICS_AS_GRADIENTS in table.row(op.type).traits:
            raise MeshpassError(f"{op} writes statistics as gradients, which unscaling would spoil. Use dtype=bfloat16")
    scaled = edit.temporary("scaled_loss", loss, dtype=DType.FLOAT32, shape=loss.shape or (1,), identity=Identity())
    scaled_gradient = edit.temporary(scaled.name + table.GRAD, scaled, identity=Identity(gradient_of=scaled.name))
    forward: list[Op] = []
    back: list[Op] = []
    wide, wide_gradient = loss, gradient
    if loss.dtype != DType.FLOAT32:
        wide, wide_gradient = (edit.temporary(f"{v.name}.float32", v, dtype=DType.FLOAT32) for v in (loss, gradient))
        forward.append(build.cast(loss, wide, Role.FORWARD))
        back.append(build.cast(wide_gradient, gradient, Role.BACKWARD))
    forward.append(build.multiply(wide.name, scale.name, scaled.name, Role.FORWARD))
    back.insert(0, build.multiply_gradient(wide.name, scale.name, scaled_gradient.name, wide_gradient.name))

    start = edit.current(seed).renamed({}, {gradient.name: scaled_gradient.name})
    start = start.with_attrs({"dtype": DType.FLOAT32})
    if not loss.shape:
        start = build.fill(scaled_gradient, seed.attr("value", 1.0), seed.role)
        start = seed.replace(type=start.type, inputs={}, outputs=start.outputs, attrs=seed.attrs | start.attrs)
    edit.before(seed, forward, "scale the loss, so that small gradients survive float16")
    edit.change(seed, start, "starts from the scaled loss")
    edit.after(seed, back, "the gradient of the scaled loss")


def _unscale(edit: ProgramEdit, update: Op, gradients: list[Var], scale: Var) -> Var:
    """Returns the overflow flag. One op takes one dtype."""
    groups: defaultdict[int | None, list[str]] = defaultdict(list)
    for gradient in gradients:
        groups[gradient.dtype].append(gradient.name)
    ops: list[Op] = []
    flags: list[Var] = []
    for dtype, names in groups.items():
        divisor = scale
        if dtype == DType.FLOAT64:
            divisor = edit.temporary(f"{scale.name}.float64", scale, dtype=dtype)
            ops.append(build.cast(scale, divisor, ROLE))
        flag = edit.temporary("found_infinite", _SCALAR, dtype=DType.BOOL)
        ops.append(build.unscale(names, divisor.name, flag.name))
        if flags:
            either = edit.temporary("found_infinite", flag)
            ops.append(build.logical_or(flags[-1].name, flag.name, either.name, ROLE))
            flag = either
        flags.append(flag)
    edit.before(update, ops, "unscale before the clip and the decay, and look for overflow")
    return flags[-1]


def _check_by_norms(edit: ProgramEdit, gradients: list[Var], finite: Var) -> list[Op]:
    """With nothing to unscale, the gradients are finite when the sum of their squares is."""
    ops, terms = [], []
    for gradient in gradients:
        var = gradient
        if var.dtype != DType.FLOAT32:
            var, source = edit.temporary(f"{var.name}.float32", var, dtype=DType.FLOAT32), var
            ops.append(build.cast(source, var, ROLE))
        terms.append(edit.temporary(f"{gradient.name}.square", _SCALAR).name)
        ops.append(build.squared_norm(var.name, terms[-1], ROLE))
    total = edit.temporary("gradients_square", _SCALAR)
    return [*ops, build.add_n(terms, total.name, ROLE), build.is_finite(total.name, finite.name, ROLE)]


def _adapt(edit: Edit, scale: Var, found: Var, scaling: LossScaling) -> list[Op]:
    good, bad = (
        edit.state(f"{scale.name}.{kind}_steps", _SCALAR, 0, f"counts {kind} updates in a row", dtype=DType.INT32).name
        for kind in ("good", "bad")
    )
    # The op insists on tensors to zero after an overflow. The skipped update makes that needless for the gradients.
    spare = edit.main.temporary(f"{scale.name}.spare", _SCALAR)
    options = {name: getattr(scaling, name) for name in DYNAMIC_OPTIONS}
    options |= {"incr_ratio": float(scaling.incr_ratio), "decr_ratio": float(scaling.decr_ratio)}
    update = build.update_loss_scaling(spare.name, found.name, scale.name, good, bad, **options)
    return [build.fill(spare, 0.0, ROLE), update]
