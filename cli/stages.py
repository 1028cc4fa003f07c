"""For work on meshpass itself: the diff that each pass and each stage made, on stderr."""

import sys
from contextlib import redirect_stdout

from meshpass.diffing import compare
from meshpass.ir.job import Job
from meshpass.ir.tracing import OBSERVER

from .render.lines import Page
from .render.terminal import print_diff


def print_stages(job: Job) -> None:
    """From now on, starting with this job."""

    def show(name: str, result: Job) -> None:
        nonlocal job
        with redirect_stdout(sys.stderr):
            page = Page()
            page.line(f"== {name}", "title")
            print_diff(page, compare(job.programs, result.programs))
        job = result

    OBSERVER.set(show)
