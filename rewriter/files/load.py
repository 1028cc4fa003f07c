"""Read programs and job folders."""

import hashlib
import os
import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Protocol

from meshpass.proto import Decoded, read_program

from ..errors import MeshpassError, os_failures
from ..ir import Mesh, Program
from ..ir.job import Job
from ..ir.manifest import Manifest, Source
from ..ir.plan import Plan
from ..syntax import parse_shard
from .locate import STDIN, Located, locate, name_of, read_bytes
from .manifest import read_manifest
from .pairing import require_pair
from .weights import SavedWeights

_ONE_STDIN = "only one of the program and its startup can come from standard input"


def load_job(program: str, startup: str | None = None) -> Job:
    """A program to rewrite: a serial one, or a job of one rank."""
    located = locate(program)
    manifest = read_manifest(located.manifest) if located.manifest else Manifest()
    if located.main is None or manifest.mesh.axes:
        raise MeshpassError(_several_ranks(program, manifest))
    if program == startup == STDIN:
        raise MeshpassError(_ONE_STDIN)
    startup_path = located.startup if startup is None else Path(startup)
    if startup is not None and located.startup and not manifest.has_startup:
        raise MeshpassError(
            f"{program} has a startup for its new state. Give --startup with the serial program instead"
        )
    _require_inside(located)
    digest = hashlib.sha256()
    programs = []
    for path in filter(None, (located.main, startup_path)):
        data = read_bytes(path)
        digest.update(data)
        programs.append(parse(data, path))
    if startup_path is not None:
        require_pair(programs[0], programs[1], located.main, startup_path)
    rules = tuple(map(parse_shard, manifest.shard))
    return Job(
        programs[0],
        programs[1] if startup_path else Program.empty(),
        has_startup=startup_path is not None and manifest.has_startup,
        source=manifest.source or Source(program, startup, digest.hexdigest()),
        weights=SavedWeights(located.main, programs[0]),
        pipeline=manifest.pipeline,
        notes=manifest.warnings,
        warnings=manifest.warnings,
        plan=Plan(shard_rules=rules, loss_scaling=manifest.loss_scaling, average=manifest.average),
    )


class Ranks(Protocol):
    """The programs of a job, on disk or about to be written."""

    mesh: Mesh

    @property
    def manifest(self) -> Manifest: ...

    def programs(self, rank: int) -> dict[str, Program]: ...

    def fingerprint(self, rank: int) -> Hashable:
        """Two ranks with the same one have the same programs."""


def alike_ranks(job: Ranks, ranks: Iterable[int]) -> list[list[int]]:
    """In groups that have the same programs. Those of one pipeline stage come together."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for rank in ranks:
        groups[job.manifest.stage_of(rank), job.fingerprint(rank)].append(rank)
    return sorted(groups.values(), key=lambda group: job.manifest.stage_of(group[0]))


class Stored:
    """Anything that can be looked at: a program, or a job of any number of ranks.

    With `shares_ops`, a rank's programs hold the very ops and variables that were read for the rank before it.
    """

    def __init__(self, program: str, startup: str | None = None, *, shares_ops: bool = False) -> None:
        if program == startup == STDIN:
            raise MeshpassError(_ONE_STDIN)
        self._name = program
        self._located = locate(program)
        self._startup = startup
        self._last_read: list[bytes] = []
        self._digests: dict[tuple[int, int], bytes] = {}  # by device and inode, since equal ranks are hard links
        self.manifest = read_manifest(self._located.manifest) if self._located.manifest else Manifest()
        self.mesh, self.ranks = self.manifest.mesh, self.manifest.mesh.ranks
        self._decoded = {title: Decoded() for title in ("main", "startup") if shares_ops and self.ranks > 1}

    def fingerprint(self, rank: int) -> Hashable:
        return self.ranks > 1 and tuple(self._digest(path) for path in self._files_of(rank) if path)

    def _digest(self, path: Path) -> bytes:
        with os_failures(f"read {path}"):
            status = path.stat()
        if not status.st_ino or (status.st_dev, status.st_ino) not in self._digests:  # some mounts number no files
            self._digests[status.st_dev, status.st_ino] = hashlib.sha256(read_bytes(path)).digest()
        return self._digests[status.st_dev, status.st_ino]

    def _files_of(self, rank: int) -> tuple[Path, Path | None]:
        """The main program's, and the startup's unless the user has named another."""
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
        _require_inside(located)
        return located.main, None if self._startup else located.startup

    def programs(self, rank: int) -> dict[str, Program]:
        main, startup = self._files_of(rank)
        paths = {"main": main, "startup": Path(self._startup) if self._startup else startup}
        found = {title: (read_bytes(path), path) for title, path in paths.items() if path is not None}
        self._last_read = [data for data, _ in found.values()]
        programs = {title: parse(*entry, self._decoded.get(title)) for title, entry in found.items()}
        if self._startup:  # what is wrong within one folder is for `check` and `verify` to find
            require_pair(programs["main"], programs["startup"], main, found["startup"][1])
        return programs

    def job(self, programs: dict[str, Program]) -> Job:
        """The programs that were read for a single rank, with the weights beside them."""
        assert self._located.main is not None
        main = programs["main"]
        return Job(main, programs.get("startup", Program.empty()), weights=SavedWeights(self._located.main, main))

    def sha256(self) -> str:
        """Of the programs that were read last, as a manifest's `source` has it."""
        return hashlib.sha256(b"".join(self._last_read)).hexdigest()


def parse(data: bytes, path: Path, last: Decoded | None = None) -> Program:
    try:
        return read_program(data, last)
    except MeshpassError as error:
        raise MeshpassError(f"{name_of(path)}: {error}") from error


def _require_inside(located: Located) -> None:
    """A job may come from someone else, so it names no file but its own."""
    if located.manifest is None:
        return
    job = located.manifest.parent
    for path in filter(None, (located.main, located.startup)):
        is_linked = path.is_symlink() or path.parent.is_symlink()
        if is_linked and not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(job)):
            raise MeshpassError(f"{path} leads out of the job {job}, by a link. Copy the job with cp -rL")
        if os.path.exists(path) and not os.path.isfile(path):
            raise MeshpassError(f"{path} is not a file. Write the job again")


def _several_ranks(program: str, manifest: Manifest) -> str:
    mesh = manifest.mesh
    if mesh.ranks == 1:
        return f"{program} has a manifest but no main.pdmodel"
    source = manifest.source or Source("PROGRAM", None, None)
    words = ["meshpass", "apply", source.program]
    words += ["--startup", source.startup] if source.startup else []
    words += ["--mesh", str(mesh)]
    words += [word for shard in manifest.shard for word in ("--shard", shard)]
    words += [word for spec in manifest.pipeline for word in ("-p", spec)]
    words += ["--target", "legacy"] if manifest.target == "legacy" else []
    return (
        f"{program} is a job of {mesh.ranks} ranks, which cannot be rewritten further. "
        f"Add your passes to the command that makes it:\n{shlex.join(words)}"
    )
