"""Ops that spell out sizes or positions, written anew for one rank's shard."""

import math
from fractions import Fraction

from .. import ops as table
from ..analysis.step import Step
from ..ir import AttrKind, DType, Mesh, Op, Role, Var, build
from ..ir.attrs import make_attr
from ..ir.edit import ProgramEdit
from ..ir.layout import axes_of
from ..ops import Trait
from .op_builder import OpBuilder

_LOOKUP_ATTRS = ("padding_idx", "is_sparse", "is_distributed", "remote_prefetch")


def localised(edit: ProgramEdit, mesh: Mesh, anchor: Op, op: Op) -> Op:
    """`op` is `anchor` with its operands renamed to the shards."""
    if (sharded_type := table.row_sharded_type(op.type)) is not None:
        return _embedding(edit, mesh, anchor, op, sharded_type)
    if op.inputs.get(slot := table.row(op.type).size_list or ""):
        return _sized_by_tensors(edit, anchor, op, slot)
    if source := op.input("Input"):
        op = table.with_scaled_bounds(op, [Fraction(1, count) for count in _shard_counts(edit.vars[source], mesh)])
    return op.with_attrs(table.local_attrs(op, edit.vars))


def measure_whole(edit: ProgramEdit, mesh: Mesh, step: Step, op: Op) -> None:
    """An op that gives sizes reads the shard. Those of the whole tensor follow from that with no traffic."""
    if not (op.reads and op.writes and edit.vars.keys() >= {*op.reads, *op.writes}):
        return
    counts, result = _shard_counts(edit.vars[op.reads[0]], mesh), edit.vars[op.writes[0]]
    counts = counts if result.elements() == len(counts) else [math.prod(counts)]
    if max(counts, default=1) == 1 or _are_dropped(step, result.name, counts):
        return
    role, reason = op.role & ~Role.LOSS, "the sizes of the whole tensor"
    local = edit.temporary(f"{result.name}.local", result)
    shards = edit.temporary(f"{result.name}.shards", Var("", result.dtype, result.shape))
    each = [edit.temporary(f"{result.name}.count", shards, shape=(1,)) for _ in counts] if counts[1:] else [shards]
    ops = [build.fill(var, count, role, on_cpu=True) for var, count in zip(each, counts)]
    ops += [build.concat([var.name for var in each], shards.name, 0, role)] if counts[1:] else []
    edit.change(op, op.renamed({}, {result.name: local.name}), "measures one shard")
    edit.after(op, [*ops, build.multiply(local.name, shards.name, result.name, role)], reason)


def _are_dropped(step: Step, sizes: str, counts: list[int]) -> bool:
    """Whether readers only pick sizes that no axis shards. A traced model mostly asks for the batch's."""
    marks = {sizes: tuple(counts)}
    for reader in step.flow.readers(sizes):
        picked = table.output_numbers(reader, step.vars, marks) if table.has(reader, Trait.REARRANGES) else {}
        if {count for counts in picked.values() for count in counts} != {1}:
            return False
    return True


def _shard_counts(var: Var, mesh: Mesh) -> list[int]:
    return [mesh.group(axis).size if axis else 1 for axis in axes_of(var.mapping)]


def _embedding(edit: ProgramEdit, mesh: Mesh, anchor: Op, op: Op, sharded_type: str) -> Op:
    """A shard of the rows gives zeros for the ids that it lacks."""
    shard = edit.vars[op.inputs["W"][0]]
    axis = axes_of(shard.mapping)[0]
    if axis is None:
        return op
    group, rows = mesh.group(axis), shard.shape[0]
    words = rows * group.size
    if (padding := op.attr("padding_idx", -1)) != -1:  # this op type has no padding row, so no shard may know that id
        op = op.replace(inputs={**op.inputs, "Ids": (_with_id_replaced(edit, anchor, op, padding, words),)})
        words += 1
    starts = tuple((make_attr("start_index", i * rows, AttrKind.LONG),) for i in range(group.size))
    attrs = {name: attr for name, attr in op.attrs.items() if name not in _LOOKUP_ATTRS}
    attrs |= {"start_index": starts[0][0], "vocab_size": make_attr("vocab_size", words, AttrKind.LONG)}
    return op.replace(type=sharded_type, attrs=attrs).placed(varies=(group, starts))


def _with_id_replaced(edit: ProgramEdit, anchor: Op, op: Op, old: int, new: int) -> str:
    ids = edit.vars[op.inputs["Ids"][0]]
    ops = OpBuilder(edit, Var("", ids.dtype, (1,)), anchor.role & ~Role.LOSS)
    is_old = ops.binary(build.equal, f"{ids.name}.is_padding", ids, ops.constant(old), DType.BOOL)
    shift = ops.binary(build.multiply, f"{ids.name}.shift", ops.cast(is_old, ids.dtype), ops.constant(new - old))
    shifted = ops.binary(build.add, f"{ids.name}.unpadded", ids, shift)
    edit.before(anchor, ops.take(), "the padding id lies in no shard")
    return shifted.name


def _sized_by_tensors(edit: ProgramEdit, anchor: Op, op: Op, slot: str) -> Op:
    out = edit.vars[op.output("Out") or op.inputs["Out" + table.GRAD][0]]
    tensors, shape = list(op.inputs[slot]), list(op.attr("shape"))
    for dim, axis in enumerate(axes_of(out.mapping)):
        if axis is not None:
            size = edit.temporary(f"{out.name}.size", Var("", edit.vars[tensors[dim]].dtype, (1,)))
            fill = build.fill(size, out.shape[dim], anchor.role & ~Role.LOSS).with_attrs({"force_cpu": True})
            edit.before(anchor, [fill], f"the size of one shard along {axis}")
            tensors[dim], shape[dim] = size.name, out.shape[dim]
    return op.replace(inputs={**op.inputs, slot: tuple(tensors)}).with_attrs({"shape": tuple(shape)})
