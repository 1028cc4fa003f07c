"""The `meshpass` command. Each command imports what it needs when it runs, so that help is instant."""

import gc
import os
import sys
from typing import Any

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


class Commands(click.Group):
    """Turns every expected failure into one message and an exit code."""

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
            if isinstance(error, BrokenPipeError):
                ctx.exit(0)
            say("error", str(error))
            ctx.exit(2)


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


def main() -> None:
    gc.disable()  # programs are large graphs without cycles, which the collector would walk again and again
    cli(prog_name="meshpass")
