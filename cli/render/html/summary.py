"""The data of the page's top: the names, the costs, the notes and the memory curves."""

from typing import Any

from meshpass.cli.render.report import Report
from meshpass.cli.render.tables import cost_table
from meshpass.costs.rank import RankCosts
from meshpass.diffing import printable
from meshpass.spellings import spell_size


def summary_data(report: Report) -> dict[str, Any]:
    table = report.costs and cost_table(*report.costs)
    return {
        "before": printable(report.before),
        "after": printable(report.after),
        "rank": report.rank,
        "full": report.full,
        "notes": [printable(note) for note in report.notes],
        "costs": table and {"header": table.header, "rows": table.rows},
        "curves": report.costs and [_curve(costs.fullest) for costs in report.costs],
    }


def _curve(rank: RankCosts) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "bytes": [int(size) for size in rank.curve],
        "peak": spell_size(rank.peak_bytes),
        "backward": rank.backward,
    }
