"""Tables on a terminal."""

from meshpass.cli.render.lines import Page, encodable
from meshpass.cli.render.tables import Table

_GAP = "   "
_COLOURS = {"inserted": "green", "removed": "red", "changed": "yellow", "moved": "magenta", "peak": "bold"}


def print_tables(*tables: Table) -> None:
    """With a blank line between them. One that has no rows is left out."""
    page = Page()
    for index, table in enumerate(table for table in tables if table.rows):
        if index:
            page.line()
        (_fitted if page.width else _plain)(page, table)


def _plain(page: Page, table: Table) -> None:
    """In a pipe, lines stay whole and end in no spaces."""
    rows = [[encodable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        _GAP.join(
            cell.rjust(n) if at in table.numeric else cell.ljust(n) for at, (cell, n) in enumerate(zip(row, widths))
        )
        for row in rows
    ]
    for line in (lines[0], "-" * len(lines[0]), *lines[1:]):
        page.line(line.rstrip())


def _fitted(page: Page, table: Table) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table as Grid
    from rich.text import Text

    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, title in enumerate(table.header):
        numeric = column in table.numeric
        style = _COLOURS.get(title)
        grid.add_column(title, justify="right" if numeric else "left", style=style, overflow="fold", no_wrap=numeric)
    for row in table.rows:
        grid.add_row(*(Text(encodable(cell)) for cell in row))
    Console(force_terminal=page.colour, width=page.width).print(grid)
