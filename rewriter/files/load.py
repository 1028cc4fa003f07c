"""Read programs and job folders."""

import hashlib
import json
import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from meshpass.errors import MeshpassError
from meshpass.files.locate import STDIN, locate, read_bytes
from meshpass.files.weights import SavedWeights
from meshpass.ir import Mesh, Program, VarKind
from meshpass.ir.job import Job, Shard, Source
from meshpass.lower.manifest import FORMAT
from meshpass.proto import read_program
from meshpass.spellings import checked_mesh, parse_shard


def load_job(program: str, startup: str | None = None) -> Job:
    """A program to rewrite: a serial one, or a job of one rank."""
    located = locate(program)
    manifest = read_manifest(located.manifest) if located.manifest else {}
    if located.main is None or manifest.get("mesh"):
        raise MeshpassError(_several_ranks(program, manifest))
    if program == startup == STDIN:
        raise MeshpassError("only one of the program and its startup can come from standard input")
    startup_path = located.startup if startup is None else Path(startup)
    if startup is not None and located.startup and not manifest.get("has_startup", True):
        raise MeshpassError(
            f"{program} has a startup for its new state. Give --startup with the serial program instead"
        )
    digest = hashlib.sha256()
    programs = []
    for path in filter(None, (located.main, startup_path)):
        data = read_bytes(path)
        digest.update(data)
        programs.append(parse(data, path))
    if startup_path is not None:
        _demand_pair(programs[0], programs[1], located.main, startup_path)
    recorded = manifest.get("source")
    shards: tuple[Shard, ...] = tuple(map(parse_shard, manifest.get("shard", ())))
    return Job(
        programs[0],
        programs[1] if startup_path else Program.empty(),
        has_startup=startup_path is not None and manifest.get("has_startup", True),
        source=Source(*map(recorded.get, Source._fields)) if recorded else Source(program, startup, digest.hexdigest()),
        weights=SavedWeights(located.main, programs[0]),
        pipeline=tuple(manifest.get("pipeline", ())),
        shards=shards,
    )


class Ranks(Protocol):
    """The programs of a job, on disk or about to be written."""

    mesh: Mesh

    def manifest(self) -> dict[str, Any]: ...

    def programs(self, rank: int) -> dict[str, Program]: ...


class Stored:
    """Anything that can be looked at: a program, or a job of any number of ranks."""

    def __init__(self, program: str, startup: str | None = None) -> None:
        self._name = program
        self._located = locate(program)
        self._startup = startup
        self._last_read: list[bytes] = []
        self._manifest = read_manifest(self._located.manifest) if self._located.manifest else {}
        self.mesh = Mesh(tuple(self._manifest.get("mesh", ())), tuple(self._manifest.get("mesh", {}).values()))

    @property
    def ranks(self) -> int:
        return self.mesh.ranks

    def manifest(self) -> dict[str, Any]:
        return self._manifest

    def programs(self, rank: int) -> dict[str, Program]:
        located = self._located
        if located.manifest is not None and self.ranks > 1:
            folder = located.manifest.parent / f"rank{rank}"
            if not folder.is_dir():
                raise MeshpassError(
                    f"{self._name} has no folder rank{rank}. Pick another with --rank, or write all ranks"
                )
            located = located._replace(main=folder / "main.pdmodel", startup=folder / "startup.pdmodel")
        if located.main is None:
            raise MeshpassError(f"{self._name} has a manifest but no main.pdmodel")
        paths = {"main": located.main, "startup": Path(self._startup) if self._startup else located.startup}
        found = {title: (read_bytes(path), path) for title, path in paths.items() if path is not None}
        self._last_read = [data for data, _ in found.values()]
        return {title: parse(*entry) for title, entry in found.items()}

    def sha256(self) -> str:
        """Of the programs that were read last, as a manifest's `source` has it."""
        return hashlib.sha256(b"".join(self._last_read)).hexdigest()


