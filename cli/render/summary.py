"""Tables on a terminal."""

from meshpass.cli.render.lines import Page, encodable
from meshpass.cli.render.tables import Table

_COLOURS = {"inserted": "green", "removed": "red", "changed": "yellow", "moved": "magenta", "peak": "bold"}


def print_tables(*tables: Table) -> None:
    """With a blank line between them. One that has no rows is left out."""
    from rich import box
    from rich.console import Console
    from rich.table import Table as Grid
    from rich.text import Text

    page = Page()
    console = Console(force_terminal=page.colour, width=page.width or 120)
    for index, table in enumerate(table for table in tables if table.rows):
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for column, title in enumerate(table.header):
            numeric = column in table.numeric
            grid.add_column(
                title,
                justify="right" if numeric else "left",
                style=_COLOURS.get(title),
                overflow="fold",
                no_wrap=numeric,
            )
        for row in table.rows:
            grid.add_row(*(Text(encodable(cell)) for cell in row))
        if index:
            page.line()
        with console.capture() as drawn:
            console.print(grid)
        for line in drawn.get().splitlines():
            page.line(line.rstrip())
