"""The ops that passes insert. Outside the op table and the kernels, only this module spells op types."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from .attrs import AttrKind, make_attr
from .layout import Reduction
from .mesh import ProcessGroup, RankMask
from .op import Op, Placement, Role, make_op
from .variable import DType, Var, VarKind

SEED = Var("", DType.INT32, (1,))
HOLDERS: dict[int, str] = {VarKind.FEED_MINIBATCH: "feed", VarKind.FETCH_LIST: "fetch"}  # the names that Paddle expects
LISTED_DTYPES: dict[int | None, dict[str, AttrKind]] = {  # with the attributes that list such a tensor's values
    DType.FLOAT32: {"fp32_values": AttrKind.FLOATS},
    DType.FLOAT64: {"fp64_values": AttrKind.FLOAT64S, "values": AttrKind.SCALARS},  # for Paddle 2.6 first, then 3
    DType.INT32: {"int32_values": AttrKind.INTS},
    DType.INT64: {"int64_values": AttrKind.LONGS},
    DType.BOOL: {"bool_values": AttrKind.INTS},
}


def fill(var: Var, value: float, role: int, *, on_cpu: bool = False) -> Op:
    return make_op(
        "fill_constant",
        {},
        {"Out": var.name},
        role,
        dtype=var.dtype,
        shape=make_attr("shape", var.shape, AttrKind.LONGS),
        value=float(value),
        str_value=repr(value),
        force_cpu=on_cpu,
    )


def fill_uniform(var: Var, low: float, high: float, role: int) -> Op:
    shape = make_attr("shape", var.shape, AttrKind.LONGS)
    return make_op(
        "uniform_random", {}, {"Out": var.name}, role, dtype=var.dtype, shape=shape, min=low, max=high, seed=0
    )


def fill_listed(var: Var, values: Sequence[float], role: int) -> Op:
    """The variable has one of `LISTED_DTYPES`."""
    lists = {name: make_attr(name, values, kind) for name, kind in LISTED_DTYPES[var.dtype].items()}
    return make_op("assign_value", {}, {"Out": var.name}, role, dtype=var.dtype, shape=var.shape, **lists)


def empty(var: Var, role: int) -> Op:
    shape = make_attr("shape", var.shape, AttrKind.LONGS)
    return make_op("empty", {}, {"Out": var.name}, role, dtype=var.dtype, shape=shape)


def empty_of_shape(var: Var, sizes: str, role: int) -> Op:
    return empty(var.replace(shape=()), role).replace(inputs={"ShapeTensor": (sizes,)})


def shape(source: str, target: str, role: int) -> Op:
    return make_op("shape", {"Input": source}, {"Out": target}, role)


def cast(source: Var, target: Var, role: int) -> Op:
    return make_op(
        "cast", {"X": source.name}, {"Out": target.name}, role, in_dtype=source.dtype, out_dtype=target.dtype
    )


def scale(name: str, factor: float, role: int) -> Op:
    return make_op("scale", {"X": name}, {"Out": name}, role, scale=factor, bias=0.0, bias_after_scale=True)


def _unary(op_type: str, source: str | Sequence[str], target: str, role: int) -> Op:
    return make_op(op_type, {"X": source}, {"Out": target}, role)


def _binary(op_type: str, left: str, right: str, target: str, role: int) -> Op:
    return make_op(op_type, {"X": left, "Y": right}, {"Out": target}, role, axis=-1)


def _logical(op_type: str, left: str, right: str, target: str, role: int) -> Op:
    return make_op(op_type, {"X": left, "Y": right}, {"Out": target}, role)


exp, log = partial(_unary, "exp"), partial(_unary, "log")
assign, add_n, sqrt, squared_norm, is_finite, logical_not = (
    partial(_unary, op_type) for op_type in ("assign", "sum", "sqrt", "squared_l2_norm", "isfinite_v2", "logical_not")
)
add, subtract, multiply, divide, maximum, remainder = (
    partial(_binary, f"elementwise_{name}") for name in ("add", "sub", "mul", "div", "max", "mod")
)
equal, not_equal = partial(_binary, "equal"), partial(_binary, "not_equal")
logical_and, logical_or = partial(_logical, "logical_and"), partial(_logical, "logical_or")


def _along_last(op_type: str, source: str, target: str, role: int) -> Op:
    return make_op(op_type, {"X": source}, {"Out": target}, role, dim=(-1,), keep_dim=True, reduce_all=False)


sum_along_last, max_along_last = partial(_along_last, "reduce_sum"), partial(_along_last, "reduce_max")


def zeros_like(source: str, target: str, role: int) -> Op:
    return make_op("fill_any_like", {"X": source}, {"Out": target}, role, value=0.0, dtype=-1)


def count_up(start: str, end: str, step: str, target: str, role: int) -> Op:
    return make_op("range", {"Start": start, "End": end, "Step": step}, {"Out": target}, role)


def fill_by_position(var: Var, values: Sequence[int], group: ProcessGroup, role: int) -> Op:
    """Each rank of the group fills in the value at its own position."""
    ops = [fill(var, value, role, on_cpu=True) for value in values]
    return ops[0].placed(varies=(group, tuple((op.attrs["value"], op.attrs["str_value"]) for op in ops)))


def sum_elements(source: str, target: str, role: int) -> Op:
    """The result has no dimensions."""
    return make_op("reduce_sum", {"X": source}, {"Out": target}, role, dim=(0,), keep_dim=False, reduce_all=True)


def where(condition: str, chosen: str, otherwise: str, target: str, role: int) -> Op:
    return make_op("where", {"Condition": condition, "X": chosen, "Y": otherwise}, {"Out": target}, role)


def multiply_gradient(left: str, right: str, incoming: str, target: str) -> Op:
    """The gradient of `multiply` by its left operand."""
    inputs = {"X": left, "Y": right, "Out@GRAD": incoming}
    return make_op("elementwise_mul_grad", inputs, {"X@GRAD": target}, Role.BACKWARD, axis=-1)


def reshape(source: str, target: Var, role: int) -> Op:
    shape = make_attr("shape", target.shape, AttrKind.INTS)
    return make_op("reshape", {"X": source}, {"Out": target.name}, role, shape=shape)


def increment(name: str, role: int) -> Op:
    """On the host, so that a GPU need not be waited for."""
    return make_op("increment", {"X": name}, {"Out": name}, role, step=1.0, op_device="cpu")


def split(source: str, targets: Sequence[str], role: int, dim: int = 0) -> Op:
    return make_op("split", {"X": source}, {"Out": targets}, role, axis=dim, num=len(targets), sections=())


def split_sections(source: str, targets: Sequence[Var], dim: int, role: int) -> Op:
    names, sections = [var.name for var in targets], [var.shape[dim] for var in targets]
    return make_op("split", {"X": source}, {"Out": names}, role, axis=dim, num=0, sections=sections)


def concat(sources: Sequence[str], target: str, dim: int, role: int) -> Op:
    return make_op("concat", {"X": sources}, {"Out": target}, role, axis=dim)


def own_slice(source: str, target: Var, dim: int, group: ProcessGroup, role: int, start: int = 0) -> Op:
    """Each rank of the group takes the slice at its own position, counted from `start`."""
    edges = [start + position * target.shape[dim] for position in range(group.size + 1)]
    bounds = tuple((make_attr("starts", (low,)), make_attr("ends", (high,))) for low, high in pairwise(edges))
    starts, ends = bounds[0]
    settings = {"axes": (dim,), "starts": starts, "ends": ends, "infer_flags": (1,), "decrease_axis": ()}
    return make_op("slice", {"Input": source}, {"Out": target.name}, role, **settings).placed(varies=(group, bounds))


def coalesce(names: Sequence[str], buffer: Var, alignment: int, role: int) -> Op:
    settings = {"dtype": buffer.dtype, "copy_data": True, "use_align": True, "align_size": alignment}
    return make_op("coalesce_tensor", {"Input": names}, {"FusedOutput": buffer.name, "Output": names}, role, **settings)


def unscale(names: Sequence[str], scale: str, found: str) -> Op:
    outputs = {"Out": names, "FoundInfinite": found}
    return make_op("check_finite_and_unscale", {"X": names, "Scale": scale}, outputs, Role.OPTIMIZE)


def update_loss_scaling(zeroed: str, found: str, scale: str, good: str, bad: str, **settings: float) -> Op:
    inputs = {"X": zeroed, "FoundInfinite": found, "PrevLossScaling": scale, "InGoodSteps": good, "InBadSteps": bad}
    outputs = {"Out": zeroed, "LossScaling": scale, "OutGoodSteps": good, "OutBadSteps": bad}
    return make_op("update_loss_scaling", inputs, outputs, Role.OPTIMIZE, **settings)


def conditional_block(condition: str, block: int, reads: Sequence[str], writes: Sequence[str], scope: str) -> Op:
    inputs, outputs = {"Cond": condition, "Input": reads}, {"Out": writes, "Scope": scope}
    sub_block = make_attr("sub_block", block, AttrKind.BLOCK)
    return make_op("conditional_block", inputs, outputs, Role.OPTIMIZE, sub_block=sub_block, is_scalar_condition=True)


def feed(holder: str, name: str, column: int) -> Op:
    return make_op("feed", {"X": holder}, {"Out": name}, Role.FORWARD, col=column)


def fetch(holder: str, name: str, column: int) -> Op:
    return make_op("fetch", {"X": name}, {"Out": holder}, Role.FORWARD, col=column)


def call_python(like: Op, callback: int, results: Sequence[str]) -> Op:
    """In the place of another op. It keeps a ring_id, since the executor runs the ops that have one in order."""
    unskipped = make_attr("backward_skip_vars", (), AttrKind.STRINGS)
    settings = {"forward_callable_id": callback, "backward_callable_id": -1, "backward_skip_vars": unskipped}
    ring = {"ring_id": like.attr("ring_id")} if "ring_id" in like.attrs else {}
    return make_op("py_func", {"X": like.reads}, {"Out": results}, like.role, **ring, **settings)


def draw_seed(target: str, *, on_cpu: bool) -> Op:
    """A seed of 0 makes Paddle draw a new one at each run."""
    return make_op(
        "seed", {}, {"Out": target}, Role.FORWARD, seed=0, deterministic=False, rng_name="", force_cpu=on_cpu
    )


def to_host(source: str, target: str, role: int) -> Op:
    """An assign would leave the copy on its source's device."""
    return make_op("memcpy", {"X": source}, {"Out": target}, role, dst_place_type=0)


