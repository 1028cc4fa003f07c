"""`meshpass stats`."""

from typing import TYPE_CHECKING

import click

from .shared import batch_option, cluster_option, format_option, max_memory_option, print_json, say

if TYPE_CHECKING:
    from meshpass.costs.cluster import Cluster


@click.command(short_help="Count ops, parameters, FLOPs, memory and traffic.")
@click.argument("program")
@batch_option
@max_memory_option
@cluster_option()
@click.option("--rank", type=int, help="Measure this rank of a job alone.")
@format_option()
def stats(
    program: str,
    batch: int | None,
    max_memory: int | None,
    cluster: "Cluster | None",
    rank: int | None,
    output_format: str,
) -> None:
    """Show what PROGRAM or a job costs: its ops and FLOPs, and each rank's memory and traffic."""
    from meshpass.costs import costs_of
    from meshpass.files.load import Stored
    from meshpass.files.save import require_rank

    from .budget import cost_notes, over_budget
    from .render.progress import Progress
    from .render.terminal import print_costs

    stored = Stored(program, shares_ops=True)
    require_rank(stored.ranks, rank)
    with Progress() as progress:
        progress.stage("measuring")
        costs = costs_of(stored, batch or 1, rank, cluster=cluster)
    excess = over_budget(costs, batch, max_memory)
    if output_format == "json":
        verdict = {} if max_memory is None else {"failures": [excess] if excess else []}
        print_json(verdict | costs.to_json())
    else:
        print_costs(costs, excess)
    for note in cost_notes(costs, batch):
        say("note", note)
    if excess:
        say("error", excess)
        raise SystemExit(1)
