"""`meshpass show`."""

import click

from .shared import format_option, print_json, startup_option


@click.command(short_help="Print a program, one op a line.")
@click.argument("program")
@startup_option
@click.option("--rank", type=int, default=0, help="The rank of a job to show.")
@click.option("--vars", "variables", is_flag=True, help="List the variables too.")
@format_option()
def show(program: str, startup: str | None, rank: int, variables: bool, output_format: str) -> None:
    """Print PROGRAM and its startup, one op a line."""
    from meshpass.files.load import Stored
    from meshpass.files.save import require_rank

    from .render.lines import paged
    from .render.listing import print_program, program_json
    from .render.progress import Progress

    stored = Stored(program, startup)
    require_rank(stored.ranks, rank)
    with Progress() as progress:
        progress.stage("reading")
        programs = stored.programs(rank)
    if output_format == "json":
        print_json({title: program_json(shown) for title, shown in programs.items()})
    else:
        with paged() as page:
            for title, shown in programs.items():
                print_program(page, title, shown, variables)
