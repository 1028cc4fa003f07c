"""Ops that spell out sizes or positions, spelled anew for one rank's part."""

from meshpass import ops as table
from meshpass.ir import AttrKind, DType, Mesh, Op, Role, Var, build
from meshpass.ir.attrs import make_attr
from meshpass.ir.edit import ProgramEdit

_LOOKUP_ATTRS = ("padding_idx", "is_sparse", "is_distributed", "remote_prefetch")


def localised(edit: ProgramEdit, mesh: Mesh, anchor: Op, op: Op) -> Op:
    """`op` is `anchor` with its operands renamed to the parts."""
    if table.forward_type(op.type) == "lookup_table_v2":
        return _embedding(op, edit.vars[op.inputs["W"][0]], mesh)
    if op.type == "reshape2" and op.inputs.get("ShapeTensor"):
        return _reshape_by_tensors(edit, anchor, op)
    return op.with_attrs(table.local_attrs(op, edit.vars))


def _embedding(op: Op, part: Var, mesh: Mesh) -> Op:
    """A part of the rows gives zeros for the ids that it lacks."""
    axis = part.mapping[0] if part.mapping else None
    if axis is None:
        return op
    span, rows = mesh.span(axis), part.shape[0]
    starts = tuple((make_attr("start_index", i * rows, AttrKind.LONG),) for i in range(span.size))
    attrs = {name: attr for name, attr in op.attrs.items() if name not in _LOOKUP_ATTRS}
    attrs |= {"start_index": starts[0][0], "vocab_size": make_attr("vocab_size", rows * span.size, AttrKind.LONG)}
    swapped = op.replace(type=op.type.replace("lookup_table_v2", "c_embedding"), attrs=attrs)
    return swapped.placed(varies=(span, starts))


def _reshape_by_tensors(edit: ProgramEdit, anchor: Op, op: Op) -> Op:
    out = edit.vars[op.outputs["Out"][0]]
    tensors, shape = list(op.inputs["ShapeTensor"]), list(op.attr("shape"))
    for dim, axis in enumerate(out.mapping or ()):
        if axis is not None:
            size = edit.temporary(f"{out.name}.size", Var("", DType.INT32, (1,)))
            fill = build.fill(size, out.shape[dim], anchor.role & ~Role.LOSS).with_attrs({"force_cpu": True})
            edit.before(anchor, [fill], f"the size of one part along {axis}")
            tensors[dim], shape[dim] = size.name, out.shape[dim]
    return op.replace(inputs={**op.inputs, "ShapeTensor": tuple(tensors)}).with_attrs({"shape": tuple(shape)})
