"""Progress on stderr: only on a terminal, and only once the work has taken a second."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from meshpass.diffing.text import printable

_DELAY = 1.0
_BAR = 20

Show = Callable[[int, int, str], None]  # steps done, steps in all, and the one that starts


@contextmanager
def progress() -> Iterator[Show]:
    if not sys.stderr.isatty():
        yield lambda done, total, title: None
        return
    line, due, lock = "", threading.Event(), threading.Lock()

    def draw() -> None:
        with lock:
            due.set()
            sys.stderr.write(f"\r\x1b[K{line[:79]}")
            sys.stderr.flush()

    def show(done: int, total: int, title: str) -> None:
        nonlocal line
        filled = _BAR * done // max(total, 1)
        line = f"[{'#' * filled}{'.' * (_BAR - filled)}] {printable(title)}"
        if due.is_set():
            draw()

    timer = threading.Timer(_DELAY, draw)
    timer.start()
    try:
        yield show
    finally:
        timer.cancel()
        timer.join()
        if due.is_set():
            sys.stderr.write("\r\x1b[K")
