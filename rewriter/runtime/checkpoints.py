"""The checkpoint file: whole tensors under their serial names, so that any mesh can resume from it."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import MeshpassError
from ..files.atomic import durable, staged
from ..version import VERSION
from .backend import Array
from .rank_state import ADDED, SERIAL
from .refusals import listed
from .state_layout import StateLayout, name_of

FORMAT = 1
HEADER = "checkpoint.json"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, NotImplementedError, RuntimeError, ValueError)


class TrainingProgress(NamedTuple):
    updates: int
    seed: int | None  # of the random ops. An older file has none


def header_of(layout: StateLayout, progress: TrainingProgress) -> dict[str, Any]:
    return {"format": FORMAT, "meshpass": VERSION, **progress._asdict(), "per_replica": _per_replica(layout)}


def write(path: Path, layout: StateLayout, tensors: Mapping[str, Array], progress: TrainingProgress) -> None:
    """Unlike np.savez, it takes any name, and the same contents give the same bytes."""
    with (
        staged(path, lambda: _require_replaceable(path)) as new,
        durable(new) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        archive.writestr(zipfile.ZipInfo(HEADER), json.dumps(header_of(layout, progress)))
        for name, array in tensors.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _require_replaceable(path: Path) -> None:
    if os.path.exists(path) and not _is_checkpoint(path):
        raise MeshpassError(f"{path} exists and is not a checkpoint, so it is never replaced. Choose another name")


def read(path: Path, layout: StateLayout) -> tuple[dict[str, Array], TrainingProgress]:
    header, arrays = _opened(path)
    return for_job(path, layout, arrays, header["per_replica"]), TrainingProgress(header["updates"], header.get("seed"))


def for_job(
    path: Path, layout: StateLayout, arrays: Mapping[str, Array], per_replica: Mapping[str, int]
) -> dict[str, Array]:
    """The tensors for this job, all checked."""
    try:
        return _for_job(layout, arrays, per_replica)
    except MeshpassError as error:
        raise MeshpassError(f"{path} does not fit this job: {error}") from error


@contextmanager
def reading(path: Path, damage: tuple[type[Exception], ...] = (ValueError, KeyError, RecursionError)) -> Iterator[None]:
    """For a checkpoint of either form. The errors in `damage` mean that its bytes are wrong."""
    try:
        yield
    except OSError as error:
        raise MeshpassError(f"cannot read {error.filename or path}: {error.strerror or error}") from error
    except damage as error:
        raise MeshpassError(f"{path} is damaged, or is not a checkpoint that Trainer.save wrote: {error}") from error


def _opened(path: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    with reading(path, _DAMAGE), zipfile.ZipFile(path) as archive:
        header, arrays = json.loads(archive.read(HEADER)), {}
        for name in archive.namelist():
            if name != HEADER:
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
    require_header(path, header)
    return header, arrays


def require_header(path: Path, header: Any, **more: type) -> None:
    kinds: dict[str, Any] = {"format": int, "updates": int, "per_replica": dict, "seed": int | None, **more}
    version = header.get("format") if isinstance(header, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise MeshpassError(f"{path} has format {version}, and this meshpass reads {FORMAT}. Upgrade meshpass")
    if version is None or not all(isinstance(header.get(key), kind) for key, kind in kinds.items()):
        raise MeshpassError(f"{path} is damaged: {HEADER} has the wrong form")


def _for_job(layout: StateLayout, arrays: Mapping[str, Array], per_replica: Mapping[str, int]) -> dict[str, Array]:
    ours = _per_replica(layout)
    if differing := [name for name in {*ours, *per_replica} if ours.get(name) != per_replica.get(name)]:
        raise MeshpassError(
            f"replicas have values of their own for {listed(differing)}. Resume with the same dp and the same skip"
        )
    # What a pass added is restored only if both jobs have it.
    wholes = layout.accepted({k: v for k, v in arrays.items() if k in layout.tensors or not k.startswith(ADDED)})
    needed = (key for key, tensor in layout.tensors.items() if tensor.needed and key.startswith(SERIAL))
    if missing := [name_of(key) for key in needed if key not in arrays]:
        raise MeshpassError(f"it lacks {listed(missing)}. To start from some of its tensors, give them to set_state")
    return wholes


def _per_replica(layout: StateLayout) -> dict[str, int]:
    return {name_of(key): tensor.replicas.size for key, tensor in layout.tensors.items() if tensor.replicas}


def _is_checkpoint(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "format" in json.loads(archive.read(HEADER))
    except (OSError, TypeError, *_DAMAGE):
        return False
