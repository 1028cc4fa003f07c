"""The stage that a command has reached. Rich shows it on stderr, if that is a terminal."""

import sys
import time
from itertools import pairwise

from rich.console import Console
from rich.text import Text

from meshpass.diffing import printable


class Progress:
    """A context in which work goes by in stages. It times them, whether or not they are shown."""

    def __init__(self) -> None:
        self._status = Console(stderr=True).status("", spinner="line")
        self._starts: list[tuple[str, float]] = []

    def __enter__(self) -> "Progress":
        if sys.stderr.isatty():
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._starts.append(("", time.perf_counter()))
        self._status.stop()

    def stage(self, title: str) -> None:
        self._starts.append((title, time.perf_counter()))
        self._status.update(Text(printable(title)))

    def show(self, done: int, total: int, title: str) -> None:
        """For work that counts its own steps."""
        self._status.update(Text(f"{printable(title)} ({done + 1}/{total})"))

    def seconds(self) -> list[tuple[str, float]]:
        return [(title, end - start) for (title, start), (_, end) in pairwise(self._starts)]
