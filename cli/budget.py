"""What to tell the user about costs: where they are unsure, and whether they fit `--max-memory`."""

from meshpass.analysis.sizes import require_known
from meshpass.costs import Costs
from meshpass.errors import MeshpassError
from meshpass.syntax import format_size
from meshpass.text import elided


def cost_notes(costs: Costs, batch: int | None) -> list[str]:
    notes = []
    if costs.uncosted:
        listed = ", ".join(f"{count:,} {op_type}" for op_type, count in costs.uncosted.most_common())
        notes.append(f"the FLOPs leave out ops that could not be costed: {listed}")
    if costs.unknown:
        notes.append(
            f"the costs may be far too low: the size of {elided([str(each) for each in costs.unknown])} cannot be "
            f"known, so each open size there counts as 1. {costs.unknown[0].way_out()}"
        )
    if batch and not costs.takes_batch:
        reason = "no feed leaves its first size open" if costs.unknown else "the file fixes every size"
        notes.append(f"--batch has no effect, since {reason}")
    return notes


def within_budget(costs: Costs, budget: int) -> str:
    return f"the fullest rank needs about {format_size(costs.needed_bytes)}, within the {format_size(budget)} allowed"


def over_budget(costs: Costs, batch: int | None, budget: int | None) -> str | None:
    """A rank has to get through startup too, so the budget holds for both programs."""
    if budget is None:
        return None
    if batch is None and costs.takes_batch:
        raise MeshpassError("--max-memory needs --batch, since the file leaves the batch size open")
    require_known(costs.unknown, "--max-memory")
    fullest, starting, allowed = costs.fullest, costs.fullest_at_startup, f"over the {format_size(budget)} allowed"
    if fullest.peak_bytes > budget:
        return f"rank {fullest.rank} needs about {format_size(fullest.peak_bytes)}, {allowed}"
    if (needed := starting.startup_peak_bytes or 0) > budget:
        return f"rank {starting.rank} needs about {format_size(needed)} in startup, {allowed}"
    return None
