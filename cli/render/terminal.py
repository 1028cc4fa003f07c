"""Tables, costs and the diff, on a terminal or in a pipe."""

from collections.abc import Iterable
from textwrap import wrap

from rich.box import SIMPLE_HEAD, Box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from meshpass.costs import Costs
from meshpass.diffing import Diff
from meshpass.text import counted, printable

from .lines import Page, encodable
from .rows import MARKS, rows
from .tables import WORSE, Table, batch_words, format_count, memory_table, period, ring_table, time_table, trains

_COLOURS = {"inserted": "green", "removed": "red", "changed": "yellow", "moved": "magenta", "peak": "bold"}
_RULED = Box(str(SIMPLE_HEAD).replace("─", "-"), ascii=True)  # a rule under the header, in any encoding
_UNWRAPPED = 10**6  # the width of a pipe
_COMMONEST = 12
_LABELS = {"failed": "old", "passed": "new", "warning": "changed"}  # and their styles


def print_head(page: Page, head: Iterable[tuple[str, str]]) -> None:
    """The labelled texts that open a report."""
    for label, text in head:
        first, *others = map(printable, text.split("\n"))
        for whole in (f"{label}: {first}", *(f"  {other}" for other in others)):
            for line in wrap(whole, page.width, subsequent_indent="  ") if page.width else [whole]:
                page.line(line, _LABELS.get(label, "title"))


def print_tables(page: Page, *tables: Table) -> None:
    """With a blank line between them. One that has no rows is left out."""
    console = Console(force_terminal=page.colour, width=page.width or _UNWRAPPED)
    for index, table in enumerate(table for table in tables if table.rows):
        grid = Grid(box=_RULED, show_edge=False, pad_edge=False)
        for column, title in enumerate(table.header):
            right, style = column in table.numeric, _COLOURS.get(title)
            heading = Text(encodable(title))  # it may name a user's file, which is no markup
            grid.add_column(heading, justify="right" if right else "left", style=style, overflow="fold", no_wrap=right)
        for row in table.rows:
            is_worse = "change" in table.header and row[table.header.index("change")].endswith(WORSE)
            grid.add_row(*(Text(encodable(cell)) for cell in row), style="red" if is_worse else None)
        if index:
            page.line()
        with console.capture() as captured:
            console.print(grid)
        page.stream.writelines(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def print_diff(page: Page, diff: Diff, context: int = 3, *, full: bool = False) -> None:
    """Prints nothing when nothing differs."""
    for row in rows(diff, full=full, context=context):
        if row.kind == "heading":
            page.line(row.pieces[0][1], "heading")
        else:
            count = [("count", f"x{row.times:,}"), ("plain", " ")] if row.times > 1 else []
            page.code((row.kind, MARKS[row.kind]), row.depth, [*count, *row.pieces], row.note)


def print_costs(costs: Costs, failure: str | None = None) -> None:
    page, figures = Page(), costs.to_json()
    if failure:
        print_head(page, [("failed", failure)])
        page.line()
    scope = f"rank {costs.ranks[0].rank} of {printable(str(costs.mesh))}: " if costs.mesh.ranks > 1 else ""
    sizes = f"{counted(figures['ops'], 'op')} in main, {counted(figures['parameters'], 'parameter')}"
    work = f"{format_count(costs.ranks[0].flops)} FLOPs {period(costs)}{batch_words(costs)}"
    roles = ", ".join(f"{count:,} {role}" for role, count in figures["ops_by_role"].items())
    lines = [(f"{scope}{sizes}, {work}", "title"), *[(roles, "plain")] * trains(costs)]
    if costs.bubble is not None:
        held = ", ".join(map(str, {rank.stage: rank.in_flight for rank in costs.ranks}.values()))
        lines.append((f"a bubble of {costs.bubble:.0%} of each update. Micro-batches in flight: {held}", "plain"))
    for text, style in lines:
        for line in wrap(text, page.width) if page.width else [text]:
            page.line(line, style)
    page.line()
    types = [[name, f"{count:,}"] for name, count in figures["ops_by_type"].items()]
    if rest := list(figures["ops_by_type"].values())[_COMMONEST:]:
        types[_COMMONEST:] = [[counted(len(rest), "other type"), f"{sum(rest):,}"]]
    print_tables(
        page, Table(["type", "ops"], types, range(1, 2)), memory_table(costs), ring_table(costs), time_table(costs)
    )
