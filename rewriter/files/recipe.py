"""Recipes: the arguments of `apply`, in TOML."""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import MeshpassError
from ..ir import Mesh
from ..ir.plan import ShardRule
from ..passes.base import Pass
from ..passes.options import build
from ..registry import parse_pass, pass_class
from ..syntax import checked_mesh, parse_mesh, parse_shard, suggestion
from .locate import read_bytes

_KEYS = ("mesh", "shard", "passes")
LARGEST_RECIPE = 2**20
# Web pages and Chinese keyboards give spaces that TOML does not take.
_STRING_OR_ODD_SPACE = re.compile(r"""("(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?)|[\xa0\u3000]""")


@dataclass(frozen=True)
class Recipe:
    mesh: Mesh | None
    shards: tuple[ShardRule, ...]
    passes: tuple[Pass, ...]


def gather(path: Path | None, mesh: str | None, shards: Sequence[str], specs: Sequence[str]) -> Recipe:
    """A recipe with the command line's own arguments: its mesh wins, and its shards and passes come after."""
    base = Recipe(None, (), ()) if path is None else read_recipe(path)
    return Recipe(
        base.mesh if mesh is None else parse_mesh(mesh),
        (*base.shards, *map(parse_shard, shards)),
        (*base.passes, *map(parse_pass, specs)),
    )


def read_recipe(path: Path) -> Recipe:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    data = read_bytes(path, LARGEST_RECIPE)
    try:
        text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
        table = tomllib.loads(_STRING_OR_ODD_SPACE.sub(lambda match: match[1] or " ", text))
    except UnicodeError as error:
        raise MeshpassError(f"{path} is not a TOML recipe: it is not UTF-8 or UTF-16 text. Save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise MeshpassError(f"{path} is not a TOML recipe: {error}") from error
    try:
        for key in table.keys() - _KEYS:
            raise MeshpassError(f"a recipe has no key {key}. It has {', '.join(_KEYS)}.{suggestion(key, _KEYS)}")
        passes = table.get("passes")
        if not isinstance(passes, list) or not passes:
            raise MeshpassError("it lists no passes. Add a [[passes]] table with a name for each")
        return Recipe(_mesh(table.get("mesh")), _shards(table.get("shard", {})), tuple(map(_pass, passes)))
    except MeshpassError as error:
        raise MeshpassError(f"{path}: {error}") from error
    except (ValueError, RecursionError) as error:  # from spelling out a value
        raise MeshpassError(f"{path}: a value is too long, or nested too deep") from error


def _mesh(value: object) -> Mesh | None:
    if value is None:
        return None
    return checked_mesh(value.items()) if isinstance(value, dict) else parse_mesh(str(value))


def _shards(value: object) -> tuple[ShardRule, ...]:
    if not isinstance(value, dict) or not all(isinstance(spec, str) for spec in value.values()):
        raise MeshpassError('shard must be a table of quoted globs, as in "*.up.w" = "-,mp"')
    return tuple(parse_shard(f"{pattern}={spec}") for pattern, spec in value.items())


def _pass(entry: Any) -> Pass:
    if isinstance(entry, str):
        return parse_pass(entry)
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        raise MeshpassError("each of the passes needs a name")
    return build(pass_class(entry["name"].strip()), ((key, value) for key, value in entry.items() if key != "name"))
