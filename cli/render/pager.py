"""Send output that does not fit the terminal through a pager."""

import io
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress


class _Screen(io.TextIOWrapper):
    def isatty(self) -> bool:
        return True


@contextmanager
def paged() -> Iterator[None]:
    """`MESHPASS_PAGER` or else `PAGER` names it. An empty one turns paging off."""
    command = os.environ.get("MESHPASS_PAGER", os.environ.get("PAGER", "less"))
    if not (sys.stdout.isatty() and sys.stdin.isatty() and command) or os.environ.get("TERM") == "dumb":
        yield
        return
    held = io.BytesIO()
    screen = _Screen(held, sys.stdout.encoding, write_through=True)
    with redirect_stdout(screen):
        yield
    output = held.getvalue()
    if output.count(b"\n") < shutil.get_terminal_size().lines or not _page(command, output):
        sys.stdout.write(output.decode(screen.encoding))


def _page(command: str, output: bytes) -> bool:
    try:
        pager = subprocess.Popen(shlex.split(command), stdin=subprocess.PIPE, env={"LESS": "FRX", **os.environ})
    except (OSError, ValueError, IndexError):
        return False
    assert pager.stdin is not None
    with suppress(BrokenPipeError, KeyboardInterrupt), pager.stdin:
        pager.stdin.write(output)
    while pager.poll() is None:
        with suppress(KeyboardInterrupt):  # it is meant for the pager, which has the terminal
            pager.wait()
    return True
