"""Recipes: the arguments of `apply`, in TOML."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import MeshpassError
from ..ir import Mesh
from ..ir.plan import ShardRule
from ..passes.base import Pass
from ..passes.options import build, with_files_in
from ..registry import parse_pass, pass_class
from ..syntax import checked_mesh, parse_mesh, parse_shard
from .toml import read_toml

_KEYS = ("mesh", "shard", "passes", "batch")


@dataclass(frozen=True)
class Recipe:
    mesh: Mesh | None
    shards: tuple[ShardRule, ...]
    passes: tuple[Pass, ...]
    batch: int | None = None


def gather(path: Path | None, mesh: str | None, shards: Sequence[str], specs: Sequence[str]) -> Recipe:
    """A recipe with the command line's own arguments: its mesh wins, and its shards and passes come after."""
    base = Recipe(None, (), ()) if path is None else read_recipe(path)
    return Recipe(
        base.mesh if mesh is None else parse_mesh(mesh),
        (*base.shards, *map(parse_shard, shards)),
        (*base.passes, *map(parse_pass, specs)),
        base.batch,
    )


def read_recipe(path: Path) -> Recipe:
    recipe = read_toml(path, "recipe", _KEYS, _recipe)
    return replace(recipe, passes=tuple(with_files_in(path.parent, each) for each in recipe.passes))


def recipe_text(mesh: Mesh, specs: Sequence[str], batch: int | None) -> str:
    """These strings and numbers are written in TOML as they are in JSON."""
    axes = ", ".join(f"{axis} = {size}" for axis, size in mesh.sizes().items())
    lines = [f"mesh = {{ {axes} }}"] if axes else []
    lines += [] if batch is None else [f"batch = {batch}"]
    return "\n".join([*lines, f"passes = {json.dumps(list(specs), indent=4)}", ""])


def _recipe(table: dict[str, Any]) -> Recipe:
    passes, batch = table.get("passes"), table.get("batch")
    if not isinstance(passes, list):
        raise MeshpassError("it lists no passes. Add a [[passes]] table with a name for each")
    if batch is not None and not (type(batch) is int and 0 < batch <= 2**40):
        raise MeshpassError("batch must be a whole number of samples, as in batch = 4")
    return Recipe(_mesh(table.get("mesh")), _shards(table.get("shard", {})), tuple(map(_pass, passes)), batch)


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
