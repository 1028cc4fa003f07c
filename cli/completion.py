"""Shell completion, through click. It is imported only when a shell asks."""

import glob
import os
import typing
from collections.abc import Callable
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import click
from click.shell_completion import BashComplete, CompletionItem, add_completion_class, split_arg_string

from meshpass.errors import MeshpassError

Completer = Callable[[str], list[CompletionItem]]

_EXAMPLE = "example:"
_BREAKS = (":", "=")
_NO_SPACE = """
%(complete_func)s_options() {
    %(complete_func)s "$@"
    if [[ ${#COMPREPLY[@]} == 1 && ${COMPREPLY[0]} == *= ]]; then compopt -o nospace; fi
}
complete -o nosort -F %(complete_func)s_options %(prog_name)s
"""


def add_completions(group: click.Group) -> None:
    add_completion_class(_Bash)
    by_name: dict[str | None, Completer] = {
        **dict.fromkeys(["program", "a", "b", "serial", "job"], _programs),
        **dict.fromkeys(["startup", "recipe", "out", "report", "feeds"], _paths),
        **dict.fromkeys(["name", "passes"], _pass_names),
        "specs": _pass_specs,
    }
    for command in group.commands.values():
        for parameter in command.params:
            if parameter.name in by_name:
                parameter.type = _Completed(by_name[parameter.name])


class _Completed(click.types.StringParamType):
    def __init__(self, completer: Completer) -> None:
        self._completer = completer

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        return self._completer(incomplete)


class _Bash(BashComplete):
    """Bash cuts `amp:level=o` into five words, and replaces only the last."""

    source_template = BashComplete.source_template + _NO_SPACE
    _kept = ""

    def get_completion_args(self) -> tuple[list[str], str]:
        cursor = int(os.environ["COMP_CWORD"])
        pieces = split_arg_string(os.environ["COMP_WORDS"])[: cursor + 1]
        words = pieces[:1]
        for previous, piece in pairwise(pieces):
            if piece in _BREAKS or previous in _BREAKS:
                self._kept = words[-1] + (piece if piece in _BREAKS else "")
                words[-1] += piece
            else:
                self._kept = ""
                words.append(piece)
        if len(pieces) <= cursor:
            self._kept = ""
            words.append("")
        return words[1:-1], words[-1]

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        kept = self._kept.partition("=")[2] if self._kept.startswith("--") else self._kept
        items = super().get_completions(args, incomplete)
        return [CompletionItem(item.value.removeprefix(kept), item.type) for item in items]


def _starting(typed: str, words: list[str]) -> list[CompletionItem]:
    return [CompletionItem(word) for word in words if word.startswith(typed)]


def _paths(typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def _programs(typed: str) -> list[CompletionItem]:
    """A shell offers either paths or words, so paths win while any fits."""
    root = Path(import_module("meshpass.examples").__path__[0])
    examples = _starting(typed, sorted(_EXAMPLE + path.parent.name for path in root.glob("*/main.pdmodel")))
    return examples if examples and not glob.glob(f"{glob.escape(typed)}*") else _paths(typed)


def _pass_names(typed: str) -> list[CompletionItem]:
    from meshpass.registry import pass_names

    return _starting(typed, pass_names())


def _pass_specs(typed: str) -> list[CompletionItem]:
    from meshpass.passes.options import options_of
    from meshpass.registry import pass_class

    name, colon, rest = typed.partition(":")
    if not colon:
        return _pass_names(typed)
    try:
        options = options_of(pass_class(name))
    except MeshpassError:
        return []
    *earlier, last = rest.split(",")
    given = {item.partition("=")[0] for item in earlier}
    words = [
        f"{typed.removesuffix(last)}{option.name}={value}"
        for option in options
        if option.name not in given
        for value in (_choices(option.type) if "=" in last else [""])
    ]
    return _starting(typed, words)


def _choices(kind: object) -> list[str]:
    if typing.get_origin(kind) is typing.Literal:
        return [*map(str, typing.get_args(kind))]
    return ["true", "false"] if kind is bool else []
