"""Ops that spell out sizes or positions, written anew for one rank's shard."""

from .. import ops as table
from ..ir import AttrKind, DType, Mesh, Op, Role, Var, build
from ..ir.attrs import make_attr
from ..ir.edit import ProgramEdit
from ..ops import Trait

_LOOKUP_ATTRS = ("padding_idx", "is_sparse", "is_distributed", "remote_prefetch")


def localised(edit: ProgramEdit, mesh: Mesh, anchor: Op, op: Op) -> Op:
    """`op` is `anchor` with its operands renamed to the shards."""
    if (sharded_type := table.row_sharded_type(op.type)) is not None:
        return _embedding(op, sharded_type, edit.vars[op.inputs["W"][0]], mesh)
    if table.has(op, Trait.RESHAPES) and op.inputs.get("ShapeTensor"):
        return _reshape_by_tensors(edit, anchor, op)
    return op.with_attrs(table.local_attrs(op, edit.vars))


def _embedding(op: Op, sharded_type: str, shard: Var, mesh: Mesh) -> Op:
    """A shard of the rows gives zeros for the ids that it lacks."""
    axis = shard.mapping[0]
    if axis is None:
        return op
    group, rows = mesh.group(axis), shard.shape[0]
    starts = tuple((make_attr("start_index", i * rows, AttrKind.LONG),) for i in range(group.size))
    attrs = {name: attr for name, attr in op.attrs.items() if name not in _LOOKUP_ATTRS}
    attrs |= {"start_index": starts[0][0], "vocab_size": make_attr("vocab_size", rows * group.size, AttrKind.LONG)}
    swapped = op.replace(type=sharded_type, attrs=attrs)
    return swapped.placed(varies=(group, starts))


def _reshape_by_tensors(edit: ProgramEdit, anchor: Op, op: Op) -> Op:
    out = edit.vars[op.outputs["Out"][0]]
    tensors, shape = list(op.inputs["ShapeTensor"]), list(op.attr("shape"))
    for dim, axis in enumerate(out.mapping):
        if axis is not None:
            size = edit.temporary(f"{out.name}.size", Var("", DType.INT32, (1,)))
            fill = build.fill(size, out.shape[dim], anchor.role & ~Role.LOSS).with_attrs({"force_cpu": True})
            edit.before(anchor, [fill], f"the size of one shard along {axis}")
            tensors[dim], shape[dim] = size.name, out.shape[dim]
    return op.replace(inputs={**op.inputs, "ShapeTensor": tuple(tensors)}).with_attrs({"shape": tuple(shape)})
