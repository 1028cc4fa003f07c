"""A table of what each pass did."""

from collections.abc import Sequence

from meshpass.cli.render.lines import Page, encodable
from meshpass.diffing import Diff, Kind, Tally, printable

_COLUMNS: dict[Kind, str] = {"inserted": "green", "removed": "red", "changed": "yellow", "moved": "magenta"}
_COMMONEST = 3


def print_summary(diff: Diff, passes: Sequence[str]) -> None:
    """A row for each of `passes`, then for any other pass that the diff names, then for unexplained changes."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("pass", overflow="fold")
    for kind, colour in _COLUMNS.items():
        table.add_column(kind, justify="right", style=colour, no_wrap=True)
    table.add_column("most inserted", overflow="fold")
    tallies = diff.by_pass()
    for name in dict.fromkeys([*passes, *sorted(tallies, key=lambda name: name is None)]):
        tally = tallies.get(name, Tally())
        types = ", ".join(f"{count:,} {op_type}" for op_type, count in tally.inserted_types.most_common(_COMMONEST))
        cells = ["(other)" if name is None else name, *(f"{tally.kinds[kind]:,}" for kind in _COLUMNS), types]
        table.add_row(*(Text(encodable(printable(cell))) for cell in cells))
    page = Page()
    Console(force_terminal=page.colour, width=page.width or 120).print(table)
