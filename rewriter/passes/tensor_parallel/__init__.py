"""Tensor parallelism: a choice of layouts. `partition` completes them, and shards main and startup."""

from dataclasses import dataclass, replace

from ...analysis.shapes import with_known_sizes
from ...analysis.step import step_of
from ...errors import MeshpassError
from ...ir import BATCH_AXIS
from ...ir.edit import Edit
from ...ir.job import Job
from ...ir.plan import ChosenLayouts
from ..base import Pass, option
from .choice import first_mappings
from .sequence import sequence_mappings


@dataclass(frozen=True)
class TensorParallel(Pass):
    """Split tensors along the mesh axes other than dp, and insert the collectives that this takes.

    It follows --shard, or the annotations in the file. With neither, it finds the pairs of column and row matmuls
    by dataflow, and prints them.
    """

    name = "tensor-parallel"
    takes_shards = True

    search: bool | None = option(None, "Search for pairs beside what --shard gives. By default, only without --shard")
    vocab: bool = option(False, "Split the embedding, the output layer and the cross entropy along the vocabulary")
    sequence: bool = option(False, "Split the norms, dropouts and residuals between the pairs along the sequence")

    def run(self, job: Job) -> Edit:
        named = job.plan.tensor_axes
        if not named:
            taken = " and ".join(filter(None, [BATCH_AXIS, job.plan.reserved_axis]))
            raise MeshpassError(f"the mesh has no axis other than {taken}. Give one, as in --mesh mp=2")
        if job.plan.split.keys() & named:
            raise MeshpassError("the program is partitioned already. Give the pass once")
        edit, step = Edit(job, self.name), step_of(with_known_sizes(job.main))
        edit.plan = replace(job.plan, split=job.plan.split | dict.fromkeys(named, self.name), annotated=True)
        axes = [axis for axis in named if job.mesh.group(axis).size > 1]
        mappings = first_mappings(edit, step, axes, search=self.search, vocab=self.vocab)
        if axes:
            if self.sequence:
                mappings |= sequence_mappings(job, step, mappings, job.mesh.group(axes[0]))
            edit.plan = replace(edit.plan, chosen=ChosenLayouts(self.name, mappings, gathers_again=self.sequence))
        else:
            edit.note(f"{named[0]} has one rank, so there is nothing to split")
        return edit
