"""For work on meshpass itself: a view of the job after each pass and each stage."""

from collections.abc import Callable
from contextvars import ContextVar

from .job import Job

OBSERVER: ContextVar[Callable[[str, Job], None] | None] = ContextVar("observer", default=None)


def observed(name: str, result: Job) -> Job:
    if (observer := OBSERVER.get()) is not None:
        observer(name, result)
    return result
