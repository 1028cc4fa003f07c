"""Place the collectives that the job's layouts call for.

Passes say what is split, shared and owned. The ops that follow from that are placed here, after the last pass, when
the computation is final. So no pass has to find or mend another's collectives, whatever their order.
"""

from collections.abc import Iterable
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
from meshpass.lower.owners import choose_owners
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
        return _Placer(edit).result()
    except MeshpassError as error:
        raise MeshpassError(f"{edit.main.pass_name}: {error}") from error


class _Placer:
    """Each edit is signed by the pass whose declaration called for it."""

    def __init__(self, edit: Edit) -> None:
        self.edit, self.job, self.step = edit, edit.job, step_of(edit.job.main)
        spans = {self.job.mesh.span(axis): name for axis, name in self.job.split.items()}
        self.split_by = {span: name for span, name in spans.items() if span.size > 1}
        self.batch = next((span for span in self.split_by if span.name == BATCH_AXIS), None)
        self.pieces = _pieces(self.job, self.step, self.split_by)
        self.owners = choose_owners(self.job, self.step)

    def result(self) -> Placed:
        self._reduce_gradients()
        self._divide_update()
        self._share_parameters()
        self._start_equal()
        if self.job.main.raw is None:
            with suppress(MeshpassError):  # gradients that cannot be traced were not touched by any pass
                mend_role_vars(self.edit.main, self.step)
        _note_limits(self.edit, self.job, bool(self.split_by))
        self.edit.on_behalf_of("lowering")
        placed = self.edit.apply()
        check_structure(self.job, placed)
        return Placed(placed, self.pieces, self.owners.holders if self.owners else {})

    def _reduce_gradients(self) -> None:
        if self.batch is None:
            return
        replicas = self.job.replicas or Replicas(self.split_by[self.batch], _bucket_bytes(self.job))
        owners = self.owners if self.owners and self.owners.stage > 1 else None
        if owners is not None:
            replicas = replace(replicas, pass_name=owners.pass_name, bucket_bytes=_bucket_bytes(self.job))
        self.edit.on_behalf_of(replicas.pass_name)
        reduce_gradients(self.edit.main, self.step, self.batch, replicas, owners)

    def _divide_update(self) -> None:
        blame = dict(self.split_by)
        if self.owners is not None:
            self.edit.on_behalf_of(self.owners.pass_name)
            blame |= dict.fromkeys(self.owners.spans, self.owners.pass_name)
        if self.pieces or self.owners:
            Update(self.edit.main, self.step, self.pieces, self.owners, blame).place()

    def _share_parameters(self) -> None:
        if self.owners is None:
            return
        self.edit.on_behalf_of(self.owners.pass_name)
        share_updated(self.edit.main, self.step, self.owners, buffer_views(self.job.startup), _bucket_bytes(self.job))
        Lending(self.edit.main, self.step, self.owners).place()

    def _start_equal(self) -> None:
        """Owners make their own state, draws are made equal along each axis, and then owners hand out parameters."""
        startup, owners = self.edit.startup, self.owners
        makers = {} if owners is None else guard_initialisers(startup, owners)
        drawn = drawn_state(self.job.startup)
        for span, pass_name in self.split_by.items():
            self.edit.on_behalf_of(pass_name)
            state = [var for var in drawn if span not in self.pieces.get(var.name, ())]
            if owners is not None and span == self.batch:
                if owners.outer is not None:
                    equalise(startup, [var for var in state if var.name in makers], owners.outer, makers)
                state = [var for var in state if var.name not in makers]
            equalise(startup, state, span, makers)
        if owners is not None:
            self.edit.on_behalf_of(owners.pass_name)
            share_initial(startup, owners, [name for name in owners.shared if name in makers])


def _bucket_bytes(job: Job) -> int:
    """The size of the buckets that go to and from owners."""
    if job.ownership is not None and job.ownership.bucket_bytes is not None:
        return job.ownership.bucket_bytes
    return USUAL_BYTES if job.replicas is None else job.replicas.bucket_bytes


def _demand_used_mesh(job: Job) -> None:
    if job.annotated and not job.split:
        return
    for axis, size in job.mesh.sizes().items():
        if size > 1 and axis not in job.split:
            wanted = "data-parallel" if axis == BATCH_AXIS else "tensor-parallel"
            raise MeshpassError(f"no pass uses the mesh axis {axis}. Add -p {wanted}, or leave the axis out")


def _pieces(job: Job, step: Step, split_over: Iterable[Span]) -> dict[str, Spans]:
    spans = {span.name: span for span in split_over}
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
        for op_type in dict.fromkeys([op.type for op in program.all_ops() if op.place.ring is None]):
            if table.row(op_type).collective or op_type.endswith(("nccl_id", "comm_init")):
                edit.note(f"{op_type} came with the file, and is the same on every rank. meshpass does not set it up")
