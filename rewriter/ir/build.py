"""The ops that passes insert most."""

from collections.abc import Sequence

from meshpass.ir.attrs import AttrKind, make_attr
from meshpass.ir.mesh import Guard, Span
from meshpass.ir.op import Op, Placement, Role, make_op
from meshpass.ir.variable import DType, Var

SUM, MAX = 0, 1  # Paddle's reduce_type
SEED = Var("", DType.INT32, (1,))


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


def empty(var: Var, role: int) -> Op:
    shape = make_attr("shape", var.shape, AttrKind.LONGS)
    return make_op("empty", {}, {"Out": var.name}, role, dtype=var.dtype, shape=shape)


def cast(source: Var, target: Var, role: int) -> Op:
    return make_op(
        "cast", {"X": source.name}, {"Out": target.name}, role, in_dtype=source.dtype, out_dtype=target.dtype
    )


def scale(name: str, factor: float, role: int) -> Op:
    return make_op("scale", {"X": name}, {"Out": name}, role, scale=factor, bias=0.0, bias_after_scale=True)


def unary(op_type: str, source: str | Sequence[str], target: str, role: int) -> Op:
    return make_op(op_type, {"X": source}, {"Out": target}, role)


def binary(op_type: str, left: str, right: str, target: str, role: int) -> Op:
    return make_op(op_type, {"X": left, "Y": right}, {"Out": target}, role, axis=-1)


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


def all_reduce(source: str, target: str, ring: Span, role: int, how: int = SUM) -> Op:
    return _collective("all_reduce", source, target, ring, role, reduce_type=how)


def reduce(name: str, owner: Guard, role: int) -> Op:
    return _collective("reduce", name, name, owner.span, role, reduce_type=SUM, root_id=owner.position)


def broadcast(name: str, owner: Guard, role: int) -> Op:
    return _collective("broadcast", name, name, owner.span, role, root=owner.position)


def all_gather(source: str, target: str, ring: Span, role: int) -> Op:
    return _collective("all_gather", source, target, ring, role, nranks=ring.size)


def guarded(ops: Sequence[Op], guard: Guard | None) -> list[Op]:
    return [op if guard is None else op.placed(guard=guard) for op in ops]


def _collective(op_type: str, source: str, target: str, ring: Span, role: int, **attrs: int) -> Op:
    op = make_op(op_type, {"x": source}, {"out": target}, role, **attrs)
    op.place = Placement(ring=ring)
    return op
