"""meshpass.json: write it, read it, and refuse one that the rest of meshpass could not rely on."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_type_hints

from meshpass.proto.near_misses import lookalike

from ..errors import MeshpassError
from ..ir import Mesh
from ..ir.manifest import NEWEST_FORMAT, Manifest, Source, StateEntry
from ..ir.plan import LossScaling
from ..ir.schedule import PIPELINE_AXIS, RANGES, Stages, Turn
from ..ir.shards import shard_number, sharding_of
from ..passes.amp import Amp
from ..passes.gradient_merge import GradientMerge
from ..registry import parse_pass
from ..syntax import checked_mesh
from ..version import VERSION
from .locate import read_bytes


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


def read_manifest(path: Path) -> Manifest:
    manifest = parse_manifest(path)
    if (version := manifest["format"]) > NEWEST_FORMAT:
        raise MeshpassError(f"{path} has format {version}, and this meshpass reads {NEWEST_FORMAT}. Upgrade meshpass")
    for key, fits in _KEYS.items():
        if key in manifest and not fits(manifest[key]):
            raise MeshpassError(f"{path} is damaged: {key} has the wrong form. Write the job again")
    try:
        mesh = checked_mesh(manifest.get("mesh", {}).items())
    except MeshpassError as error:
        raise MeshpassError(f"{path}: {error}") from error
    if problem := next(_contradictions(manifest, mesh), None):
        raise MeshpassError(f"{path} is damaged: {problem}. Write the job again")
    try:
        return _typed(_with_later_keys(manifest), mesh)
    except MeshpassError as error:
        raise MeshpassError(f"{path} is damaged: {error}. Write the job again") from error


def manifest_text(manifest: Manifest) -> str:
    """JSON with one line for each ring and tensor."""
    encode = json.JSONEncoder(check_circular=False).encode

    def formatted(key: str, value: Any) -> str:
        if key == "stages":
            turns = ",\n".join(f"    {encode(each)}" for each in value["schedule"])
            return f'{{"cuts": {encode(value["cuts"])}, "schedule": [\n{turns}\n  ]}}'
        if key not in ("rings", "state") or not value:
            return encode(value)
        return "{\n" + ",\n".join([f"    {encode(name)}: {encode(entry)}" for name, entry in value.items()]) + "\n  }"

    lines = [f'  "{key}": {formatted(key, value)}' for key, value in _plain(manifest).items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _plain(manifest: Manifest) -> dict[str, Any]:
    return {
        "format": manifest.format,
        "meshpass": VERSION,
        **{key: getattr(manifest, key) for key in _KEYS if key != "stages"},
        "source": manifest.source and manifest.source._asdict(),
        "mesh": manifest.mesh.sizes(),
        "rings": {str(ring): groups for ring, groups in manifest.rings.items()},
        "loss_scaling": manifest.loss_scaling and manifest.loss_scaling._asdict(),
        "state": {
            name: {k: v for k, v in zip(entry._fields, entry) if k not in entry._field_defaults or v}
            for name, entry in manifest.state.items()
        },
        **({"stages": manifest.stages._asdict()} if manifest.stages else {}),
    }


def _typed(given: dict[str, Any], mesh: Mesh) -> Manifest:
    source, scaling = given.get("source"), given["loss_scaling"]
    fields: dict[str, Any] = {
        key: tuple(given[key]) if isinstance(given[key], list) else given[key] for key in _KEYS if key in given
    }
    fields["mesh"] = mesh
    fields["source"] = source and Source(*map(source.get, Source._fields))
    fields["rings"] = {int(ring): groups for ring, groups in given["rings"].items()}
    fields["loss_scaling"] = scaling and LossScaling(*map(scaling.get, LossScaling._fields))
    fields["state"] = {
        name: StateEntry(**{key: entry[key] for key in StateEntry._fields if key in entry})
        for name, entry in given["state"].items()
    }
    if stages := given.get("stages"):
        fields["stages"] = Stages(stages["cuts"], [[Turn(*turn) for turn in turns] for turns in stages["schedule"]])
    return Manifest(exists=True, **fields)


def _with_later_keys(given: dict[str, Any]) -> dict[str, Any]:
    """The first release said these only in the options of its passes."""
    if "loss_scaling" in given:
        return given
    specs = [spec for spec in given.get("pipeline", ()) if spec.partition(":")[0] in (Amp.name, GradientMerge.name)]
    passes = list(map(parse_pass, specs))
    amp = next((each for each in passes if isinstance(each, Amp) and each.dtype == "float16" and given["loss"]), None)
    return given | {
        "loss_scaling": amp and {name: getattr(amp, name) for name in LossScaling._fields},
        "average": next((each.avg for each in passes if isinstance(each, GradientMerge)), None),
    }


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
    if stages := manifest.get("stages"):
        if not len(stages["schedule"]) == len(stages["cuts"]) + 1 == mesh.sizes().get(PIPELINE_AXIS):
            yield f"it must have a schedule for each position on {PIPELINE_AXIS}, and a cut between every two"
        if not all(0 <= index < manifest["micro_steps"] for turns in stages["schedule"] for _, index in turns):
            yield "its schedule names a micro-batch that the job does not have"
    for name, entry in manifest["state"].items():
        if not are_ranks(entry["ranks"]):
            yield f"the state entry for {name} {wanted}"
        axes = [axis for axis in entry["dims_mapping"] if axis != -1]
        if len(set(axes)) < len(axes) or not all(0 <= axis < len(mesh.axes) for axis in axes):
            yield f"the dims_mapping of {name} must name axes of the mesh, and none twice"
        if len(entry.get("sections", entry["dims_mapping"])) != len(entry["dims_mapping"]):
            yield f"the sections of {name} must have an entry for each dimension"
        slices, is_sliced = entry.get("slices"), mesh.replicas in mesh.dim_groups(axes)
        if is_sliced != (slices is not None) or (is_sliced and (slices < 1 or mesh.replicas.size % slices)):
            yield f"{name} must have slices that divide dp if its dims_mapping names dp, and none otherwise"
        sharding = list(filter(None, sharding_of(mesh, axes, slices=slices)))
        shards = {shard_number(sharding, rank) for rank in entry["ranks"]} if sharding else {()}
        if len(shards) < math.prod(dim.group.size for dim in sharding):
            yield f"the ranks listed for {name} do not hold all its shards"


def _list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def _has(value: object, kinds: dict[str, Any]) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), kind) for key, kind in kinds.items())


def _is_state(entry: Any) -> bool:
    return (
        _has(entry, {"variable": str, "per_replica": bool | None, "slices": int | None})
        and all(_list_of(int, entry.get(key)) for key in ("dims_mapping", "ranks"))
        and _list_of(list, sections := entry.get("sections", []))
        and all(_list_of(int, sizes) and min(sizes, default=0) > 0 for sizes in sections)
    )


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, list) and len(turn) == 2 and turn[0] in RANGES and type(turn[1]) is int


def _are_stages(value: Any) -> bool:
    return (
        _has(value, {"cuts": list, "schedule": list})
        and _list_of(str, value["cuts"])
        and all(isinstance(turns, list) and all(map(_is_turn, turns)) for turns in value["schedule"])
    )


_SCALING = {key: kind | int for key, kind in get_type_hints(LossScaling).items()}
# In the order in which they are written.
_KEYS: dict[str, Any] = {
    "source": lambda value: value is None or _has(value, {"program": str, "startup": str | None, "sha256": str | None}),
    "pipeline": lambda value: _list_of(str, value),
    "shard": lambda value: _list_of(str, value),
    "warnings": lambda value: _list_of(str, value),
    "target": lambda value: isinstance(value, str),
    "has_startup": lambda value: isinstance(value, bool),
    "mesh": lambda value: isinstance(value, dict),
    "rings": lambda value: (
        isinstance(value, dict)
        and all(_list_of(list, groups) and all(_list_of(int, group) for group in groups) for groups in value.values())
    ),
    "micro_steps": lambda value: type(value) is int and 0 < value < 2**31,
    "average": lambda value: isinstance(value, bool | None),
    "loss": lambda value: isinstance(value, str | None),
    "loss_scaling": lambda value: value is None or _has(value, _SCALING),
    "state": lambda value: isinstance(value, dict) and all(map(_is_state, value.values())),
    "stages": _are_stages,
}
