"""The stage that a command has reached. Rich shows it on stderr, if that is a terminal."""

import sys
import time
from itertools import pairwise

from rich.console import Console
from rich.text import Text

from meshpass.text import printable


class Progress:
    """A context in which work goes by in stages. It times them, whether or not they are shown."""

    def __init__(self) -> None:
        self._status = Console(stderr=True).status("", spinner="line") if sys.stderr.isatty() else None
        self._starts: list[tuple[str, float]] = []

    def __enter__(self) -> "Progress":
        if self._status:
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._starts.append(("", time.perf_counter()))
        if self._status:
            self._status.stop()

    def stage(self, title: str) -> None:
        self._starts.append((title, time.perf_counter()))
        self._say(title)

    def show(self, done: int, total: int, title: str) -> None:
        """For work that counts its own steps."""
        self._say(f"{title} ({done + 1}/{total})")

    def _say(self, text: str) -> None:
        if self._status:
            self._status.update(Text(printable(text)))

    def seconds(self) -> list[tuple[str, float]]:
        return [(title, end - start) for (title, start), (_, end) in pairwise(self._starts)]
