"""What `meshpass plan` found, on a terminal and as JSON."""

from collections.abc import Sequence
from typing import Any

from meshpass.diffing import printable
from meshpass.planner import Outcome, Trial
from meshpass.planner.candidates import Request
from meshpass.syntax import format_size

from .lines import Page
from .tables import Table, format_seconds
from .terminal import print_tables


def plans_json(request: Request, outcome: Outcome, best: Sequence[Trial]) -> dict[str, Any]:
    plans = [
        {
            "mesh": trial.candidate.mesh.sizes(),
            "passes": trial.candidate.passes,
            "batch": trial.candidate.batch,
            "peak_bytes": trial.peak_bytes,
            **trial.time.to_json(),
            "limited_by": _largest_part(trial),
            "warnings": trial.warnings,
        }
        for trial in best
    ]
    least = {} if best else {"least_bytes": min(trial.needs for trial in outcome.trials)}
    return {"precision": request.precision, "allowed_bytes": request.memory, "plans": plans, **least}


def print_plans(request: Request, outcome: Outcome, best: Sequence[Trial]) -> None:
    page, masters = Page(), "" if request.precision == "float32" else " with master weights"
    page.line(
        f"{printable(request.cluster.name)}, a global batch of {request.global_batch:,}, {request.precision}{masters}, "
        f"at most {format_size(request.memory)} a device",
        "title",
    )
    page.line(f"{len(outcome.trials):,} of {outcome.considered:,} candidates were rewritten in full", "plain")
    page.line()
    header = ["mesh", "micro-batch", "an update", "peak", "limited by", "passes"]
    print_tables(page, Table(header, [*map(_row, best)], range(1, 4)))


def _row(trial: Trial) -> list[str]:
    chosen, part, seconds = trial.candidate, _largest_part(trial), trial.time.seconds
    figures = f"{chosen.batch:,}", format_seconds(seconds), format_size(trial.peak_bytes)
    return [str(chosen.mesh), *figures, f"{part}, {trial.time.parts[part] / seconds:.0%}", " ".join(chosen.passes)]


def _largest_part(trial: Trial) -> str:
    return max(trial.time.parts, key=trial.time.parts.__getitem__)