def parse(data: bytes, path: Path) -> Program:
    try:
        return read_program(data)
    except MeshpassError as error:
        raise MeshpassError(f"{'standard input' if str(path) == STDIN else path}: {error}") from error


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise MeshpassError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise MeshpassError(f"{path} is not a job's manifest: it has no format number")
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
    return manifest


def _contradictions(manifest: dict[str, Any], mesh: Mesh) -> Iterator[str]:
    yield from (f"it has no {key}" for key in ("mesh", "rings", "micro_steps", "loss", "state") if key not in manifest)

    def are_ranks(ranks: list[int]) -> bool:
        return len(set(ranks)) == len(ranks) > 0 and 0 <= min(ranks) <= max(ranks) < mesh.ranks

    wanted = f"must list ranks from 0 to {mesh.ranks - 1}, and none twice"
    for ring, groups in manifest["rings"].items():
        if not ring.isdecimal():
            yield f"{ring!r} is not a ring's number"
        if not all(groups) or not are_ranks([rank for group in groups for rank in group]):
            yield f"the groups of ring {ring} {wanted}"
    for name, entry in manifest["state"].items():
        if not are_ranks(entry["ranks"]):
            yield f"the state entry for {name} {wanted}"
        axes = [axis for axis in entry["dims_mapping"] if axis != -1]
        if len(set(axes)) < len(axes) or not all(0 <= axis < len(mesh.axes) for axis in axes):
            yield f"the dims_mapping of {name} must name axes of the mesh, and none twice"
        spans = [mesh.span(mesh.axes[axis]) for axis in axes]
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
    "has_startup": lambda value: isinstance(value, bool),
    "micro_steps": lambda value: type(value) is int and value > 0,
    "loss": lambda value: isinstance(value, str | None),
    "source": lambda value: (
        value is None
        or (
            isinstance(value, dict)
            and isinstance(value.get("program"), str)
            and isinstance(value.get("startup"), str | None)
        )
    ),
    "rings": lambda value: (
        isinstance(value, dict)
        and all(_list_of(list, groups) and all(_list_of(int, group) for group in groups) for groups in value.values())
    ),
    "state": lambda value: isinstance(value, dict) and all(map(_is_state, value.values())),
}


def _several_ranks(program: str, manifest: dict[str, Any]) -> str:
    mesh = checked_mesh(manifest.get("mesh", {}).items())
    if mesh.ranks == 1:
        return f"{program} has a manifest but no main.pdmodel"
    source = manifest.get("source") or {}
    words = ["meshpass", "apply", source.get("program", "PROGRAM")]
    words += ["--startup", source["startup"]] if source.get("startup") else []
    words += ["--mesh", str(mesh)]
    words += [word for shard in manifest.get("shard", ()) for word in ("--shard", shard)]
    words += [word for spec in manifest.get("pipeline", ()) for word in ("-p", spec)]
    words += ["--target", "legacy"] if manifest.get("target") == "legacy" else []
    return (
        f"{program} is a job of {mesh.ranks} ranks, which cannot be rewritten further. "
        f"Add your passes to the command that makes it:\n{shlex.join(words)}"
    )


def _demand_pair(main: Program, startup: Program, main_path: Path, startup_path: Path) -> None:
    state = {name: var for name, var in main.vars.items() if var.persistable and var.kind == VarKind.DENSE}
    written = [startup.vars[name] for op in startup.ops for name in op.writes if name in state and name in startup.vars]
    problem = None
    if any(op.type.endswith("_grad") for op in startup.ops):
        problem = "it has a backward pass, so it is a main program"
    elif state and startup.ops and not written:
        problem = "it initialises none of its state"
    for var in written:
        expected = state[var.name]
        if min(var.shape + expected.shape, default=0) >= 0 and var.elements() != expected.elements():
            problem = f"it makes {var.name} with the shape {list(var.shape)}, not {list(expected.shape)}"
    if problem:
        raise MeshpassError(f"{startup_path} is not the startup of {main_path}: {problem}. Give the one saved with it")
