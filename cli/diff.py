"""`meshpass diff`."""

import click

from meshpass.cli.shared import format_option, print_json, say


@click.command(short_help="Show what differs between two programs or jobs.")
@click.argument("a")
@click.argument("b")
@click.option("--rank", type=int, default=0, help="The rank of a job to compare.")
@format_option()
def diff(a: str, b: str, rank: int, output_format: str) -> None:
    """Show every op that differs between the programs or jobs A and B."""
    from meshpass.diffing import compare
    from meshpass.files.load import Stored
    from meshpass.files.save import demand_rank

    sides = Stored(a), Stored(b)
    demand_rank(max(side.ranks for side in sides), rank)
    before, after = (side.programs(rank if side.ranks > 1 else 0) for side in sides)
    if before.keys() != after.keys():
        say("note", "only one side has a startup program, so the main programs alone are compared")
        before, after = {"main": before["main"]}, {"main": after["main"]}
    difference = compare(before, after)
    if output_format == "json":
        print_json(difference.to_json())
    elif difference:
        from meshpass.cli.render.terminal import print_diff

        print_diff(difference)
    else:
        say("note", "there are no differences")
