"""Write a job folder, or one program."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshpass.errors import MeshpassError
from meshpass.files.atomic import staged
from meshpass.files.locate import MANIFEST
from meshpass.ir import Program
from meshpass.lower.lift import demand_whole
from meshpass.lower.ranks import Lowered
from meshpass.proto import read_program, write_program, write_text

_WRITERS = {".pdmodel": write_program, ".pbtxt": write_text}
_JOB_ENTRY = re.compile(r"meshpass\.json|rank\d+|(rank\d+/)?(main|startup)\.pdmodel")


def save_job(lowered: Lowered, out: Path, *, force: bool = False, rank: int | None = None) -> list[str]:
    """Returns what the user should know about the output."""
    demand_rank(lowered.ranks, rank)
    demand_writable(out, force)
    if _is_one_file(out):
        return _save_file(lowered, out, rank)
    demand_whole(lowered.job)
    with staged(out) as folder:
        for name, data in job_files(lowered, rank):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    return (
        [] if lowered.job.has_startup or lowered.job.lifted else ["no startup was given, so the one written is empty"]
    )


def job_files(lowered: Lowered, only: int | None = None) -> Iterator[tuple[str, bytes]]:
    """One rank at a time, so that memory does not grow with the ranks."""
    for rank in range(lowered.ranks) if only is None else [only]:
        prefix = f"rank{rank}/" if lowered.ranks > 1 else ""
        for title, program in lowered.programs(rank).items():
            yield f"{prefix}{title}.pdmodel", write_program(program)
    yield MANIFEST, _manifest_text(lowered.manifest()).encode()


class AsWritten:
    """A job as it would be read back from its files."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self.mesh = lowered.mesh

    def manifest(self) -> dict[str, Any]:
        return self._lowered.manifest()

    def programs(self, rank: int) -> dict[str, Program]:
        return {title: read_program(write_program(program)) for title, program in self._lowered.programs(rank).items()}


def demand_rank(ranks: int, rank: int | None) -> None:
    if rank is not None and not 0 <= rank < ranks:
        raise MeshpassError(
            f"there is no rank {rank}: " + (f"ranks run from 0 to {ranks - 1}" if ranks > 1 else "there is only rank 0")
        )


def demand_writable(out: Path, force: bool) -> None:
    """Only an earlier output of the same kind is ever replaced, and nothing that the user put in it."""
    try:
        if not out.exists() or (out.is_dir() and not _is_one_file(out) and not any(out.iterdir())):
            return
        if _is_one_file(out):
            if not out.is_file():
                raise MeshpassError(f"{out} exists and is not a file. Choose another name")
        elif not (out / MANIFEST).is_file():
            raise MeshpassError(f"{out} exists and is not a job folder, so it is never replaced. Choose another name")
        else:
            for path in sorted(out.rglob("*")):
                if not _JOB_ENTRY.fullmatch(path.relative_to(out).as_posix()):
                    raise MeshpassError(
                        f"{out} also holds {path}, which would be lost. Move it, or choose another name"
                    )
    except OSError as error:
        raise MeshpassError(f"cannot write {out}: {error.strerror}") from error
    if not force:
        raise MeshpassError(f"{out} exists. Add --force to replace it")


def _is_one_file(out: Path) -> bool:
    return out.suffix.lower() in _WRITERS


def output_files(lowered: Lowered, out: Path, rank: int | None) -> Iterator[tuple[Path, bytes]]:
    """What `save_job` writes."""
    if not _is_one_file(out):
        return ((out / name, data) for name, data in job_files(lowered, rank))
    if lowered.ranks > 1 and rank is None:
        raise MeshpassError(f"one file cannot hold {lowered.ranks} ranks. Write a folder, or pick one with --rank")
    return iter([(out, _WRITERS[out.suffix.lower()](lowered.programs(rank or 0)["main"]))])


def _save_file(lowered: Lowered, out: Path, rank: int | None) -> list[str]:
    ((_, data),) = output_files(lowered, out, rank)
    with staged(out) as path:
        path.write_bytes(data)
    if any(op.origin or op.changes for op in lowered.programs(rank or 0)["startup"].ops):
        return [f"{out} holds the main program alone. It needs the rewritten startup too: write a folder to get both"]
    return []


def _manifest_text(manifest: dict[str, Any]) -> str:
    """JSON with one line for each ring and tensor."""

    def spelled(key: str, value: Any) -> str:
        if key not in ("rings", "state") or not value:
            return json.dumps(value)
        return (
            "{\n"
            + ",\n".join(f"    {json.dumps(name)}: {json.dumps(entry)}" for name, entry in value.items())
            + "\n  }"
        )

    return "{\n" + ",\n".join(f'  "{key}": {spelled(key, value)}' for key, value in manifest.items()) + "\n}\n"
