"""The data of the page's top (names, warnings, costs, notes and memory curves) and of the mesh's picture."""

from typing import Any

from meshpass.costs.rank import RankCosts
from meshpass.diffing import printable
from meshpass.diffing.folding import pattern
from meshpass.syntax import format_size

from ..report import Report
from ..tables import MEMORY, cost_table


def summary_data(report: Report) -> dict[str, Any]:
    table = report.costs and cost_table(*report.costs)
    return {
        "before": printable(report.before),
        "after": printable(report.after),
        "rank": report.rank,
        "full": report.full,
        "notes": [printable(note) for note in report.other_notes],
        "warnings": [printable(warning) for warning in report.warnings],
        "costs": table and {"header": table.header, "rows": table.rows},
        "curves": report.costs and [_curve(costs.fullest) for costs in report.costs],
    }


def _curve(rank: RankCosts) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "bytes": [int(size) for size in rank.curve],
        "peak": format_size(rank.peak_bytes),
        "backward": rank.backward,
    }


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
            **({"perReplica": True} if entry.per_replica else {}),
        }
        for name, entry in report.manifest.state.items()
    ]
    sizes = (report.costs[1].mesh if report.costs else report.manifest.mesh).sizes()
    return {
        "axes": [{"name": printable(name), "size": size} for name, size in sizes.items()],
        "rings": [{"id": str(ring), "groups": groups} for ring, groups in report.manifest.rings.items()],
        "costs": {rank.rank: _costs(rank) for rank in report.costs[1].ranks} if report.costs else {},
        "tensors": tensors,
        "owners": list(owners),
    }


def _costs(rank: RankCosts) -> dict[str, Any]:
    return {
        "memory": {kind: [figure(rank), format_size(figure(rank))] for kind, figure in MEMORY.items()},
        "rings": {
            printable(ring): [each.collectives, format_size(each.sent_bytes)] for ring, each in rank.rings.items()
        },
    }
