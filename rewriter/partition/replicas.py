"""What the stages after the last pass share: the process groups, and who owns what."""

from functools import cached_property

from .. import ops as table
from ..analysis.step import step_of
from ..errors import MeshpassError
from ..ir.edit import Edit
from ..ir.job import Job
from ..ir.layout import Groups, Layout, axes_of
from ..ir.mesh import BATCH_AXIS, SLICE_AXIS
from ..ir.plan import BUCKET_BYTES
from ..ir.schedule import PIPELINE_AXIS
from ..ops import Trait
from .owners import Owners, choose_owners
from .reshard import Resharder


class ReplicaPartition:
    """Each edit is signed by the pass whose entry in the plan called for it."""

    def __init__(self, job: Job) -> None:
        _require_used_mesh(job)
        self.job, self.step, self.edit = job, step_of(job.main), Edit(job, "lowering")
        groups = {job.mesh.group(axis): name for axis, name in job.plan.split.items() if axis != job.plan.reserved_axis}
        self.split_by = {group: name for group, name in groups.items() if group.size > 1}
        self.batch = next((group for group in self.split_by if group.name == BATCH_AXIS), None)
        zero = job.plan.zero
        self._mesh = job.mesh.with_slices(zero.degree) if zero and zero.sliced else job.mesh
        self.slices = [self._mesh.group(SLICE_AXIS)] if SLICE_AXIS in self._mesh.axes else []

    @cached_property
    def owners(self) -> Owners | None:
        return choose_owners(self.job, self.step)

    @property
    def bucket_bytes(self) -> int:
        """The size of the buckets that go to and from owners."""
        zero, sync = self.job.plan.zero, self.job.plan.gradient_sync
        if zero is not None and zero.bucket_bytes is not None:
            return zero.bucket_bytes
        return BUCKET_BYTES if sync is None else sync.bucket_bytes

    def resharder(self, role: int, channel: int = 0) -> Resharder:
        return Resharder(self.edit.main, self._mesh, role, channel)

    def sharded_over(self, layout: Layout) -> Groups:
        """The groups whose ranks hold different shards of a value."""
        if not (layout.per_replica or any(layout.dims)):
            return frozenset()
        return frozenset(
            group
            for group in (*self.split_by, *self.slices)
            if (layout.per_replica if group == self.batch else group.name in axes_of(layout.dims))
        )


def assign_layouts(partition: ReplicaPartition) -> None:
    """Along dp: the state that only its owner keeps, and the tensors of which each replica has its own."""
    edit, sync = partition.edit, partition.job.plan.gradient_sync
    variables, layouts = edit.main.vars, {}
    if partition.owners is not None:
        layouts = {name: variables[name].layout.owned_by(owner) for name, owner in partition.owners.holders.items()}
    if partition.batch is not None and sync is not None and sync.local:
        for gradient in (gradient for gradient in partition.step.gradients if gradient.parameter in sync.local):
            for name in (gradient.parameter, gradient.name, *gradient.state):
                layouts[name] = variables[name].layout._replace(per_replica=True)
    for name, layout in layouts.items():
        edit.main.declare(variables[name].laid_out(layout))
        if (initial := edit.startup.vars.get(name)) is not None:
            edit.startup.declare(initial.laid_out(Layout(initial.layout.dims, *layout[1:])))


def note_limits(partition: ReplicaPartition) -> None:
    edit, job = partition.edit, partition.job
    edit.on_behalf_of("startup")
    if not job.has_startup and (job.startup.ops or partition.split_by):
        missing = "none was given, so the one written holds only the new state. Run it after your own."
        if partition.split_by or (job.plan.pipelining and job.plan.pipelining.tied):
            edit.warn(f"{missing} It cannot make the replicas equal: load the same weights on each.")
        else:
            edit.note(missing)
    if not partition.split_by:
        return
    for title, program in job.programs.items():
        edit.on_behalf_of(title)
        for op in {op.type: op for op in program.all_ops() if op.place.ring is None}.values():
            if table.row(op.type).collective or table.has(op, Trait.RING_SETUP):
                edit.warn(f"{op.type} came with the file, and is the same on every rank. meshpass does not set it up")


def _require_used_mesh(job: Job) -> None:
    if job.plan.annotated and not job.plan.split:
        return
    for axis, size in job.mesh.sizes().items():
        if size > 1 and axis not in job.plan.split:
            wanted = {BATCH_AXIS: "data-parallel", PIPELINE_AXIS: "pipeline"}.get(axis, "tensor-parallel")
            raise MeshpassError(f"no pass uses the mesh axis {axis}. Add -p {wanted}, or leave the axis out")
