"""`meshpass stats`."""

from typing import TYPE_CHECKING

import click

from meshpass.cli.shared import batch_option, format_option, max_memory_option, print_json, say

if TYPE_CHECKING:
    from meshpass.costs import Costs

_COMMONEST = 12


@click.command(short_help="Count ops, parameters, FLOPs, memory and traffic.")
@click.argument("program")
@batch_option
@max_memory_option
@click.option("--rank", type=int, help="Measure this rank of a job alone.")
@format_option()
def stats(program: str, batch: int | None, max_memory: int | None, rank: int | None, output_format: str) -> None:
    """Show what PROGRAM or a job costs: its ops and FLOPs, and each rank's memory and traffic."""
    from meshpass.cli.budget import cost_notes, over_budget
    from meshpass.cli.render.progress import Progress
    from meshpass.costs import costs_of
    from meshpass.files.load import Stored
    from meshpass.files.save import demand_rank

    stored = Stored(program)
    demand_rank(stored.ranks, rank)
    with Progress() as progress:
        progress.stage("measuring")
        costs = costs_of(stored, batch or 1, rank)
    excess = over_budget(costs, batch, max_memory)
    if output_format == "json":
        print_json(costs.to_json())
    else:
        _print(costs)
    for note in cost_notes(costs, batch):
        say("note", note)
    if excess:
        say("error", excess)
        raise SystemExit(1)


def _print(costs: "Costs") -> None:
    from textwrap import wrap

    from meshpass.cli.render.lines import Page
    from meshpass.cli.render.summary import print_tables
    from meshpass.cli.render.tables import Table, batch_words, memory_table, period, ring_table, spell_count
    from meshpass.diffing.text import counted, printable

    page, figures = Page(), costs.to_json()
    scope = f"rank {costs.ranks[0].rank} of {printable(str(costs.mesh))}: " if costs.mesh.ranks > 1 else ""
    sizes = f"{counted(figures['ops'], 'op')}, {counted(figures['parameters'], 'parameter')}"
    work = f"{spell_count(costs.ranks[0].flops)} FLOPs {period(costs)}{batch_words(costs)}"
    roles = ", ".join(f"{count:,} {role}" for role, count in figures["ops_by_role"].items())
    for text, style in ((f"{scope}{sizes}, {work}", "title"), (roles, "plain")):
        for line in wrap(text, page.width) if page.width else [text]:
            page.line(line, style)
    page.line()
    types = [[name, f"{count:,}"] for name, count in figures["ops_by_type"].items()]
    if rest := list(figures["ops_by_type"].values())[_COMMONEST:]:
        types[_COMMONEST:] = [[counted(len(rest), "other type"), f"{sum(rest):,}"]]
    print_tables(Table(["type", "ops"], types, range(1, 2)), memory_table(costs), ring_table(costs))
