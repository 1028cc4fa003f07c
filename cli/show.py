"""`meshpass show`."""

import click

from meshpass.cli.shared import format_option, print_json, startup_option


@click.command(short_help="Print a program, one op a line.")
@click.argument("program")
@startup_option
@click.option("--rank", type=int, default=0, help="The rank of a job to show.")
@click.option("--vars", "variables", is_flag=True, help="List the variables too.")
@format_option()
def show(program: str, startup: str | None, rank: int, variables: bool, output_format: str) -> None:
    """Print PROGRAM and its startup, one op a line."""
    from meshpass.cli.render.listing import print_program, program_json
    from meshpass.cli.render.pager import paged
    from meshpass.cli.render.progress import Progress
    from meshpass.files.load import Stored
    from meshpass.files.save import demand_rank

    stored = Stored(program, startup)
    demand_rank(stored.ranks, rank)
    with Progress() as progress:
        progress.stage("reading")
        programs = stored.programs(rank)
    if output_format == "json":
        print_json({title: program_json(shown) for title, shown in programs.items()})
    else:
        with paged():
            for title, shown in programs.items():
                print_program(title, shown, variables)
