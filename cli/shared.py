"""Options and output that several commands share."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

startup_option = click.option("--startup", metavar="FILE", help="The startup program, if PROGRAM is not a folder.")


def format_option(*more: str) -> Callable[[Command], Command]:
    choices = click.Choice(["terminal", "json", *more], case_sensitive=False)
    return click.option("--format", "output_format", type=choices, default="terminal", help="The form of the report.")


def say(kind: str, message: str) -> None:
    """A message on stderr. It may quote a user's file, so it is made printable."""
    from meshpass.diffing.text import printable

    label = click.style(f"{kind}:", fg="red" if kind == "error" else "yellow", bold=True)
    text = "\n  ".join(map(printable, message.split("\n")))
    click.echo(f"{label} {text}", err=True, color=False if os.environ.get("NO_COLOR") else None)


def print_json(data: object) -> None:
    import json

    click.echo(json.dumps(data, indent=2))
