"""Progress on stderr: only on a terminal, and only once the work has taken a second."""

import sys
import threading
import time

from meshpass.diffing.text import printable

_DELAY = 1.0
_BAR = 20


class Progress:
    """A context in which work goes by in stages. It times them, whether or not they are shown."""

    def __init__(self, stages: int = 1) -> None:
        self.stages = stages
        self.seconds: list[tuple[str, float]] = []  # of the stages that have ended
        self._current: tuple[str, float] | None = None
        self._line, self._due, self._lock = "", False, threading.Lock()
        self._timer = threading.Timer(_DELAY, self._draw) if sys.stderr.isatty() else None

    def __enter__(self) -> "Progress":
        if self._timer is not None:
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._end_stage()
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        if self._due:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()

    def stage(self, title: str) -> None:
        """The next stage starts."""
        self._end_stage()
        self._current = title, time.perf_counter()
        self.show(len(self.seconds), self.stages, title)

    def show(self, done: int, total: int, title: str) -> None:
        """For work that counts its own steps."""
        filled = min(_BAR * done // max(total, 1), _BAR)
        self._line = f"[{'#' * filled}{'.' * (_BAR - filled)}] {printable(title)}"
        if self._due:
            self._draw()

    def _end_stage(self) -> None:
        if self._current is not None:
            self.seconds.append((self._current[0], time.perf_counter() - self._current[1]))
            self._current = None

    def _draw(self) -> None:
        with self._lock:
            self._due = True
            sys.stderr.write(f"\r\x1b[K{self._line[:79]}")
            sys.stderr.flush()
