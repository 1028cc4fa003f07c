"""The diff, on a terminal or in a pipe."""

from meshpass.cli.render.lines import Page
from meshpass.cli.render.rows import MARKS, rows
from meshpass.diffing import Diff


def print_diff(diff: Diff, context: int = 3, *, full: bool = False) -> None:
    """Prints nothing when nothing differs."""
    page = Page()
    for row in rows(diff, full=full, context=context):
        if row.kind == "heading":
            page.line(row.pieces[0][1], "heading")
        else:
            count = [("count", f"x{row.times:,}"), ("plain", " ")] if row.times > 1 else []
            page.code((row.kind, MARKS[row.kind]), row.depth, [*count, *row.pieces], row.note)
