"""What to tell the user about costs: where they are unsure, and whether they fit `--max-memory`."""

from meshpass.costs import Costs
from meshpass.errors import MeshpassError
from meshpass.syntax import format_size


def cost_notes(costs: Costs, batch: int | None) -> list[str]:
    notes = []
    if costs.uncosted:
        listed = ", ".join(f"{count:,} {op_type}" for op_type, count in costs.uncosted.most_common())
        notes.append(f"the FLOPs leave out ops that could not be costed: {listed}")
    if costs.open_sizes > 1:
        notes.append(f"a feed has several open sizes, and each counts as {costs.batch}. Fix them with -p set-shape")
    if batch and not costs.open_sizes:
        notes.append("--batch has no effect, since the file fixes every size")
    return notes


def over_budget(costs: Costs, batch: int | None, budget: int | None) -> str | None:
    if budget is None:
        return None
    if costs.open_sizes > 1:
        raise MeshpassError("--max-memory cannot judge a feed with several open sizes. Fix them with -p set-shape")
    if batch is None and costs.open_sizes:
        raise MeshpassError("--max-memory needs --batch, since the file leaves the batch size open")
    fullest = costs.fullest
    if fullest.peak_bytes <= budget:
        return None
    return f"rank {fullest.rank} needs about {format_size(fullest.peak_bytes)}, over the {format_size(budget)} allowed"
