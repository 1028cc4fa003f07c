"""Tensor parallelism: choose or take the mappings, complete them, and partition main and startup."""

from dataclasses import dataclass

from meshpass.analysis.open_sizes import with_known_sizes
from meshpass.analysis.propagation import Layout
from meshpass.analysis.step import step_of
from meshpass.errors import MeshpassError
from meshpass.ir.edit import Edit
from meshpass.ir.job import Job
from meshpass.ir.mesh import BATCH_AXIS
from meshpass.passes.base import Pass
from meshpass.passes.tensor_parallel.choice import first_mappings
from meshpass.passes.tensor_parallel.draws import agree_on_draws
from meshpass.passes.tensor_parallel.partition import Partition
from meshpass.passes.tensor_parallel.startup import slice_startup


@dataclass(frozen=True)
class TensorParallel(Pass):
    """Split tensors along the mesh axes other than dp, and insert the collectives that this takes.

    It follows --shard, or the annotations in the file. With neither, it finds the pairs of column and row matmuls
    by dataflow, and prints them.
    """

    name = "tensor-parallel"
    takes_shards = True

    def run(self, job: Job) -> Edit:
        named = [axis for axis in job.mesh.axes if axis != BATCH_AXIS]
        if not named:
            raise MeshpassError(f"the mesh has no axis other than {BATCH_AXIS}. Give one, as in --mesh mp=2")
        if job.split.keys() & named:
            raise MeshpassError("the program is partitioned already. Give the pass once")
        edit, step = Edit(job, self.name), step_of(with_known_sizes(job.main))
        edit.record(split=job.split | dict.fromkeys(named, self.name), annotated=True)
        axes = [axis for axis in named if job.mesh.span(axis).size > 1]
        given = first_mappings(edit, step, axes)
        if not axes:
            edit.note(f"{named[0]} has one rank, so there is nothing to split")
            return edit

        layout = Layout(step, job.mesh, given)
        for axis in axes:
            if not any(axis in mapping for mapping in layout.mappings.values()):
                raise MeshpassError(f"nothing is split along {axis}. Use it in a --shard, or leave it out of the mesh")
        Partition(edit.main, layout, job.mesh).run()
        slice_startup(edit, layout)
        agree_on_draws(edit, layout, [job.mesh.span(axis) for axis in axes])
        _note_whole_updates(edit, layout)
        return edit


def _note_whole_updates(edit: Edit, layout: Layout) -> None:
    gathering = [
        op
        for op in layout.step.optimizers
        if not layout.cuts.get(op) and any(any(layout.mappings[name]) for name in op.inputs["Param"])
    ]
    if gathering:
        edit.note(
            f"{gathering[0].type} needs whole tensors, so each update gathers the split parameters "
            f"({len(gathering)}), with their gradients and state"
        )
