"""Gradients in fp32 from the moment that they are complete."""

from dataclasses import dataclass

from .. import ops as table
from ..analysis.phases import Phase
from ..analysis.requirements import require_dense, require_one_update
from ..analysis.step import Gradient, Step, step_of
from ..errors import MeshpassError
from ..ir import HALF, DType, Op, Role, build
from ..ir.attrs import MASTER_OF
from ..ir.edit import Edit, ProgramEdit
from ..ir.job import Job
from ..ops import Trait
from .base import Pass

_REASON = "reduce, clip and apply the gradient in float32"


@dataclass(frozen=True)
class MasterGrad(Pass):
    """Turn half-precision gradients into fp32 before they are reduced, clipped or applied."""

    name = "master-grad"

    def run(self, job: Job) -> Edit:
        step = step_of(job.main)
        require_one_update(step)
        require_dense(step)
        if not any(var.dtype in HALF for var in job.main.all_vars()):
            raise MeshpassError("the program has no half-precision gradient. Put -p amp before this pass")
        edit = Edit(job, self.name)
        renames: dict[str, str] = {}
        halves = [gradient for gradient in step.gradients if step.vars[gradient.name].dtype in HALF]
        for gradient in halves:
            half, late = step.vars[gradient.name], step.late_cast(gradient)
            if late is None:
                wide = edit.main.temporary(f"{half.name}.float32", half, dtype=DType.FLOAT32)
                renames[half.name] = wide.name
            else:
                wide = step.vars[late.writes[0]]
                edit.main.remove(late, "the gradient is cast as soon as it is complete")
            edit.main.after(gradient.writer, [build.cast(half, wide, Role.BACKWARD)], _REASON)
        for gradient in step.gradients:
            if (narrowing := _narrowing(step, gradient)) is not None:
                renames[narrowing.writes[0]] = gradient.name
                edit.main.remove(narrowing, "the update takes the float32 gradient as it is")
        if renames or any(step.vars[name].dtype in HALF for op in step.optimizers for name in op.inputs["Grad"]):
            _widen_update(edit.main, step, renames)
        elif not halves:
            edit.note("every gradient is fp32 already, so there is nothing to do")
        return edit


def _narrowing(step: Step, gradient: Gradient) -> Op | None:
    """The cast that hands an fp32 gradient to a half update, if nothing after it reads the fp32 value."""
    op = step.flow.readers(gradient.name)[-1]
    is_cast = table.has(op, Trait.CASTS) and step.phase[op] is Phase.UPDATE
    if not is_cast or step.vars[gradient.name].dtype != DType.FLOAT32:
        return None
    narrowed = step.vars[op.writes[0]]
    return op if narrowed.dtype in HALF and not narrowed.persistable else None


def _widen_update(edit: ProgramEdit, step: Step, renames: dict[str, str]) -> None:
    """For a model that is half by itself: the whole update goes to fp32, and works on the optimizer's masters."""
    for op in step.optimizers:
        for parameter, master in zip(op.inputs["Param"], op.inputs.get("MasterParam", ())):
            renames[parameter] = master
            edit.declare(step.vars[master].with_attrs({MASTER_OF: parameter}))
            refresh = build.cast(step.vars[master], step.vars[parameter], Role.OPTIMIZE)
            edit.after(step.flow.writers(parameter)[-1], [refresh], "refresh the half parameter from its master")
    for op in step.update:
        operands = step.flow.reads[op] + step.flow.writes[op]
        halves = [name for name in operands if name in step.vars and step.vars[name].dtype in HALF]
        if not halves or op in edit.removed or (op.origin is not None and _refreshes(op, step)):
            continue
        for name in halves:
            if op.blocks or (name not in renames and step.vars[name].persistable):
                raise MeshpassError(
                    f"{op} keeps {name} in half, with no fp32 master. Save it with multi_precision=True"
                )
            if name not in renames and {step.phase[writer] for writer in step.flow.writers(name)} != {Phase.UPDATE}:
                raise MeshpassError(f"{op} reads {name}, which is half and is no gradient. Cast it to float32 first")
            if name not in renames and name in op.writes:
                edit.declare(step.vars[name].replace(dtype=DType.FLOAT32))
        edit.change(op, _in_float32(op).renamed(renames, renames), _REASON)


def _refreshes(op: Op, step: Step) -> bool:
    return table.has(op, Trait.CASTS) and step.vars[op.reads[0]].attr(MASTER_OF) == op.writes[0]


def _in_float32(op: Op) -> Op:
    if not op.inputs.get("MasterParam"):
        return table.with_float32_attrs(op)
    plain = op.replace(inputs={**op.inputs, "MasterParam": ()}, outputs={**op.outputs, "MasterParamOut": ()})
    return plain.with_attrs({"multi_precision": False})
