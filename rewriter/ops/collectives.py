"""What a collective does, in either of Paddle's spellings."""

from enum import Enum
from typing import NamedTuple

from ..ir import DType, Op
from ..ir.layout import Reduction
from .table import row


class Pattern(Enum):
    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    BROADCAST = "broadcast"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"


class Exchange(NamedTuple):
    pattern: Pattern
    reduction: Reduction | None = None
    root: int | None = None  # a position in the group

    def __str__(self) -> str:
        return self.pattern.value if self.reduction is None else f"{self.pattern.value} {self.reduction.name.lower()}"


_CURRENT = {pattern.value: pattern for pattern in Pattern}
_LEGACY: dict[str, tuple[Pattern, Reduction | None]] = {
    **{f"c_allreduce_{how.name.lower()}": (Pattern.ALL_REDUCE, how) for how in Reduction},
    **{f"c_reduce_{how.name.lower()}": (Pattern.REDUCE, how) for how in Reduction},
    "c_broadcast": (Pattern.BROADCAST, None),
    "c_allgather": (Pattern.ALL_GATHER, None),
    "c_reducescatter": (Pattern.REDUCE_SCATTER, Reduction.SUM),
}
_LEGACY_TYPES = {form: op_type for op_type, form in _LEGACY.items()}
_REDUCTIONS = tuple(Reduction)
_ROOT_ATTRS = {Pattern.REDUCE: "root_id", Pattern.BROADCAST: "root"}


def exchange_of(op: Op) -> Exchange | None:
    """None for any other op, and for the collectives that no pass inserts."""
    if op.type in _LEGACY:
        pattern, reduction = _LEGACY[op.type]
    elif op.type in _CURRENT:
        pattern, reduction = _CURRENT[op.type], None
        if pattern in (Pattern.ALL_REDUCE, Pattern.REDUCE, Pattern.REDUCE_SCATTER):
            if op.attr("reduce_type", 0) not in _REDUCTIONS:
                return None
            reduction = Reduction(op.attr("reduce_type", 0))
    else:
        return None
    return Exchange(pattern, reduction, op.attr(_ROOT_ATTRS[pattern], 0) if pattern in _ROOT_ATTRS else None)


def current_form(op: Op) -> Op:
    """A c_* collective in the current spelling. Any other op comes back as it is."""
    if op.type not in _LEGACY:
        return op
    pattern, reduction = _LEGACY[op.type]
    attrs = {name: attr for name, attr in op.attrs.items() if name != "use_calc_stream"}
    current = op.replace(type=pattern.value, inputs={"x": op.reads}, outputs={"out": op.writes}, attrs=attrs)
    return current if reduction is None else current.with_attrs({"reduce_type": reduction})


def legacy_form(op: Op, dtype: int | None) -> Op:
    """The c_* op that does the work of a collective in the current spelling, on a tensor of this dtype."""
    exchange, dropped = exchange_of(op), {"reduce_type"}
    assert exchange is not None
    op_type = _LEGACY_TYPES[exchange.pattern, exchange.reduction]
    if exchange.pattern is Pattern.REDUCE and dtype == DType.BFLOAT16 and dtype not in row(op_type).gpu.dtypes:
        op_type = _LEGACY_TYPES[Pattern.ALL_REDUCE, exchange.reduction]  # the root gets the same result
        dropped.add("root_id")
    attrs = {name: attr for name, attr in op.attrs.items() if name not in dropped}
    legacy = op.replace(type=op_type, inputs={"X": op.reads}, outputs={"Out": op.writes}, attrs=attrs)
    return legacy.with_attrs({"use_calc_stream": True})
