"""The `meshpass` command. Each command imports what it needs when it runs, so that help is instant."""

import atexit
import gc
import io
import os
import signal
import sys
from typing import TYPE_CHECKING, Any, TextIO

import click

from meshpass.errors import MeshpassError
from meshpass.version import VERSION

from .apply import apply
from .check import check
from .diff import diff
from .passes import passes
from .plan import plan
from .shared import say
from .show import show
from .stats import stats
from .verify import verify

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class Commands(click.Group):
    """Turns every failure into one message and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except MeshpassError as error:
            say("error", str(error))
            ctx.exit(2)
        except KeyboardInterrupt:
            ctx.exit(130)
        except OSError as error:
            # Python flushes once more at exit, and would complain again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            say("error", str(error))
            ctx.exit(2)
        except (click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except Exception as error:
            if os.environ.get("MESHPASS_TRACEBACK"):
                raise
            say("error", _unexpected(error))
            ctx.exit(2)


def _unexpected(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "there is not enough memory for this program"
    detail = " ".join(str(error).split())[:200]
    return (
        f"meshpass {VERSION} failed unexpectedly ({type(error).__name__}: {detail}). "
        "Please report it, with the command and what it prints under MESHPASS_TRACEBACK=1"
    )


@click.group(
    cls=Commands,
    commands=[apply, plan, diff, show, stats, check, verify, passes],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION, message="meshpass %(version)s")
def cli() -> None:
    """Rewrite saved PaddlePaddle programs for mixed precision and parallel training.

    PROGRAM is a file (binary or text), a Paddle path prefix, a folder, - or example:NAME.
    """


class _Pipe(io.FileIO):
    """Drops what its reader no longer wants, so that `| head` neither complains nor changes the exit code."""

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return memoryview(data).nbytes


def _outliving_its_reader(stream: TextIO | None) -> TextIO:
    if stream is None:  # closed, as by >&-
        return open(os.devnull, "w", encoding="utf-8", errors="backslashreplace")
    if not isinstance(stream, io.TextIOWrapper) or stream.isatty():
        return stream
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, "backslashreplace", line_buffering=stream.line_buffering)


def _unwind(number: int, _: object) -> None:
    """Lets clean-up run, and then ends the process by the same signal."""
    signal.signal(number, signal.SIG_IGN)  # `timeout` sends two, and the second would cut the clean-up short
    atexit.register(signal.raise_signal, number)
    atexit.register(signal.signal, number, signal.SIG_DFL)  # the last one registered runs first
    raise SystemExit(128 + number)


def main() -> None:
    sys.stdout, sys.stderr = map(_outliving_its_reader, (sys.stdout, sys.stderr))
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores one
            signal.signal(number, _unwind)
    if "_MESHPASS_COMPLETE" in os.environ:
        from .completion import add_completions

        add_completions(cli)
    gc.disable()  # programs are large graphs without cycles, which the collector would walk again and again
    try:
        cli(prog_name="meshpass")
    except SystemExit as ending:
        # Its traceback holds the programs and this frame. A frozen cycle spares Python freeing them one by one.
        _cycle = ending
        gc.freeze()
        raise
