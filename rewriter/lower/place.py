"""Place the collectives that the job's layouts call for.

Passes say what is split, shared and owned. The ops that follow from that are placed here, after the last pass, when
the computation is final. So no pass has to find or mend another's collectives, whatever their order.
"""

from dataclasses import dataclass, field

from meshpass import ops as table
from meshpass.analysis.step import Step, step_of
from meshpass.analysis.structure import check_structure
from meshpass.errors import MeshpassError
from meshpass.ir import Guard, Span
from meshpass.ir.edit import Edit
from meshpass.ir.job import Job
from meshpass.ir.mesh import BATCH_AXIS
from meshpass.lower.reduction import reduce_gradients
from meshpass.lower.role_vars import mend_role_vars
from meshpass.lower.startup import drawn_state, equalise
from meshpass.lower.update import Spans, Update


@dataclass(frozen=True)
class Placed:
    job: Job
    pieces: dict[str, Spans] = field(default_factory=dict)  # tensors that differ along these spans
    holders: dict[str, Guard] = field(default_factory=dict)  # state that only some ranks keep


def place_collectives(job: Job) -> Placed:
    _demand_used_mesh(job)
    step = step_of(job.main)
    edit = Edit(job, "lowering")
    blame = {job.mesh.span(axis): name for axis, name in job.split.items() if job.mesh.span(axis).size > 1}
    pieces = _pieces(job, step, blame)
    try:
        if job.replicas is not None and (span := job.mesh.span(BATCH_AXIS)) in blame:
            edit.on_behalf_of(job.replicas.pass_name)
            reduce_gradients(edit.main, step, span, job.replicas)
        if pieces:
            Update(edit.main, step, pieces, {}, blame).place()
        for span, name in blame.items():
            edit.on_behalf_of(name)
            state = [var for var in drawn_state(job.startup) if span not in pieces.get(var.name, ())]
            equalise(edit.startup, state, span, lambda var: None)
        if job.main.raw is None:
            mend_role_vars(edit.main, step)
        _note_limits(edit, job, bool(blame))
        placed = edit.apply()
        check_structure(job, placed)
    except MeshpassError as error:
        raise MeshpassError(f"{edit.main.pass_name}: {error}") from error
    return Placed(placed, pieces)


def _demand_used_mesh(job: Job) -> None:
    if job.annotated and not job.split:
        return
    for axis, size in job.mesh.sizes().items():
        if size > 1 and axis not in job.split:
            wanted = "data-parallel" if axis == BATCH_AXIS else "tensor-parallel"
            raise MeshpassError(f"no pass uses the mesh axis {axis}. Add -p {wanted}, or leave the axis out")


def _pieces(job: Job, step: Step, blame: dict[Span, str]) -> dict[str, Spans]:
    spans = {span.name: span for span in blame}
    batch = spans.pop(BATCH_AXIS, None)
    found = {
        name: split
        for name, var in (job.main.vars.items() if spans else ())
        if (split := frozenset(spans[axis] for axis in var.mapping or () if axis in spans))
    }
    if batch is not None and job.replicas is not None:
        for gradient in (gradient for gradient in step.gradients if gradient.parameter in job.replicas.local):
            state = gradient.optimizer.writes if gradient.optimizer else ()
            for name in (gradient.parameter, gradient.name, *state):
                found[name] = found.get(name, frozenset()) | {batch}
    return found


def _note_limits(edit: Edit, job: Job, several_ranks: bool) -> None:
    edit.on_behalf_of("startup")
    if not job.has_startup and (job.startup.ops or several_ranks):
        equal = " It cannot make the replicas equal: load the same weights on each." if several_ranks else ""
        edit.note(f"none was given, so the one written holds only the new state. Run it after your own.{equal}")
    for title, program in (("main", job.main), ("startup", job.startup)) if several_ranks else ():
        edit.on_behalf_of(title)
        for op in program.all_ops():
            if op.place.ring is None and (table.row(op.type).collective or op.type.endswith(("nccl_id", "comm_init"))):
                edit.note(f"{op.type} came with the file, and is the same on every rank. meshpass does not set it up")
