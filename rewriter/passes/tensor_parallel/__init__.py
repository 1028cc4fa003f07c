"""Tensor parallelism: choose or take the mappings, complete them, and partition main and startup."""

from dataclasses import dataclass

from meshpass.analysis.layouts import whole
from meshpass.analysis.propagation import Layout
from meshpass.analysis.step import Step, step_of
from meshpass.errors import MeshpassError
from meshpass.ir import Mapping, VarKind
from meshpass.ir.edit import Edit
from meshpass.ir.job import Job, Shard
from meshpass.ir.mesh import BATCH_AXIS
from meshpass.passes.base import Pass
from meshpass.passes.shards import given_mappings
from meshpass.passes.tensor_parallel.draws import agree_on_draws
from meshpass.passes.tensor_parallel.pairs import find_pairs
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
        edit, step = Edit(job, self.name), step_of(job.main)
        edit.record(split=job.split | dict.fromkeys(named, self.name), annotated=True)
        axes = [axis for axis in named if job.mesh.span(axis).size > 1]
        given = _along(axes, given_mappings(job))
        if not axes:
            edit.note(f"{named[0]} has one rank, so there is nothing to split")
            return edit
        fixed = _must_stay_whole(job, step)
        if not job.shards and not any(map(any, given.values())):
            given = _choose(edit, step, axes[0], fixed)
        for name, why in fixed.items():
            if any(given.get(name, ())):
                edit.note(f"{name} stays whole, because {why}")
            given[name] = whole(step.vars[name])

        layout = Layout(step, job.mesh, given)
        for axis in axes:
            if not any(axis in mapping for mapping in layout.mappings.values()):
                raise MeshpassError(f"nothing is split along {axis}. Use it in a --shard, or leave it out of the mesh")
        Partition(edit.main, layout, job.mesh).run()
        slice_startup(edit, layout)
        agree_on_draws(edit, layout, [job.mesh.span(axis) for axis in axes])
        return edit


def _along(axes: list[str], given: dict[str, Mapping]) -> dict[str, Mapping]:
    for name, mapping in given.items():
        if BATCH_AXIS in mapping:
            raise MeshpassError(
                f"{name} is mapped to {BATCH_AXIS} on a dimension that is not the batch. "
                "Use another axis, or -p sharding to spread state over the replicas"
            )
    return {name: tuple(axis if axis in axes else None for axis in mapping) for name, mapping in given.items()}


def _must_stay_whole(job: Job, step: Step) -> dict[str, str]:
    """The variables that something outside the top block's ops relies on, and why."""
    found = {name: "it is not a dense tensor" for name, var in step.vars.items() if var.kind != VarKind.DENSE}
    for op in step.flow.ops:
        touched = step.flow.reads[op] + step.flow.writes[op]
        if op.blocks or op.type in ("feed", "fetch") or "ring_id" in op.attrs:
            found.update(dict.fromkeys(touched, f"{op.type} uses it"))
        for name in touched:
            if name in step.vars and not step.vars[name].persistable and not step.flow.writers(name):
                found[name] = "it is fed"
    for op in job.startup.ops:
        if op.type == "coalesce_tensor" or op.blocks:
            found.update(dict.fromkeys(op.reads + op.writes, f"{op.type} in startup uses it"))
    if step.loss is not None:
        found[step.loss] = "it is the loss"
    return {name: why for name, why in found.items() if name in step.vars}


def _choose(edit: Edit, step: Step, axis: str, fixed: dict[str, str]) -> dict[str, Mapping]:
    size = edit.job.mesh.span(axis).size
    pairs = find_pairs(step, size, fixed.keys())
    if not pairs:
        raise MeshpassError(
            f"found no pair of column and row matmuls that {axis}={size} divides, with only ops that can be split "
            "between them. Say what to split with --shard"
        )
    chosen: dict[str, Mapping] = {}
    for pair in pairs:
        sides = []
        for weights in (pair.columns, pair.rows):
            for name, split in weights.items():
                chosen[name] = tuple(axis if dim == split else None for dim in range(len(step.vars[name].shape)))
            sides.append(" ".join(str(Shard(name, chosen[name])) for name in weights))
        edit.note(f"by column {sides[0]}, then by row {sides[1]}")
    return chosen
