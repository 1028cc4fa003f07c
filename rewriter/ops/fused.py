"""Ops that take a fused dimension apart, or put one together.

A contiguous shard of a fused query, key and value would not hold whole heads. These ops can work on a shard that
holds one part of every section, and their other operands then have contiguous shards.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from ..ir import Op, Shape, Var
from ..ir.layout import MOST_SECTIONS
from .factoring import derive
from .reshapes import source_shape
from .row import Dims, Factors, Fusion, Operands, spans_of
from .rules import FactorRule, relate
from .sizes import own_dims, position
from .table import by_type, forward_type, row

_PART = 1 << 10  # a factor that no other rule uses


def _of_sections(o: Operands, fused: str, parts: str, axis: int, fusion: Fusion) -> Factors:
    dims = own_dims(o.shape(fused))
    slots = {fused: dims, parts: (*dims[:axis], _PART, *dims[axis + 1 :])}
    return replace(relate(o, summed=(), uneven=(_PART,), **slots), fusion=fusion)


def _joining(fused: str, parts: str) -> FactorRule:
    def rule(o: Operands) -> Factors | None:
        o.without("AxisTensor", "SectionsTensorList")
        axis = position(o.static("axis", 0), len(o.shape(fused)))
        sizes = [shape[axis] for shape in o.shapes(parts)]
        if min(sizes) <= 0 or not 1 < len(sizes) <= MOST_SECTIONS:
            return None
        return _of_sections(o, fused, parts, axis, Fusion(axis, _PART, spans_of(sizes)))

    return rule


def _swiglu(o: Operands) -> Factors:
    o.without("y")
    axis = len(o.shape("x")) - 1
    return _of_sections(o, "x", "out", axis, Fusion(axis, _PART, spans_of([1, 1])))


def _slice(o: Operands) -> Factors | None:
    o.without("StartsTensor", "EndsTensor", "StartsTensorList", "EndsTensorList")
    (axis,), (start,), (end,) = map(o.static, ("axes", "starts", "ends"))
    length = o.shape("Input")[axis]
    taken = range(length)[start:end]
    if not 0 < len(taken) < length or o.static("decrease_axis", ()):
        return None
    axis, span = position(axis, len(o.shape("Input"))), (Fraction(taken.start, length), Fraction(taken.stop, length))
    return _of_sections(o, "Input", "Out", axis, Fusion(axis, _PART, frozenset([span])))


def _reshape(o: Operands) -> Factors | None:
    """From [3 * heads * size] to [3, heads, size], or back."""
    rule = row(o.op.type).factors
    plain = rule and rule(o)
    if not plain:
        return None
    x, out, (x_dims,), (out_dims,) = source_shape(o), o.shape("Out"), plain.slots["X"], plain.slots["Out"]
    factor = max(plain.uneven.intersection(x_dims, out_dims))
    i, j = x_dims.index(factor), out_dims.index(factor)
    if min(x[i], out[j]) <= 0 or x[i] == out[j] or min(x[i], out[j]) > MOST_SECTIONS:
        return None
    if x[i] > out[j]:
        out_dims = _within(out, out_dims, j)
    else:
        x_dims = _within(x, x_dims, i)
    found = relate(o, X=x_dims, XShape=(None, *x_dims), Out=out_dims, uneven=plain.uneven)
    return replace(found, fusion=Fusion(factor, _PART, spans_of([1] * min(x[i], out[j]))))


def _within(shape: Shape, dims: Dims, sections: int) -> Dims:
    """The dimension that counts the sections stays whole, and the next one is sharded in its place."""
    inner = min(dim for dim in range(sections + 1, len(shape)) if shape[dim] != 1)
    return tuple(_PART if dim == inner else None if dim == sections else dims[dim] for dim in range(len(dims)))


_RULES: dict[str, FactorRule] = by_type(
    {
        "concat": _joining("Out", "X"),
        "split": _joining("X", "Out"),
        "slice": _slice,
        "reshape reshape2": _reshape,
        "swiglu": _swiglu,
    }
)


def fused_factors(op: Op, variables: Mapping[str, Var]) -> Factors | None:
    """The factors with which the op, or a gradient op, can run on such a shard."""
    rule = _RULES.get(forward_type(op.type))
    return None if rule is None else derive(rule, op, variables)


def with_scaled_bounds(op: Op, scales: Sequence[Fraction]) -> Op:
    """A slice, or its gradient, for an input whose sizes are so many times as large. Any other op stays as it is."""
    if _RULES.get(forward_type(op.type)) is not _slice:
        return op

    def scaled(name: str) -> tuple[int, ...]:
        return tuple(int(bound * scales[axis]) for bound, axis in zip(op.attr(name), op.attr("axes")))

    return op.with_attrs({"starts": scaled("starts"), "ends": scaled("ends")})
