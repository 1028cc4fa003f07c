"""Place the collectives that the job's layouts call for.

Passes say what is split, shared and owned. The ops that follow from that are placed here, after the last pass, when
the computation is final. So no pass has to find or mend another's collectives, whatever their order.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from meshpass import ops as table
from meshpass.analysis.step import Step, step_of
from meshpass.analysis.structure import check_structure
from meshpass.errors import MeshpassError
from meshpass.ir import Guard, Span
from meshpass.ir.edit import Edit
from meshpass.ir.job import Job, Replicas
from meshpass.ir.mesh import BATCH_AXIS
from meshpass.lower.buckets import USUAL_BYTES, buffer_views
from meshpass.lower.owned_startup import guard_initialisers, share_initial
from meshpass.lower.owners import Owners, choose_owners
from meshpass.lower.parameters import Lending, share_updated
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
    edit = Edit(job, "lowering")
    try:
        pieces, holders = _place(edit, job, step_of(job.main))
        placed = edit.apply()
        check_structure(job, placed)
    except MeshpassError as error:
        raise MeshpassError(f"{edit.main.pass_name}: {error}") from error
    return Placed(placed, pieces, holders)


def _place(edit: Edit, job: Job, step: Step) -> tuple[dict[str, Spans], dict[str, Guard]]:
    blame = {job.mesh.span(axis): name for axis, name in job.split.items() if job.mesh.span(axis).size > 1}
    spans, pieces = list(blame), _pieces(job, step, blame)
    owners, limit = _share_gradients(edit, job, step, blame)
    if owners is not None:
        blame |= dict.fromkeys(filter(None, (owners.group, owners.outer)), owners.pass_name)
    if pieces or owners:
        Update(edit.main, step, pieces, owners, blame).place()

    alone: dict[str, Guard] = {}  # what startup makes on the owner alone
    if owners is not None:
        edit.on_behalf_of(owners.pass_name)
        share_updated(edit.main, step, owners, buffer_views(job.startup), limit)
        Lending(edit.main, step, owners).place()
        alone = guard_initialisers(edit.startup, owners)
    for span in spans:
        edit.on_behalf_of(blame[span])
        state = [var for var in drawn_state(job.startup) if span not in pieces.get(var.name, ())]
        if owners is not None and span.name == BATCH_AXIS:
            if owners.outer is not None:
                equalise(edit.startup, [var for var in state if var.name in alone], owners.outer, alone)
            state = [var for var in state if var.name not in alone]
        equalise(edit.startup, state, span, alone)
    if owners is not None:
        edit.on_behalf_of(owners.pass_name)
        share_initial(edit.startup, owners, [name for name in owners.shared if name in alone])

    if job.main.raw is None:
        with suppress(MeshpassError):  # gradients that cannot be traced were not touched by any pass
            mend_role_vars(edit.main, step)
    _note_limits(edit, job, bool(spans))
    return pieces, owners.holders if owners else {}


def _share_gradients(edit: Edit, job: Job, step: Step, blame: dict[Span, str]) -> tuple[Owners | None, int]:
    """Returns the owners, if there are any, and the size of their buckets."""
    ownership = job.ownership
    if BATCH_AXIS not in job.split or (span := job.mesh.span(BATCH_AXIS)) not in blame:
        return None, 0
    given = ownership.bucket_bytes if ownership else None
    replicas = job.replicas or Replicas(blame[span], USUAL_BYTES if given is None else given)
    limit = replicas.bucket_bytes if given is None else given
    owners = choose_owners(job, step, ownership, replicas.local) if ownership and ownership.degree > 1 else None
    if ownership and owners and ownership.stage > 1:
        edit.on_behalf_of(ownership.pass_name)
        reduce_gradients(edit.main, step, span, replace(replicas, bucket_bytes=limit), owners)
    else:
        edit.on_behalf_of(replicas.pass_name)
        reduce_gradients(edit.main, step, span, replicas, None)
    return owners, limit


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
            for name in (gradient.parameter, gradient.name, *gradient.state):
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
