"""A report that fits a pull-request comment."""

import re
from collections.abc import Iterator, Sequence

from meshpass.diffing import counted, printable

from .report import Report
from .rows import MARKS, DiffRow, rows
from .tables import Table

MOST_BYTES = 60_000  # GitHub takes 65,536 characters, and a workflow may add a few
_LONGEST_TEXT = 400
_MOST_ITEMS = 20
_PLAIN = re.compile(r"[A-Za-z0-9 ,%+()-]*(?:(?:: |\.\d)[A-Za-z0-9 ,%+()-]*)*")
_MARKS = MARKS | {"changed": "!", "moved": "!"}  # the mark that GitHub colours


def markdown(report: Report, ops: bool = True) -> str:
    ranks = report.costs[1].mesh.ranks if report.costs else 1
    summary = f"{counted(len(report.diff.changes), 'op')} and {counted(len(report.diff.variables), 'variable')} differ"
    lines = [f"### meshpass: {_code(report.before)} to {_code(report.after)}", ""]
    lines += [f"{summary}{f' on rank {report.rank} of {ranks}' if ranks > 1 else ''}.", ""]
    if report.warnings:
        lines += [f"**{counted(len(report.warnings), 'warning')}**", "", *_items(report.warnings), ""]
    if report.pipeline:
        lines += [f"Passes: {', '.join(map(_code, report.pipeline[:_MOST_ITEMS]))}", ""]
    for table in (table for table in report.tables() if table.rows):
        lines += [*_table(table), ""]
    if report.other_notes:
        lines += [*_items(report.other_notes), ""]
    if ops and report.diff:
        lines += _listing(report, MOST_BYTES - len("\n".join(lines).encode()))
    return "\n".join(lines).rstrip() + "\n"


def _items(texts: Sequence[str]) -> list[str]:
    return [f"- {_code(' '.join(text.splitlines()))}" for text in texts[:_MOST_ITEMS]]


def _listing(report: Report, room: int) -> list[str]:
    every = [_line(row) for row in rows(report.diff, full=report.full)]
    room -= 4 * _LONGEST_TEXT  # for the fences and the last words
    kept = []
    for line in every:
        room -= len(line.encode()) + 1
        if room < 0:
            break
        kept.append(line)
    fence = "`" * max(3, _longest_run("\n".join(kept)) + 1)
    title = "Every change" if report.full else "The changes, with repeats folded"
    cut = [f"{len(every) - len(kept):,} more lines do not fit a comment. The HTML report has them.", ""]
    block = [f"{fence}diff", *kept, fence, ""]
    return [f"<details><summary>{title}</summary>", "", *block, *(cut if kept != every else []), "</details>"]


def _line(row: DiffRow) -> str:
    code = "".join(text for _, text in row.pieces)
    if row.kind == "heading":
        return code
    count, note = f"x{row.times:,} " if row.times > 1 else "", f"  # {row.note}" if row.note else ""
    return _short(f"{_MARKS[row.kind]} {'    ' * row.depth}{count}{code}{note}")


def _table(table: Table) -> Iterator[str]:
    yield f"| {' | '.join(table.header)} |"
    yield "|" + "|".join("--:" if column in table.numeric else "---" for column in range(len(table.header))) + "|"
    for row in table.rows[:_MOST_ITEMS]:
        yield "| " + " | ".join(map(_cell, row)) + " |"


def _cell(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT and _PLAIN.fullmatch(text) else _code(text).replace("|", "\\|")


def _code(text: str) -> str:
    """In a code span, nothing becomes markup, a link or a mention."""
    text = _short(printable(text))
    ticks, space = "`" * (_longest_run(text) + 1), " " * ("`" in text)
    return f"{ticks}{space}{text or ' '}{space}{ticks}"


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
