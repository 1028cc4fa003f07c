"""Read a job's manifest, and refuse one that the rest of meshpass could not rely on."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshpass.errors import MeshpassError
from meshpass.files.locate import read_bytes
from meshpass.ir import Mesh
from meshpass.lower.manifest import FORMAT
from meshpass.proto.near_misses import lookalike
from meshpass.spellings import checked_mesh


def parse_manifest(path: Path) -> dict[str, Any]:
    """A manifest of any format, perhaps damaged."""
    data = read_bytes(path)
    try:
        manifest = json.loads(data)  # which takes a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        raise MeshpassError(f"{path} is {lookalike(data) or f'not valid JSON: {error}'}") from error
    if not isinstance(manifest, dict) or type(manifest.get("format")) is not int or manifest["format"] < 1:
        raise MeshpassError(f"{path} is not a job's manifest: it has no format number")
    return manifest


def read_manifest(path: Path) -> dict[str, Any]:
    manifest = parse_manifest(path)
    if manifest["format"] > FORMAT:
        raise MeshpassError(
            f"{path} has format {manifest['format']}, and this meshpass reads {FORMAT}. Upgrade meshpass"
        )
    for key, fits in _KEYS.items():
        if key in manifest and not fits(manifest[key]):
            raise MeshpassError(f"{path} is damaged: {key} has the wrong form. Write the job again")
    try:
        mesh = checked_mesh(manifest.get("mesh", {}).items())
    except MeshpassError as error:
        raise MeshpassError(f"{path}: {error}") from error
    if problem := next(_contradictions(manifest, mesh), None):
        raise MeshpassError(f"{path} is damaged: {problem}. Write the job again")
    return manifest | {"mesh": mesh.sizes()}


def _contradictions(manifest: dict[str, Any], mesh: Mesh) -> Iterator[str]:
    yield from (f"it has no {key}" for key in ("mesh", "rings", "micro_steps", "loss", "state") if key not in manifest)

    def are_ranks(ranks: list[int]) -> bool:
        return len(set(ranks)) == len(ranks) > 0 and 0 <= min(ranks) <= max(ranks) < mesh.ranks

    wanted = f"must list ranks from 0 to {mesh.ranks - 1}, and none twice"
    for ring, groups in manifest["rings"].items():
        if not (ring.isdecimal() and len(ring) < 10):
            yield f"{ring!r} is not a ring's number"
        if not all(groups) or not are_ranks([rank for group in groups for rank in group]):
            yield f"the groups of ring {ring} {wanted}"
    for name, entry in manifest["state"].items():
        if not are_ranks(entry["ranks"]):
            yield f"the state entry for {name} {wanted}"
        axes = [axis for axis in entry["dims_mapping"] if axis != -1]
        if len(set(axes)) < len(axes) or not all(0 <= axis < len(mesh.axes) for axis in axes):
            yield f"the dims_mapping of {name} must name axes of the mesh, and none twice"
        spans = [cut for cut in mesh.cuts(axes) if cut]
        parts = {tuple(span.position(rank) for span in spans) for rank in entry["ranks"]} if spans else {()}
        if len(parts) < math.prod(span.size for span in spans):
            yield f"the ranks listed for {name} do not hold all its parts"


def _list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def _is_state(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(entry.get("variable"), str)
        and all(_list_of(int, entry.get(key)) for key in ("dims_mapping", "ranks"))
    )


_KEYS: dict[str, Any] = {
    "mesh": lambda value: isinstance(value, dict),
    "pipeline": lambda value: _list_of(str, value),
    "shard": lambda value: _list_of(str, value),
    "target": lambda value: isinstance(value, str),
    "has_startup": lambda value: isinstance(value, bool),
    "micro_steps": lambda value: type(value) is int and 0 < value < 2**31,
    "loss": lambda value: isinstance(value, str | None),
    "source": lambda value: (
        value is None
        or (
            isinstance(value, dict)
            and isinstance(value.get("program"), str)
            and all(isinstance(value.get(key), str | None) for key in ("startup", "sha256"))
        )
    ),
    "rings": lambda value: (
        isinstance(value, dict)
        and all(_list_of(list, groups) and all(_list_of(int, group) for group in groups) for groups in value.values())
    ),
    "state": lambda value: isinstance(value, dict) and all(map(_is_state, value.values())),
}
