"""`meshpass diff`."""

from typing import TYPE_CHECKING

import click

from meshpass.errors import MeshpassError

from .shared import batch_option, cluster_option, format_option, full_option, require_stat_alone, say

if TYPE_CHECKING:
    from meshpass.costs.cluster import Cluster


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
@cluster_option()
@click.option("--exit-code", is_flag=True, help="Exit with 1 if anything differs.")
@format_option("markdown", "html")
def diff(
    a: str,
    b: str | None,
    ranks: tuple[int, ...],
    full: bool,
    stat: bool,
    batch: int | None,
    cluster: "Cluster | None",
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
    from meshpass.diffing.selection import Selection
    from meshpass.diffing.settings import changed_settings

    from .budget import cost_notes
    from .render.progress import Progress
    from .render.report import Report, print_report, say_notes
    from .sides import Side, compare_sides, manifest_notes, measure_sides

    if len(ranks) > 2 or (b is None and len(ranks) != 2):
        raise MeshpassError("give two programs with at most one --rank for each, or one job with --rank twice")
    if a == b == "-":
        raise MeshpassError("only one of the two programs can come from standard input")
    require_stat_alone(stat, output_format, {"--full": full})
    old = Side(a)
    new = old if b is None else Side(b)
    selection = Selection(**filters)
    settings = tuple(changed_settings(old.manifest, new.manifest))
    costs, tables = None, stat or batch is not None or cluster is not None
    with Progress() as progress:
        progress.stage("comparing")
        difference, (first, second), notes = compare_sides(old, new, ranks, selection, settings)
        wants_costs = tables or output_format in ("markdown", "html")
        if wants_costs or settings:
            progress.stage("measuring")
            try:
                costs = measure_sides(old, new, (first, second) if ranks else (None, None), batch, cluster)
            except MeshpassError as error:
                if wants_costs:
                    raise
                notes.append(f"there are no costs, since {error}")
    manifests = [] if selection else manifest_notes(old, new)
    notes += manifests
    if costs is not None:
        notes += costs.notes() + cost_notes(max(costs.after, costs.before, key=lambda side: side.takes_batch), batch)
        notes += ["the costs are of the whole programs, whatever the filters"] * bool(selection)
    earlier, pipeline = (side.manifest.pipeline for side in (old, new))
    added = pipeline[len(earlier) :] if pipeline[: len(earlier)] == earlier else ()
    names = (f"{a}, rank {first}", f"{b or a}, rank {second}") if len(ranks) == 2 else (a, b or a)
    report = Report(
        *names,
        difference,
        second,
        new.manifest,
        added,
        costs,
        tuple(notes),
        full,
        selection=selection,
        settings=settings,
    )
    print_report(report, output_format, ops=not stat, tables=tables or bool(settings))
    if output_format == "terminal":
        say_notes(report, output_format)
        if not (difference or manifests):
            same = "the programs are the same" if settings else "there are no differences"
            say("note", f"no difference fits the filters {selection}" if selection else same)
    raise SystemExit(1 if exit_code and (difference or manifests) else 0)
