"""The `meshpass` command. Each command imports what it needs when it runs, so that help is instant."""

import atexit
import gc
import io
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TextIO

import click

from meshpass.cli.apply import apply
from meshpass.cli.check import check
from meshpass.cli.diff import diff
from meshpass.cli.passes import passes
from meshpass.cli.shared import say
from meshpass.cli.show import show
from meshpass.cli.stats import stats
from meshpass.cli.verify import verify
from meshpass.errors import MeshpassError
from meshpass.version import VERSION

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
    commands=[apply, diff, show, stats, check, verify, passes],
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


def main() -> None:
    sys.stdout, sys.stderr = map(_outliving_its_reader, (sys.stdout, sys.stderr))
    if "_MESHPASS_COMPLETE" in os.environ:
        from meshpass.cli.completion import add_completions

        add_completions(cli)
    gc.disable()  # programs are large graphs without cycles, which the collector would walk again and again
    try:
        cli(prog_name="meshpass")
    except SystemExit as ending:
        # Its traceback still holds the programs. Freeing them one object at a time would take a twentieth of the run.
        atexit._run_exitfuncs()
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(int(ending.code or 0))
