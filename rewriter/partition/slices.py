"""ZeRO for a tensor that is too large for one owner: each replica keeps and updates a slice of it.

That is a choice of layouts, so the stages that shard a model do the work, on the update alone.
"""

import math
from collections import Counter
from dataclasses import replace

from ..analysis.layouts import split_on, whole
from ..analysis.phases import Phase
from ..analysis.propagation import Propagation
from ..analysis.step import Gradient, Step, step_of
from ..ir import Layout, Op, Role, Var
from ..ir.edit import Edit
from ..ir.job import Job
from ..ir.mesh import SLICE_AXIS
from ..ir.plan import Zero
from .buckets import buffer_views
from .gradients import in_accumulators_dtype
from .model import ModelPartition
from .owners import balance, kept_state, state_bytes, tied_state
from .reshard import Resharder
from .ties import Ties

LARGE_BYTES = 2**20
_MOST_IMBALANCE = 1.02  # of the fullest owner, over the mean


def slicing(job: Job) -> ModelPartition | None:
    """None unless there is something to slice."""
    zero = job.plan.zero
    if zero is None or zero.degree == 1:
        return None
    step = step_of(job.main)
    if not any(var.persistable and var.nbytes() > LARGE_BYTES for var in step.vars.values()):
        return None
    kept = kept_state(job, step)
    dims = _choose(job, step, zero, kept)
    if not dims:
        return None
    outside = (op for op in step.flow.ops if step.phase[op] is not Phase.UPDATE or op.blocks)
    used = {name for op in outside for name in step.flow.reads[op] + step.flow.writes[op]}
    given = {name: whole(step.vars[name]) for name in step.vars.keys() & used}
    scattered = {gradient.parameter: gradient.name for gradient in step.gradients if is_scattered(zero, gradient)}
    for parameter, dim in dims.items():
        shape = step.vars[parameter].shape
        mapping = split_on(step.vars[parameter], dim, SLICE_AXIS)
        names = [*kept[parameter], scattered.get(parameter)]
        given |= {name: mapping for name in names if name and step.vars[name].shape == shape}
    edit, mesh = Edit(job, zero.pass_name), job.mesh.with_slices(zero.degree)
    edit.plan = replace(job.plan, zero=zero._replace(sliced=frozenset(dims)))
    more = f" and {len(dims) - 1} more large tensors are" if len(dims) > 1 else " is"
    edit.note(f"{next(iter(dims))}{more} sliced across the owners, to keep them balanced")
    return ModelPartition(edit, mesh, Propagation(step, mesh, given, update_alone=True), on_top=True)


def is_scattered(zero: Zero, gradient: Gradient) -> bool:
    """Whether a rank gets only its slice of the gradient, if the parameter is sliced."""
    return zero.stage > 1 and (zero.owner_accumulates or not gradient.accumulated)


def _choose(job: Job, step: Step, zero: Zero, kept: dict[str, list[str]]) -> dict[str, int]:
    """The largest tensors, until owners can share the rest evenly. Gives the dimension of each."""
    sizes, views, dims = state_bytes(step, kept), buffer_views(job.startup), {}
    gradients = {gradient.parameter: gradient for gradient in step.gradients}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        var, gradient = step.vars[name], gradients.get(name)
        free = [dim for dim, size in enumerate(var.shape) if size % zero.degree == 0 and not var.mapping[dim]]
        is_large = step.vars[gradient.master if gradient else name].nbytes() > LARGE_BYTES
        is_plain = gradient is None or (not gradient.writer.blocks and step.vars[gradient.name].shape == var.shape)
        if free and is_large and is_plain and views.isdisjoint([name, *kept[name]]):
            dims[name] = free[0]
    mean = sum(sizes.values()) / zero.degree
    tied = tied_state(job)
    for least in (math.inf, *dict.fromkeys(map(sizes.__getitem__, dims))):  # tensors of one size go together
        chosen = {name: dim for name, dim in dims.items() if sizes[name] >= least or name in tied}
        loads, rest = Counter[int](), {name: size for name, size in sizes.items() if name not in chosen}
        for name, position in balance(rest, zero.degree, tied).items():
            loads[position] += sizes[name]
        slices = sum(map(sizes.__getitem__, chosen)) / zero.degree
        if slices + max(loads.values(), default=0) <= _MOST_IMBALANCE * mean:
            return chosen
    return dims


def scatter_gradients(partition: ModelPartition) -> None:
    """The backward pass leaves a whole gradient of one replica's share. Each rank gets its slice of the sum."""
    edit, step, zero = partition.edit.main, partition.step, partition.edit.plan.zero
    assert zero is not None
    resharder, ties = Resharder(edit, partition.mesh, Role.BACKWARD), Ties(step)
    for gradient in step.gradients:
        if gradient.parameter not in zero.sliced or not is_scattered(zero, gradient):
            continue
        writer, shard = gradient.writer, edit.vars[gradient.name]
        if gradient.accumulated:
            own = in_accumulators_dtype(edit, gradient)
            shard = edit.temporary(f"{own.name}.slice", shard)
            edit.change(writer, edit.current(writer).renamed({own.name: shard.name}, {}), None)
        else:
            own = edit.temporary(f"{gradient.name}.partial", partition.whole(gradient.name))
            for op in _users(step, gradient.name):
                renames = {gradient.name: own.name}
                edit.change(op, edit.current(op).renamed(renames, renames), "works on this replica's whole gradient")
        ops, _ = resharder.copy(_partial(own, partition), shard.mapping, gradient.name, into=shard)
        (edit.before if gradient.accumulated else edit.after)(writer, ops, "each rank gets its slice of the sum")
        edit.after(writer, ties.after(writer, shard.name), "the backward pass waits for this reduction")


def _users(step: Step, name: str) -> list[Op]:
    ops = dict.fromkeys(step.flow.writers(name) + step.flow.readers(name))
    return [op for op in ops if step.phase[op] is not Phase.UPDATE]


def _partial(var: Var, partition: ModelPartition) -> Var:
    return var.laid_out(Layout(var.mapping, frozenset([partition.mesh.group(SLICE_AXIS)])))
