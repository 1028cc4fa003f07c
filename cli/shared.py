"""Options and output that several commands share."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from meshpass.errors import MeshpassError

if TYPE_CHECKING:
    from meshpass.costs.cluster import Cluster

Command = TypeVar("Command", bound=Callable[..., Any])

_COLOURS = {"error": "red", "warning": "yellow"}

startup_option = click.option("--startup", metavar="FILE", help="The startup program, if PROGRAM is not a folder.")
full_option = click.option("--full", is_flag=True, help="Show every change, instead of folding repeats.")
batch_option = click.option(
    "--batch", type=click.IntRange(1, 2**40), metavar="N", help="One rank's micro-batch, for the costs.  [default: 1]"
)


def _size(text: str) -> int:
    from meshpass.syntax import parse_size

    try:
        return parse_size(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a size such as 40GB or 40GiB") from None


max_memory_option = click.option(
    "--max-memory", type=_size, metavar="SIZE", help="Exit with 1 if the fullest rank needs more, as in 40GB."
)


def _cluster(context: click.Context, _: click.Parameter, text: str | None) -> "Cluster | None":
    if text is None or context.resilient_parsing:
        return None
    from meshpass.costs.cluster import cluster_of

    return cluster_of(text)


def cluster_option(*, required: bool = False) -> Callable[[Command], Command]:
    purpose = "The machines" if required else "Estimate the step time on these machines"
    words = f"{purpose}: a name such as 64xA100-80GB, or a TOML file."
    return click.option("--cluster", callback=_cluster, required=required, metavar="CLUSTER", help=words)


def format_option(*more: str) -> Callable[[Command], Command]:
    choices = click.Choice(["terminal", "json", *more], case_sensitive=False)
    return click.option("--format", "output_format", type=choices, default="terminal", help="The form of the report.")


def require_stat_alone(stat: bool, output_format: str, listings: dict[str, bool]) -> None:
    """`listings` says which of the flags that ask for ops were given."""
    for flag, given in (listings | {"--format html": output_format == "html"}).items():
        if stat and given:
            raise MeshpassError(f"--stat leaves out the ops, and {flag} shows them. Give only one")


def say(kind: str, message: str) -> None:
    """A message on stderr. It may quote a user's file, so it is made printable."""
    from meshpass.text import printable

    sys.stdout.flush()  # so that the two streams keep their order in one log
    label = click.style(f"{kind}:", fg=_COLOURS.get(kind, "cyan"), bold=True)
    text = "\n  ".join(map(printable, message.split("\n")))
    click.echo(f"{label} {text}", err=True, color=False if os.environ.get("NO_COLOR") else None)


def is_one_stream() -> bool:
    """Whether stdout and stderr go to one terminal, pipe or file, as with 2>&1."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except OSError:  # a stream in memory has no file
        return False


def say_all(notes: Iterable[str], warnings: Iterable[str]) -> None:
    """The warnings come last, where they stay in view."""
    for note in notes:
        say("note", note)
    for warning in warnings:
        say("warning", warning)


def print_json(data: object) -> None:
    import json

    click.echo(json.dumps(data, indent=2))
