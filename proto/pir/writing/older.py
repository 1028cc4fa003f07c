"""Ops and settings that PIR lacks, spelled out in ProgramDesc ops that have a row."""

from collections.abc import Callable, Iterator
from typing import Any

from meshpass.errors import MeshpassError
from meshpass.ir import AttrKind, Op, Role, Shape, make_op
from meshpass.ir.attrs import make_attr

from .rows import ROWS
from .values import Bindings

Ops = Iterator[Op]  # each is written before the next is made
_BOUNDS = "starts", "ends", "strides"
_FORWARDS, _BACKWARDS = (0, 2**31 - 1, 1), (2**31 - 1, -1, -1)  # as Paddle 2.6 saves x[::1] and x[::-1]
_RENAMED = {
    "reshape": "reshape2",
    "transpose": "transpose2",
    "top_k": "top_k_v2",
    "fill_zeros_like": "fill_any_like",
}


def respelled(op: Op, bindings: Bindings) -> Ops:
    if op.type in _RENAMED:
        op = op.replace(type=_RENAMED[op.type])
    return _SPELLINGS[op.type](op, bindings) if op.type in _SPELLINGS else iter([op])


def has_translation(op_type: str) -> bool:
    return op_type in ROWS or op_type in _RENAMED or op_type in _SPELLINGS


def _without(op: Op, *names: str) -> Op:
    return op.replace(attrs={name: attr for name, attr in op.attrs.items() if name not in names})


def _shape(op: Op, slot: str, bindings: Bindings) -> Shape:
    return bindings.read(op.inputs[slot][0]).shape


def _before(op: Op, slot: str, bindings: Bindings, op_type: str, sizes: Shape, **attrs: Any) -> tuple[Op, Op]:
    """An op that prepares one of the inputs, and `op` reading its result."""
    (source,) = op.inputs[slot]
    name = bindings.temporary(bindings.read(source).dtype, sizes)
    first = make_op(op_type, {"X": source}, {"Out": name}, Role.FORWARD, **attrs)
    return first, op.replace(inputs=op.inputs | {slot: (name,)})


def _after(op: Op, bindings: Bindings, sizes: Shape, op_type: str, **attrs: Any) -> tuple[Op, Op]:
    """`op` writing a temporary of the given sizes, and an op that makes the output of it."""
    (target,) = op.outputs["Out"]
    name = bindings.temporary(bindings.declared(target).dtype, sizes)
    last = make_op(op_type, {"X": name}, {"Out": target}, Role.FORWARD, **attrs)
    return op.replace(outputs=op.outputs | {"Out": (name,)}), last


def _broadcasting(op: Op, bindings: Bindings) -> Ops:
    """`axis` says where the shorter shape starts in the longer. PIR aligns their ends."""
    (short, slot), (long, _) = sorted(((_shape(op, slot, bindings), slot) for slot in "XY"), key=lambda s: len(s[0]))
    axis, op = op.attr("axis", -1), _without(op, "axis")
    trailing = len(long) - len(short) - axis
    if axis != -1 and trailing and set(short) - {1}:
        if axis < 0 or trailing < 0:
            raise MeshpassError(f"axis={axis} for shapes of {len(short)} and {len(long)} dimensions")
        sizes = (1,) * axis + short + (1,) * trailing
        axes = (*range(axis), *range(axis + len(short), len(long)))
        widening, op = _before(op, slot, bindings, "unsqueeze2", sizes, axes=axes)
        yield widening
    yield op


def _keeping_one(op: Op, bindings: Bindings, is_scalar: bool) -> Ops:
    """Before Paddle 2.5, a result with no dimension left had the shape [1]. Later ops count on the declared one."""
    if is_scalar and bindings.declared(op.outputs["Out"][0]).shape == (1,):
        yield from _after(op, bindings, (), "reshape2", shape=(1,))
    else:
        yield op


