"""A report for a pull-request comment. What is not folded fits on a screen."""

import re
from collections.abc import Iterator, Sequence

from meshpass.text import counted, printable

from .report import Report
from .rows import MARKS, DiffRow, rows
from .tables import INDENT, Table, settings_table, stage_table

MOST_BYTES = 60_000  # GitHub takes 65,536 characters, and a workflow may add a few
_LONGEST_TEXT = 400
_MOST_ITEMS = 40
_OPEN_WARNINGS, _OPEN_SETTINGS = 3, 8  # any more are folded
_PLAIN = re.compile(r"[A-Za-z0-9 ,%+()-]*(?:(?:: |\.\d)[A-Za-z0-9 ,%+()-]*)*")
_MARKS = MARKS | {"changed": "!", "moved": "!"}  # the mark that GitHub colours


def markdown(report: Report, ops: bool = True) -> str:
    lines = [f"### meshpass: {_code(report.before)} to {_code(report.after)}", "", *_head(report)]
    settings = settings_table(report.settings)
    lines += _table(settings._replace(rows=settings.rows[:_OPEN_SETTINGS]))
    if rest := settings.rows[_OPEN_SETTINGS:]:
        lines += _folded(counted(len(rest), "more setting"), _table(settings._replace(rows=rest)))
    if report.pipeline and not report.settings:
        lines += [f"Passes: {', '.join(map(_code, report.pipeline[:_MOST_ITEMS]))}", ""]
    lines += _table(report.cost_table(brief=True))
    if sizes := report.costs.notes() if report.costs else []:
        lines += _items(sizes)
    differ = f"{counted(len(report.diff.changes), 'op')} and {counted(len(report.diff.variables), 'variable')} differ"
    lines += [f"{report.sums}. {differ}{' and fit the filter' if report.selection else ''}.", ""]
    tables = report.cost_table(), report.count_table(), stage_table(report.manifest)
    lines += _folded("The costs in detail, and the ops by pass", [line for table in tables for line in _table(table)])
    if notes := [note for note in report.other_notes if note not in sizes]:
        lines += _folded(counted(len(notes), "note"), _items(notes))
    if ops and report.diff:
        lines += _listing(report, MOST_BYTES - len("\n".join(lines).encode()))
    return "\n".join(lines).rstrip() + "\n"


def _head(report: Report) -> Iterator[str]:
    if report.failures:
        yield from ("**Failed**", "", *_items(report.failures))
    if warnings := report.warnings:
        yield from (f"**{counted(len(warnings), 'warning')}**", "", *_items(warnings[:_OPEN_WARNINGS]))
        if rest := warnings[_OPEN_WARNINGS:]:
            yield from _folded(counted(len(rest), "more warning"), _items(rest))
    if report.passed:
        yield from ("**Passed**", "", *_items(report.passed))
    if report.selection:
        yield from (f"Only the changes that fit {_code(str(report.selection))} are shown.", "")


def _folded(title: str, lines: Sequence[str]) -> list[str]:
    return [f"<details><summary>{title}</summary>", "", *lines, "</details>", ""]


def _items(texts: Sequence[str]) -> list[str]:
    return [*(f"- {_code(' '.join(text.splitlines()))}" for text in texts[:_MOST_ITEMS]), "", *_left_out(texts)]


def _left_out(items: Sequence[object]) -> list[str]:
    return [f"{len(items) - _MOST_ITEMS:,} more do not fit a comment.", ""] if len(items) > _MOST_ITEMS else []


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
    return _folded(title, [*block, *(cut if kept != every else [])])


def _line(row: DiffRow) -> str:
    code = "".join(text for _, text in row.pieces)
    if row.kind == "heading":
        return code
    count, note = f"x{row.times:,} " if row.times > 1 else "", f"  # {row.note}" if row.note else ""
    return _short(f"{_MARKS[row.kind]} {'    ' * row.depth}{count}{code}{note}")


def _table(table: Table) -> list[str]:
    rule = ["--:" if column in table.numeric else "---" for column in range(len(table.header))]
    lines = [table.header, rule, *([*map(_cell, row)] for row in table.rows[:_MOST_ITEMS])]
    return [*(f"| {' | '.join(cells)} |" for cells in lines), "", *_left_out(table.rows)] if table.rows else []


def _cell(text: str) -> str:
    if text.startswith(INDENT):
        return "&emsp;" + _cell(text.lstrip())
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
