"""The data of the page's top (names, warnings, costs, notes and memory curves) and of the mesh's picture."""

from typing import Any

from meshpass.costs.rank import RankCosts
from meshpass.diffing.folding import pattern
from meshpass.ir.schedule import BACKWARD, FORWARD, bubble, end_times
from meshpass.syntax import format_size
from meshpass.text import printable

from ..report import Report
from ..tables import Figure, Table, memory_kinds, settings_table, stage_table


def summary_data(report: Report) -> dict[str, Any]:
    sizes = report.costs.notes() if report.costs else []
    return {
        "before": printable(report.before),
        "after": printable(report.after),
        "rank": report.rank,
        "full": report.full,
        "notes": [printable(note) for note in report.other_notes if note not in sizes],
        "failures": [printable(" ".join(failure.splitlines())) for failure in report.failures],
        "passed": [printable(text) for text in report.passed],
        "warnings": [printable(warning) for warning in report.warnings],
        "filter": printable(str(report.selection)),
        "unexplained": report.unexplained,
        "settings": _table(settings_table(report.settings)),
        "sums": report.sums,
        "counts": _table(report.count_table()),
        "costs": _table(report.cost_table()),
        "sizes": [printable(note) for note in sizes],
        "curves": report.costs and [_curve(costs.fullest) for costs in (report.costs.before, report.costs.after)],
    }


def _table(table: Table) -> dict[str, Any] | None:
    return {"header": table.header, "rows": table.rows, "numeric": [*table.numeric]} if table.rows else None


def _curve(rank: RankCosts) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "bytes": [int(size) for size in rank.curve],
        "peak": format_size(rank.peak_bytes),
        "backward": rank.backward,
    }


def stages_data(report: Report) -> dict[str, Any] | None:
    """The schedule is drawn as if all stages were equally fast, and a backward pass took twice as long as a forward."""
    stages, durations = report.manifest.stages, {FORWARD: 1, BACKWARD: 2}
    if stages is None:
        return None
    ends = end_times(stages.schedule, lambda _, op_range: durations.get(op_range, 0))
    passes = [
        [(name, index, end - durations[name], end) for (name, index), end in zip(turns, times) if name in durations]
        for turns, times in zip(stages.schedule, ends)
    ]
    labels = [{"ranks": ranks, "end": end} for _, ranks, end, *_ in stage_table(report.manifest).rows]
    idle = bubble(len(stages.schedule), report.manifest.micro_steps)
    return {"labels": labels, "passes": passes, "bubble": f"{idle:.0%}"}


def mesh_data(report: Report) -> dict[str, Any] | None:
    """What many ranks or tensors have in common is written once."""
    if not report.manifest.exists and not report.costs:
        return None
    owners: dict[tuple[int, ...], int] = {}
    tensors = [
        {
            "name": printable(name),
            "like": printable(pattern(name)),
            "splits": entry.dims_mapping,
            "owners": owners.setdefault(tuple(entry.ranks), len(owners)),
            **({"slices": entry.slices} if entry.slices else {}),
            **({"perReplica": True} if entry.per_replica else {}),
        }
        for name, entry in report.manifest.state.items()
    ]
    sizes = (report.costs.after.mesh if report.costs else report.manifest.mesh).sizes()
    kinds = memory_kinds(report.costs.after) if report.costs else {}
    return {
        "axes": [{"name": printable(name), "size": size} for name, size in sizes.items()],
        "rings": [{"id": str(ring), "groups": groups} for ring, groups in report.manifest.rings.items()],
        "costs": {rank.rank: _costs(rank, kinds) for rank in report.costs.after.ranks} if report.costs else {},
        "kinds": list(kinds),
        "tensors": tensors,
        "owners": list(owners),
    }


def _costs(rank: RankCosts, kinds: dict[str, Figure]) -> dict[str, Any]:
    sizes = {kind: figure(rank) for kind, figure in kinds.items()} | {"peak": rank.peak_bytes}
    return {
        "memory": {kind: [size, format_size(size)] for kind, size in sizes.items()},
        "rings": {
            printable(ring): [each.collectives, format_size(each.sent_bytes)] for ring, each in rank.rings.items()
        },
    }