def _reduction(op: Op, bindings: Bindings) -> Ops:
    """PIR reduces over all axes if none is listed."""
    if op.attr("reduce_all"):
        op = op.replace(attrs=_without(op, "reduce_all").attrs | {"dim": make_attr("dim", ())})
    if op.type != "reduce_sum" and op.attr("out_dtype", -1) < 0:
        op = _without(op, "out_dtype")
    if op.type == "frobenius_norm":
        op = op.with_attrs({"reduce_all": not op.attr("dim")})
    is_whole = len(op.attr("dim", (0,))) in (0, len(_shape(op, "X", bindings)))
    return _keeping_one(op, bindings, is_whole and not op.attr("keep_dim"))


def _slice(op: Op, bindings: Bindings) -> Ops:
    return _keeping_one(op, bindings, len(op.attr("decrease_axis", ())) == len(_shape(op, "Input", bindings)))


def _strided_slice(op: Op, bindings: Bindings) -> Ops:
    bounds = [*zip(*(op.attr(name, ()) for name in _BOUNDS))]
    if _BACKWARDS in bounds and op.reads == op.inputs["Input"]:
        axes = [axis for axis, each in zip(op.attr("axes"), bounds) if each == _BACKWARDS]
        flipping, op = _before(op, "Input", bindings, "flip", _shape(op, "Input", bindings), axis=axes)
        yield flipping
        bounds = [_FORWARDS if each == _BACKWARDS else each for each in bounds]
        op = op.with_attrs(dict(zip(_BOUNDS, zip(*bounds))))
    if any(stride < 0 and end < 0 for _, end, stride in bounds):
        raise MeshpassError("a negative step and an open or negative end, which Paddle's versions read differently")
    if not (dropped := op.attr("decrease_axis")):
        yield op
        return
    sizes = [*bindings.declared(op.outputs["Out"][0]).shape]
    if len(sizes) + len(dropped) == len(_shape(op, "Input", bindings)):
        for axis in sorted(dropped):
            sizes.insert(axis, 1)
        yield from _after(_without(op, "decrease_axis"), bindings, tuple(sizes), "squeeze2", axes=dropped)
    else:
        yield from _after(_without(op, "decrease_axis"), bindings, (1,) * len(dropped), "reshape2", shape=(1,))


def _mul(op: Op, bindings: Bindings) -> Ops:
    """It flattens the end of X and the start of Y, and multiplies them."""
    x, y = (_shape(op, slot, bindings) for slot in "XY")
    kept, merged = op.attr("x_num_col_dims", 1), op.attr("y_num_col_dims", 1)
    if len(y) != 2 or merged != 1 or not 0 < kept < len(x):
        raise MeshpassError("a Y that is no matrix, or an X of too few dimensions")
    op = _without(op, "x_num_col_dims", "y_num_col_dims").replace(type="matmul_v2")
    if len(x) > kept + 1:
        sizes, axes = (*x[:kept], y[0]), {"start_axis": kept, "stop_axis": len(x) - 1}
        flattening, op = _before(op, "X", bindings, "flatten_contiguous_range", sizes, **axes)
        yield flattening
    yield op


def _matmul(op: Op, bindings: Bindings) -> Ops:
    """The first version scales its result, and can transpose a vector."""
    flags = {"trans_x": bool(op.attr("transpose_X")), "trans_y": bool(op.attr("transpose_Y"))}
    vectors = [len(_shape(op, slot, bindings)) == 1 for slot in "XY"]
    if any(vector and flag for vector, flag in zip(vectors, flags.values())) or op.attr("head_number", 1) != 1:
        raise MeshpassError("a transposed vector, or several heads")
    alpha, sizes = op.attr("alpha", 1.0), bindings.declared(op.outputs["Out"][0]).shape
    op = _without(op, "transpose_X", "transpose_Y", "alpha", "head_number").replace(type="matmul_v2").with_attrs(flags)
    op, *scaling = (op,) if alpha == 1 else _after(op, bindings, sizes, "scale", scale=alpha)
    yield from _keeping_one(op, bindings, all(vectors))
    yield from scaling


