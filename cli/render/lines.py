"""Writes styled lines of code to stdout. It uses plain escapes, since Rich takes seconds for 20,000 lines."""

import io
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

import click
from rich.cells import cell_len

Piece = tuple[str, str]  # a style, and printable text

_CODES = {
    "inserted": "32",
    "removed": "31",
    "changed": "33",
    "moved": "35",
    "old": "1;31",
    "new": "1;32",
    "type": "1",
    "title": "1",
    "heading": "36",
    "faint": "2",
    "count": "1;36",
}
_NARROWEST = 20
_HANG = 4


def encodable(text: str) -> str:
    """`text` with escapes for what stdout cannot encode."""
    if text.isascii():
        return text
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class Page:
    """Stdout. In a pipe there is no colour, and lines stay whole unless COLUMNS is set."""

    def __init__(self, buffer: TextIO | None = None) -> None:
        self.stream = buffer or sys.stdout
        terminal = sys.stdout.isatty()
        self.colour = terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        wraps = terminal or os.environ.get("COLUMNS")
        self.width = max(shutil.get_terminal_size().columns, _NARROWEST) if wraps else None

    def line(self, text: str = "", style: str = "plain") -> None:
        self._write([(style, encodable(text))])

    def code(self, mark: Piece, depth: int, pieces: Sequence[Piece], note: str = "") -> None:
        """A line with a mark in the margin and a comment at its end. Wrapped parts hang under it."""
        indent = min(_HANG * depth, (self.width or 160) // 3)
        margin = (mark[0], mark[1] + " " * (1 + indent))
        code = [(style, encodable(text)) for style, text in pieces]
        comment = [("faint", encodable(f"# {note}"))] if note else []
        room = self.width - len(margin[1]) if self.width else sys.maxsize
        rows = _wrap(code, room, room - _HANG)
        if comment and _cells(rows[-1] + comment) + 2 <= room - _HANG * (len(rows) > 1):
            rows[-1] += [("plain", "  "), *comment]
        elif comment:
            rows += _wrap(comment, room - _HANG, room - _HANG)
        self._write([margin, *rows[0]])
        for row in rows[1:]:
            self._write([("plain", " " * (len(margin[1]) + _HANG)), *row])

    def _write(self, pieces: Iterable[Piece]) -> None:
        parts = []
        current = None
        for style, text in pieces:
            if self.colour and (code := _CODES.get(style)) != current:
                parts.append(f"\x1b[0;{code}m" if code else "\x1b[0m")
                current = code
            parts.append(text)
        self.stream.write("".join(parts) + ("\x1b[0m\n" if current else "\n"))


@contextmanager
def paged() -> Iterator[Page]:
    """A page that goes through the user's pager when the block ends."""
    buffer = io.StringIO()
    yield (page := Page(buffer))
    os.environ.setdefault("LESS", "FRX")  # as git does: less shows colour, and quits if one screen is enough
    if "MESHPASS_PAGER" in os.environ:
        os.environ["PAGER"] = os.environ["MESHPASS_PAGER"] or "cat"
    if text := buffer.getvalue():
        click.echo_via_pager(text.removesuffix("\n"), color=page.colour)


def _cells(pieces: Iterable[Piece]) -> int:
    return cell_len("".join([text for _, text in pieces]))


def _wrap(pieces: list[Piece], first: int, later: int) -> list[list[Piece]]:
    """Rows that fit: broken at spaces, and within a word only when it is longer than a row."""
    if _cells(pieces) <= first:
        return [pieces]
    text = "".join([text for _, text in pieces])
    rows: list[list[Piece]] = []
    remaining = pieces[::-1]
    start = 0
    while start < len(text):
        end = _row_end(text, start, later if rows else first)
        rows.append(_take(remaining, end - start))
        start = end
        if text.startswith(" ", end):
            _take(remaining, 1)
            start += 1
    return rows


def _row_end(text: str, start: int, room: int) -> int:
    end = min(start + room, len(text))
    while end > start + 1 and cell_len(text[start:end]) > room:
        end -= 1
    if end == len(text):
        return end
    # Between arguments is best; then any space; then before the first argument.
    for separator, keep in ((", ", 1), (" ", 0), ("(", 1)):
        found = text.rfind(separator, start + room // 3, end + len(separator) - keep)
        if found > start:
            return found + keep
    return end


def _take(remaining: list[Piece], length: int) -> list[Piece]:
    """Removes the next `length` characters from a stack of pieces."""
    taken = []
    while length:
        style, text = remaining.pop()
        if len(text) > length:
            remaining.append((style, text[length:]))
            text = text[:length]
        taken.append((style, text))
        length -= len(text)
    return taken
