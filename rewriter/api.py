"""The Python API. It takes arguments in the syntax of the command line."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .diffing import compare
from .driver import rewrite
from .emit.lowered import Lowered
from .errors import MeshpassError
from .files.load import load_job
from .files.save import require_rank, save_job
from .ir.job import Job
from .ir.manifest import Target
from .passes.base import Pass
from .registry import parse_pass
from .syntax import parse_mesh, parse_shard


def load(program: str | os.PathLike[str], *, startup: str | os.PathLike[str] | None = None) -> Job:
    """Read a file, a path prefix, a folder or `example:NAME`."""
    return load_job(os.fspath(program), None if startup is None else os.fspath(startup))


def apply(job: Job, passes: Sequence[str | Pass], *, mesh: str | None = None, shard: Sequence[str] = ()) -> Job:
    """Run passes, each an instance or a text such as `gradient-merge:steps=4`. `job` is left as it was."""
    if isinstance(passes, str) or isinstance(shard, str):
        raise MeshpassError("passes and shard are lists of texts, not one text")
    instances = [parse_pass(given) if isinstance(given, str) else given for given in passes]
    return rewrite(job, instances, None if mesh is None else parse_mesh(mesh), [*map(parse_shard, shard)])


def save(
    job: Job, out: str | os.PathLike[str], *, force: bool = False, rank: int | None = None, target: Target = "current"
) -> list[str]:
    """Write a job folder, or one .pdmodel, .pbtxt or .json file. Returns the notes that `apply` prints."""
    if target not in ("current", "legacy"):
        raise MeshpassError(f"target must be current or legacy, not {target!r}")
    lowered = Lowered(job, target)
    return [*lowered.notes, *save_job(lowered, Path(out), force=force, rank=rank)]


def diff(before: Job, after: Job, *, rank: int = 0) -> dict[str, Any]:
    """What differs on one rank, as `meshpass diff --format json` gives it."""
    old, new = Lowered(before), Lowered(after)
    require_rank(max(old.ranks, new.ranks), rank)
    first, second = (side.programs(rank if side.ranks > 1 else 0) for side in (old, new))
    return compare(first, second, partial(new.explain_removed, rank=rank)).to_json()
