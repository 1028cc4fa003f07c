"""`meshpass diff`."""

from typing import TYPE_CHECKING

import click

from meshpass.cli.shared import batch_option, format_option, full_option, say
from meshpass.errors import MeshpassError

if TYPE_CHECKING:
    from meshpass.diffing import Diff
    from meshpass.files.load import Stored

Globs = tuple[str, ...]
_ROLES = click.Choice(["forward", "backward", "optimize", "schedule", "loss"], case_sensitive=False)


@click.command(short_help="Show what differs between two programs or jobs.")
@click.argument("a")
@click.argument("b", required=False)
@click.option("--rank", "ranks", type=int, multiple=True, help="The rank of a job. Give it twice for A's and B's.")
@full_option
@click.option("--stat", is_flag=True, help="Show only the counts by pass, and the costs.")
@click.option("--pass", "passes", metavar="GLOB", multiple=True, help="Only the changes of this pass.")
@click.option("--type", "types", metavar="GLOB", multiple=True, help="Only ops of this type.")
@click.option("--role", "roles", type=_ROLES, multiple=True, help="Only ops with this role.")
@click.option("--var", "variables", metavar="GLOB", multiple=True, help="Only this variable, and the ops that use it.")
@batch_option
@click.option("--exit-code", is_flag=True, help="Exit with 1 if anything differs.")
@format_option("markdown", "html")
def diff(
    a: str,
    b: str | None,
    ranks: tuple[int, ...],
    full: bool,
    stat: bool,
    batch: int | None,
    exit_code: bool,
    output_format: str,
    **filters: Globs,
) -> None:
    """Show what differs between the programs or jobs A and B.

    \b
    Examples:
      meshpass diff example:gpt job --pass amp --role backward
      meshpass diff job --rank 0 --rank 1
    """
    from meshpass.cli.render.report import Report, print_report
    from meshpass.diffing.selection import Selection
    from meshpass.files.load import Stored

    if len(ranks) > 2 or (b is None and len(ranks) != 2):
        raise MeshpassError("give two programs with at most one --rank for each, or one job with --rank twice")
    with_costs = stat or output_format in ("markdown", "html")
    if batch is not None and not with_costs:
        raise MeshpassError("--batch is for the costs, which only --stat, markdown and html show")
    old = Stored(a)
    new = old if b is None else Stored(b)
    notes: list[str] = []
    whole, rank = _compare(old, new, ranks, notes)
    selection = Selection(**filters)
    for glob in selection.unmatched(whole) if selection else ():
        raise MeshpassError(f"{glob} matches nothing in either program")
    difference = selection.of(whole)
    settings = [] if selection else _settings_that_differ(old, new)
    notes += settings

    costs = None
    if with_costs:
        from meshpass.cli.render.tables import cost_notes
        from meshpass.costs import costs_of

        picked: list[dict[int, int] | None] = (
            [{number: number} for number in _ranks(old, new, ranks)] if ranks else [None, None]
        )
        costs = costs_of(old, batch or 1, picked[0]), costs_of(new, batch or 1, picked[1])
        notes += cost_notes(costs[1])
    earlier, pipeline = (tuple(side.manifest().get("pipeline", ())) for side in (old, new))
    added = pipeline[len(earlier) :] if pipeline[: len(earlier)] == earlier else ()
    report = Report(a, b or a, difference, rank, new.manifest(), added, costs, tuple(notes), full)
    print_report(report, output_format, ops=not stat, tables=stat)
    for note in (
        [*notes, *["there are no differences"] * (not difference and not settings)]
        if output_format == "terminal"
        else ()
    ):
        say("note", note)
    if exit_code and (difference or settings):
        raise SystemExit(1)


def _ranks(old: "Stored", new: "Stored", given: tuple[int, ...]) -> tuple[int, int]:
    from meshpass.files.save import demand_rank

    if len(given) == 2:
        demand_rank(old.ranks, given[0])
        demand_rank(new.ranks, given[1])
        return given[0], given[1]
    demand_rank(min(old.ranks, new.ranks) if min(old.ranks, new.ranks) > 1 else max(old.ranks, new.ranks), given[0])
    return given[0] if old.ranks > 1 else 0, given[0] if new.ranks > 1 else 0


def _compare(old: "Stored", new: "Stored", given: tuple[int, ...], notes: list[str]) -> "tuple[Diff, int]":
    """With no rank given, two jobs are compared at the first rank on which they differ."""
    from meshpass.diffing import compare

    for ranks in [given] if given else [(rank,) for rank in range(min(old.ranks, new.ranks))]:
        first, second = _ranks(old, new, ranks)
        before, after = old.programs(first), new.programs(second)
        if before.keys() != after.keys():
            notes.append("only one side has a startup program, so the main programs alone are compared")
            before, after = {"main": before["main"]}, {"main": after["main"]}
        if difference := compare(before, after):
            notes += [f"this is rank {second}; the ranks before it do not differ"] * (second > 0 and not given)
            break
    return difference, second


def _settings_that_differ(old: "Stored", new: "Stored") -> list[str]:
    """What decides how two jobs run, beside their programs."""
    was, now = old.manifest(), new.manifest()
    keys = [key for key in ("mesh", "rings", "micro_steps", "loss", "state") if was.get(key) != now.get(key)]
    return [f"the manifests differ in {', '.join(keys)}"] if was and now and keys else []
