"""Passes by name: ours, and those that other packages offer through the entry point group `meshpass.passes`."""

from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

from . import passes
from .errors import MeshpassError
from .passes.base import Pass
from .passes.options import build
from .syntax import as_in_files, suggestion

# The modules of `passes` that hold no pass, and that any pass may import.
SHARED_BY_PASSES = frozenset({"base", "merging", "options", "pruning", "shards", "splitting"})
# An order that always works. A pass that can stand anywhere need not be listed.
_ORDER = (
    "strip-callstacks",
    "cut",
    "set-shape",
    "dead-code",
    "fold",
    "annotate",
    "tensor-parallel",
    "amp",
    "master-grad",
    "recompute",
    "data-parallel",
    "sharding",
    "gradient-merge",
    "pipeline",
)
# Every other module holds the pass of its name, and is imported only when needed.
_FOUND = [found.name for found in iter_modules(passes.__path__) if found.name not in SHARED_BY_PASSES]
BUILT_IN = tuple(dict.fromkeys([*_ORDER, *(module.replace("_", "-") for module in _FOUND)]))


def in_usual_order(given: Sequence[Pass]) -> list[Pass]:
    """Passes that have no place in that order stay where they are."""
    listed = iter(sorted((each for each in given if each.name in _ORDER), key=lambda each: _ORDER.index(each.name)))
    return [next(listed) if each.name in _ORDER else each for each in given]


def pass_names() -> list[str]:
    from importlib.metadata import entry_points

    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group="meshpass.passes").names)]))


def pass_class(name: str) -> type[Pass]:
    ours = name.lower().replace("_", "-")
    if ours in BUILT_IN:
        members = vars(import_module(f"meshpass.passes.{ours.replace('-', '_')}")).values()
        return next(m for m in members if isinstance(m, type(Pass)) and issubclass(m, Pass) and m is not Pass)
    from importlib.metadata import entry_points

    for entry in entry_points(group="meshpass.passes", name=name):
        try:
            found = entry.load()
        except Exception as error:  # another package's code can raise anything
            raise MeshpassError(f"the pass {name} ({entry.value}) failed to load: {error}") from error
        if not (isinstance(found, type(Pass)) and issubclass(found, Pass) and getattr(found, "name", None) == name):
            raise MeshpassError(f"the entry point {entry.value} is not a meshpass.Pass with the name {name}")
        return found
    known = pass_names()
    raise MeshpassError(f"there is no pass {name!r}. There are: {', '.join(known)}.{suggestion(name, known)}")


def parse_pass(text: str) -> Pass:
    """A pass from `NAME[:KEY=VALUE,...]`."""
    name, _, rest = as_in_files(text).partition(":")
    cls = pass_class(name.strip())
    given = []
    for item in filter(None, map(str.strip, rest.split(","))):
        key, equals, value = item.partition("=")
        if not equals:
            raise MeshpassError(f"{cls.name}: {item!r} is not KEY=VALUE. The items of a list are joined by +")
        given.append((key.strip(), value))
    return build(cls, given)
