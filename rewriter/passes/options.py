"""A pass's options: from text or TOML values to its typed fields, and back."""

import dataclasses
import os
import types
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, NewType

from ..errors import MeshpassError
from ..syntax import parse_size, suggestion
from .base import Pass

Size = NewType("Size", int)  # bytes

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_SHORT_FORMS = {"fp16": "float16", "bf16": "bfloat16"}
_LARGEST = {int: 2**31 - 1, float: 3.4e38}  # options end up in Paddle's 32-bit attributes


class Option(NamedTuple):
    name: str
    type: Any
    default: Any
    help: str
    alias: str | None
    least: float | None


def options_of(cls: type[Pass]) -> list[Option]:
    hints, options = typing.get_type_hints(cls), []
    for field in dataclasses.fields(cls):
        kind, said = _without_none(hints[field.name]), field.metadata.get
        options.append(Option(field.name, kind, field.default, said("help", ""), said("alias"), said("least")))
    return options


def build(cls: type[Pass], given: Iterable[tuple[str, object]]) -> Pass:
    known = {name: option for option in options_of(cls) for name in (option.name, option.alias) if name}
    values: dict[str, object] = {}
    for key, value in given:
        option = known.get(key.lower().replace("-", "_"))
        if option is None:
            offer = f"It takes {', '.join(known)}." if known else "It takes none."
            raise MeshpassError(f"{cls.name} has no option {key}. {offer}{suggestion(key, known)}")
        if option.name in values:
            raise MeshpassError(f"{cls.name}: {option.name} is given twice")
        try:
            values[option.name] = converted = _convert(option.type, value)
        except ValueError:
            raise MeshpassError(
                f"{cls.name}: {key} must be {describe(option.type)}, not {format_value(value)!r}"
            ) from None
        if option.least is not None and converted < option.least:
            raise MeshpassError(f"{cls.name}: {key} must be at least {option.least}, not {format_value(value)}")
    for option in known.values():
        if option.default is dataclasses.MISSING and option.name not in values:
            raise MeshpassError(f"{cls.name} needs the option {option.name}: {describe(option.type)}")
    return cls(**values)


def with_files_in(folder: Path, instance: Pass) -> Pass:
    """The pass with its relative paths taken from this folder."""
    values = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    files: dict[str, Any] = {name: folder / value for name, value in values.items() if isinstance(value, Path)}
    return dataclasses.replace(instance, **files)


def format_pass(instance: Pass) -> str:
    """The pass as `-p` takes it, with the options that are not at their defaults."""
    values = ((option, getattr(instance, option.name)) for option in options_of(type(instance)))
    given = ",".join(f"{option.name}={format_value(value)}" for option, value in values if value != option.default)
    return f"{instance.name}:{given}" if given else instance.name


def format_value(value: object) -> str:
    if isinstance(value, tuple | list):
        return "+".join(map(format_value, value))
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0").replace("e+", "e") if isinstance(value, float) else str(value)


def describe(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return " or ".join(map(str, typing.get_args(kind)))
    if typing.get_origin(kind) is tuple:
        return f"a list joined by +, each {describe(typing.get_args(kind)[0])}"
    words = {bool: "true or false", int: "a whole number", float: "a number", Size: "a size such as 40GB or 512MiB"}
    return words.get(kind, "a file" if kind is Path else "a name")


def _without_none(kind: Any) -> Any:
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return next(member for member in typing.get_args(kind) if member is not type(None))
    return kind


def _convert(kind: Any, value: object) -> Any:
    """Raises ValueError where the value does not fit."""
    if typing.get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else format_value(value).split("+")
        return tuple(_convert(typing.get_args(kind)[0], item) for item in items)
    text = format_value(value).strip()
    if not text or isinstance(value, list | tuple | dict):
        raise ValueError(text)
    if typing.get_origin(kind) is Literal or kind is bool:
        choices = _TRUTH if kind is bool else {str(choice): choice for choice in typing.get_args(kind)}
        word = _SHORT_FORMS.get(text.lower(), text.lower())
        if word not in choices:
            raise ValueError(text)
        return choices[word]
    if kind is Path:
        return Path(os.path.expanduser(text))  # a shell leaves a ~ inside a word as it is
    converted = parse_size(text) if kind is Size else kind(text)
    if kind in _LARGEST and not abs(converted) <= _LARGEST[kind]:  # nor is NaN
        raise ValueError(text)
    return converted
