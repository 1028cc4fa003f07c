"""Values for a feed, chosen by what the program does with it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .. import ops as table
from ..analysis.dataflow import Flow, flow_of
from ..ir import FLOATS, DType, Op, Program, Shape, Var
from ..ir.numbers import Array
from ..ops import Trait

Use = tuple[Op, str]  # an op, and its slot

_LABELS = ("Label", "Labels", "Target")


class Domain(NamedTuple):
    """Integers from `low` to below `high`, or else floats, which are normal unless they are fractions."""

    low: int = 0
    high: int | None = None
    is_fraction: bool = False
    padding: int | None = None  # the value of an element that does not count

    def positive(self) -> "Domain":
        """With no padding either, for a model that cannot take the usual values."""
        return Domain(self.low, self.high, is_fraction=True)


_MASK = Domain(1, 2, padding=0)


def made_up(domain: Domain, shape: Shape, filled: float, random: np.random.Generator) -> Array:
    """About `filled` of the elements are no padding."""
    if domain.high is None:
        return np.asarray(random.uniform(0.05, 0.95, shape) if domain.is_fraction else random.standard_normal(shape))
    values = np.asarray(random.integers(domain.low, domain.high, shape))
    if domain.padding is None or values.size < 2:
        return values
    # The first element of a sequence always counts, since causal attention has nothing else for it to look at.
    rows = values.reshape(len(values) if values.size > len(values) else 1, -1)
    order = np.tile(np.arange(rows.shape[1]), (len(rows), 1))
    order[:, 1:] = random.permuted(order[:, 1:], axis=1)
    return np.where(order < max(1, round(filled * rows.shape[1])), rows, domain.padding).reshape(shape)


def domain_of(program: Program, var: Var) -> Domain:
    flow = flow_of(program)
    uses = _uses(flow, [var.name], lambda op: table.has(op, Trait.REARRANGES))
    if var.dtype in FLOATS:
        if any(slot in _LABELS for _, slot in uses):
            return Domain(is_fraction=True)
        return _MASK if _is_mask(program, var.name, uses) else Domain()
    bounds = [bound for op, slot in uses if (bound := table.index_bound(op, slot, program.vars)) > 0]
    if any(slot == "SequenceLength" for _, slot in uses):
        return Domain(1, 2)
    return Domain(0, min(bounds), padding=_padding(uses, min(bounds))) if bounds else _MASK


def _padding(uses: list[Use], bound: int) -> int | None:
    """The label that a loss ignores, or the id that an embedding does, if every other reader can take it."""
    indexing = [op for op, slot in uses if slot in (*_LABELS, "Ids", "Index") or op.attr("depth")]
    for op in indexing:
        value = op.attr("ignore_index", op.attr("padding_idx"))
        if isinstance(value, int) and (0 <= value < bound or all(o.attr("ignore_index") == value for o in indexing)):
            return value
    return None


def _is_mask(program: Program, name: str, uses: list[Use]) -> bool:
    """Whether the feed is read as booleans, or something is divided by its sum."""
    casts = [op for op, _ in uses if table.has(op, Trait.CASTS)]
    if any(op.attr("out_dtype") == DType.BOOL for op in casts):
        return True

    def keeps_sign(op: Op) -> bool:
        traits = Trait.REARRANGES, Trait.CASTS, Trait.SCALES, Trait.MULTIPLIES, Trait.CLAMPS
        return any(table.has(op, trait) for trait in traits)

    flow = flow_of(program)
    reducers = (op for op, _ in _uses(flow, [name], keeps_sign) if table.row(op.type).reduces)
    totals = [total for op in reducers for total in op.writes]
    return any(table.has(op, Trait.DIVIDES) and slot == "Y" for op, slot in _uses(flow, totals, keeps_sign))


def _uses(flow: Flow, names: list[str], passes_on: Callable[[Op], bool]) -> list[Use]:
    """The slots that read the variables, or what such ops make of them."""
    found, names = list[Use](), list(names)
    for current in names:
        for op in flow.readers(current):
            found += [(op, slot) for slot, given in op.inputs.items() if current in given]
            if passes_on(op):
                names += (written for written in op.writes if written not in names)
    return found
