"""What `meshpass plan` found, on a terminal and as JSON."""

from collections.abc import Sequence
from typing import Any

from meshpass.planner import Finalist, SearchResult
from meshpass.planner.candidates import Request
from meshpass.syntax import format_size
from meshpass.text import printable

from .lines import Page
from .tables import Table, format_seconds
from .terminal import print_tables


def plans_json(request: Request, outcome: SearchResult, best: Sequence[Finalist]) -> dict[str, Any]:
    plans = [
        {
            "mesh": trial.candidate.mesh.sizes(),
            "passes": trial.candidate.passes,
            "batch": trial.candidate.batch,
            "peak_bytes": trial.costs.fullest.peak_bytes,
            **trial.time.to_json(),
            "limited_by": _largest_part(trial),
            "warnings": trial.warnings,
        }
        for trial in best
    ]
    least = {} if best else {"least_bytes": min(trial.needs for trial in outcome.trials)}
    return {"precision": request.precision, "allowed_bytes": request.memory, "plans": plans, **least}


def print_plans(request: Request, outcome: SearchResult, best: Sequence[Finalist]) -> None:
    page, masters = Page(), "" if request.precision == "float32" else " with master weights"
    page.line(
        f"{printable(request.cluster.name)}, a global batch of {request.global_batch:,}, {request.precision}{masters}, "
        f"at most {format_size(request.memory)} a device",
        "title",
    )
    page.line(f"{len(outcome.trials):,} of {outcome.considered:,} candidates were rewritten in full", "plain")
    page.line()
    header = ["mesh", "micro-batch", "an update", "peak", "limited by", "passes"]
    rows = [*map(_row, best)]
    if any(trial.warnings for trial in best):
        header, rows = [*header, "warnings"], [[*row, str(len(trial.warnings))] for row, trial in zip(rows, best)]
    print_tables(page, Table(header, rows, range(1, 4)))


def _row(trial: Finalist) -> list[str]:
    chosen, part, seconds = trial.candidate, _largest_part(trial), trial.time.seconds
    figures = f"{chosen.batch:,}", format_seconds(seconds), format_size(trial.costs.fullest.peak_bytes)
    limit = f"{part}, {trial.time.parts[part] / seconds:.0%}"
    return [chosen.place, *figures, limit, " ".join(chosen.passes) or "none"]


def _largest_part(trial: Finalist) -> str:
    return max(trial.time.parts, key=trial.time.parts.__getitem__)
