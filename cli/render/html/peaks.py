"""The op at each side's memory peak, and where the list of ops has it."""

from typing import NamedTuple

from meshpass.costs import Costs
from meshpass.costs.rank import PeakOp
from meshpass.diffing import Change, Diff
from meshpass.ir import Op

from ..report import Report


class Peak(NamedTuple):
    op: PeakOp
    rank: int  # the fullest
    listed: int  # the rank whose ops the report lists
    row: int | None  # in the diff's ops. None if the listed rank does not run the op


def peaks(report: Report) -> dict[str, Peak]:
    """Under "before" and "after". A side without ops has none."""
    sides = {"before": report.costs.before, "after": report.costs.after} if report.costs else {}
    found = {}
    for side, costs in sides.items():
        if op := costs.fullest.peak_op:
            found[side] = Peak(op, costs.fullest.rank, _listed(costs, report), _row(op, side, report.diff))
    return found


def own_kind(change: Change) -> str:
    """The kind, also of a change that a filter hides."""
    return change.causes[0].kind if change.causes else "same"


def _listed(costs: Costs, report: Report) -> int:
    return costs.ranks[0].rank if len(costs.ranks) == 1 else report.rank


def _row(peak: PeakOp, side: str, diff: Diff) -> int | None:
    """Of equal ops it is the first, since only that one allocates."""
    ops = ((at, _op_on(side, change)) for at, change in enumerate(diff.ops) if change.program == "main")
    return next((at for at, op in ops if op is not None and peak.is_like(op)), None)


def _op_on(side: str, change: Change) -> Op | None:
    if own_kind(change) == "removed":
        return change.op if side == "before" else None
    return change.before if side == "before" else change.op