def hold_back(held: Sequence[str], until: Sequence[str], role: int) -> Op:
    """Paddle schedules by dependency, not file order. Later ops that touch `held` wait until `until` is written."""
    return make_op("nop", {"X": until}, {"Out": held}, role)


def all_reduce(source: str, target: str, ring: ProcessGroup, role: int, how: Reduction = Reduction.SUM) -> Op:
    return _collective("all_reduce", source, target, ring, role, reduce_type=how)


def reduce(name: str, owner: RankMask, role: int) -> Op:
    return _collective("reduce", name, name, owner.group, role, reduce_type=Reduction.SUM, root_id=owner.position)


def broadcast(name: str, owner: RankMask, role: int) -> Op:
    return _collective("broadcast", name, name, owner.group, role, root=owner.position)


def all_gather(source: str, target: str, ring: ProcessGroup, role: int) -> Op:
    return _collective("all_gather", source, target, ring, role, nranks=ring.size)


def reduce_scatter(source: str, target: str, ring: ProcessGroup, role: int) -> Op:
    return _collective("reduce_scatter", source, target, ring, role, nranks=ring.size)


def masked(ops: Sequence[Op], mask: RankMask | None) -> list[Op]:
    return [op if mask is None else op.placed(mask=mask) for op in ops]


def _collective(op_type: str, source: str, target: str, ring: ProcessGroup, role: int, **attrs: int) -> Op:
    op = make_op(op_type, {"x": source}, {"out": target}, role, **attrs)
    op.place = Placement(ring=ring)
    return op
