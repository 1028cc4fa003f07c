"""Ring ids, and the spellings of collectives."""

from typing import Literal

from meshpass import ops as table
from meshpass.ir import Op, Span, build
from meshpass.ir.job import Job
from meshpass.ir.variable import FLOATS

Target = Literal["current", "legacy"]

_LEGACY = {
    ("all_reduce", build.SUM): "c_allreduce_sum",
    ("all_reduce", build.MAX): "c_allreduce_max",
    ("reduce", build.SUM): "c_reduce_sum",
    ("broadcast", None): "c_broadcast",
    ("all_gather", None): "c_allgather",
}
_CURRENT = {legacy: current for current, legacy in _LEGACY.items()}


def ring_ids(job: Job) -> dict[Span, int]:
    """In mesh order, above 0 (Paddle's ring of all ranks) and above any that the file came with."""
    ops = [op for program in (job.main, job.startup) for op in program.all_ops()]
    taken = [op.attr("ring_id") for op in ops if "ring_id" in op.attrs]
    first = max([0, *(ring for ring in taken if isinstance(ring, int))]) + 1
    rings = {op.place.ring for op in ops if op.place.ring is not None}
    return {ring: first + i for i, ring in enumerate(sorted(rings, key=lambda r: (-r.stride, -r.size, r.lane)))}


def spelled(op: Op, rings: dict[Span, int], target: Target, dtype: int | None = None) -> Op:
    assert op.place.ring is not None
    op = op.with_attrs({"ring_id": rings[op.place.ring]})
    return op if target == "current" else legacy_form(op, dtype)


def current_form(op: Op) -> Op:
    """The inverse of `legacy_form`. Any other op comes back as it is."""
    if op.type not in _CURRENT:
        return op
    op_type, how = _CURRENT[op.type]
    attrs = {name: attr for name, attr in op.attrs.items() if name != "use_calc_stream"}
    current = op.replace(type=op_type, inputs={"x": op.reads}, outputs={"out": op.writes}, attrs=attrs)
    return current if how is None else current.with_attrs({"reduce_type": how})


def legacy_form(op: Op, dtype: int | None) -> Op:
    """The c_* op that does the work of a collective in the current spelling, on a tensor of this dtype."""
    how, dropped = op.attr("reduce_type"), {"reduce_type"}
    op_type = _LEGACY[op.type, how]
    if "root_id" in op.attrs and dtype in FLOATS and dtype not in table.row(op_type).gpu.dtypes:
        op_type = _LEGACY["all_reduce", how]  # the root gets the same sum, and no other rank reads its own
        dropped.add("root_id")
    legacy = op.replace(
        type=op_type,
        inputs={"X": op.inputs["x"]},
        outputs={"Out": op.outputs["out"]},
        attrs={name: attr for name, attr in op.attrs.items() if name not in dropped},
    )
    return legacy.with_attrs({"use_calc_stream": True})