def _mv(op: Op, bindings: Bindings) -> Ops:
    yield op.replace(type="matmul_v2", inputs={"X": op.inputs["X"], "Y": op.inputs["Vec"]})


def _sync_batch_norm(op: Op, bindings: Bindings) -> Ops:
    if not op.attr("is_test") or op.attr("trainable_statistics"):
        raise MeshpassError("statistics of the batch")
    yield op.replace(type="batch_norm")


def _share_data(op: Op, bindings: Bindings) -> Ops:
    """Paddle 3 would reuse the shared memory for later results, so the tensor is copied."""
    if any(bindings.writers[name] > 1 for name in op.reads + op.writes):
        raise MeshpassError("a tensor that is also changed in place")
    yield op.replace(type="assign")


def _exponential(op: Op, bindings: Bindings) -> Ops:
    """PIR has it only in place, so it works on a copy."""
    yield make_op("assign", op.inputs, op.outputs, Role.FORWARD)
    yield op.replace(inputs={"X": op.outputs["Out"]})


def _flatten(op: Op, bindings: Bindings) -> Ops:
    """It gives a matrix, with the dimensions before `axis` as its rows."""
    x, axis = _shape(op, "X", bindings), op.attr("axis", 1)
    if not 0 < axis < len(x):
        raise MeshpassError(f"axis={axis}")
    op = _without(op, "axis").replace(type="flatten_contiguous_range")
    if axis > 1:
        rows, op = _before(op, "X", bindings, op.type, (-1, *x[axis:]), start_axis=0, stop_axis=axis - 1)
        yield rows
    yield op.with_attrs({"start_axis": 1, "stop_axis": len(x) - axis})


def _lookup_table(op: Op, bindings: Bindings) -> Ops:
    """The first version's ids end in a dimension of 1."""
    yield from _before(
        op.replace(type="lookup_table_v2"), "Ids", bindings, "squeeze2", _shape(op, "Ids", bindings)[:-1], axes=(-1,)
    )


def _interpolation(op: Op, bindings: Bindings) -> Ops:
    """The first version samples by the ratio of the sizes, and the second by `scale`, which may have been rounded."""
    is_sized = op.inputs.get("OutSize") or op.inputs.get("SizeTensor")
    scale = 0.0 if is_sized else op.attr("scale", 0.0)
    if op.inputs.get("Scale") or (scale > 0 and scale % 1 and not op.attr("align_corners", True)):
        raise MeshpassError("a scale that is computed or is no whole number")
    scales = (scale,) * (len(_shape(op, "X", bindings)) - 2) if scale > 0 else ()
    yield op.replace(type=f"{op.type}_v2", attrs=op.attrs | {"scale": make_attr("scale", scales, AttrKind.FLOATS)})


_SPELLINGS: dict[str, Callable[[Op, Bindings], Ops]] = {
    **{op_type: _broadcasting for op_type, rows in ROWS.items() if any("axis" in row.fixed for row in rows.values())},
    **{
        op_type: _reduction
        for op_type, rows in ROWS.items()
        if any(rule.name == "keep_dim" for row in rows.values() for rule in row.attrs.values())
    },
    **dict.fromkeys(("mean", "size"), lambda op, bindings: _keeping_one(op, bindings, True)),
    **dict.fromkeys(("bilinear_interp", "nearest_interp"), _interpolation),
    "flatten2": _flatten,
    "slice": _slice,
    "strided_slice": _strided_slice,
    "share_data": _share_data,
    "sync_batch_norm": _sync_batch_norm,
    "exponential": _exponential,
    "mv": _mv,
    "mul": _mul,
    "matmul": _matmul,
    "lookup_table": _lookup_table,
}
