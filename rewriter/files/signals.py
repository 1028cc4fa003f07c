"""Signals while output is being written."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_ENDING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class _Ended(BaseException):
    """Holds the signal's number."""


@contextmanager
def unwinding() -> Iterator[None]:
    """A signal that would end the process at once ends it after the block's clean-up."""

    def unwind(number: int, _: object) -> None:
        raise _Ended(number)

    try:
        with _handled(unwind, lambda before: before == signal.SIG_DFL):
            yield
    except _Ended as ended:
        signal.raise_signal(ended.args[0])
        raise SystemExit(128 + ended.args[0]) from None  # a container's first process outlives its own signal


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals wait for the block's end. A mask would not do: numpy's threads would take them."""
    waiting: list[int] = []
    try:
        with _handled(lambda number, _: waiting.append(number), lambda before: before not in (None, signal.SIG_IGN)):
            yield
    finally:
        for number in waiting:
            signal.raise_signal(number)


@contextmanager
def _handled(handler: Callable[[int, Any], None], replaces: Callable[[object], bool]) -> Iterator[None]:
    with ExitStack() as restore:
        for number in _ENDING if threading.current_thread() is threading.main_thread() else ():
            if replaces(signal.getsignal(number)):
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield
