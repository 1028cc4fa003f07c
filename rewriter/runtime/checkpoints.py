"""The checkpoint file: whole tensors under their serial names, so that any mesh can resume from it."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from meshpass.errors import MeshpassError
from meshpass.files.atomic import durable, staged
from meshpass.runtime.backend import Array
from meshpass.runtime.holdings import ADDED, SERIAL
from meshpass.runtime.layout import Layout, listed, name_of
from meshpass.runtime.parcels import HEADER, Parcel, pack, unpack
from meshpass.version import VERSION

FORMAT = 1
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, NotImplementedError, RuntimeError, ValueError)


def write(path: Path, layout: Layout, wholes: Mapping[str, Array], updates: int) -> None:
    if os.path.exists(path) and not _is_checkpoint(path):
        raise MeshpassError(f"{path} exists and is not a checkpoint, so it is never replaced. Choose another name")
    header = {"format": FORMAT, "meshpass": VERSION, "updates": updates, "per_replica": _per_replica(layout)}
    with staged(path) as new, durable(new) as file:
        pack(Parcel(header, wholes), file)


def read(path: Path, layout: Layout) -> tuple[dict[str, Array], int]:
    """The tensors for this job, all checked, and the count of updates."""
    header, arrays = _opened(path)
    try:
        return _for_job(layout, arrays, header["per_replica"]), header["updates"]
    except MeshpassError as error:
        raise MeshpassError(f"{path} does not fit this job: {error}") from error


def _opened(path: Path) -> Parcel:
    try:
        with path.open("rb") as file:
            header, arrays = unpack(file)
    except OSError as error:
        raise MeshpassError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise MeshpassError(f"{path} is damaged, or is not a checkpoint that Trainer.save wrote: {error}") from error
    kinds = {"format": int, "updates": int, "per_replica": dict}
    version = header.get("format") if isinstance(header, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise MeshpassError(f"{path} has format {version}, and this meshpass reads {FORMAT}. Upgrade meshpass")
    if version is None or not all(isinstance(header.get(key), kind) for key, kind in kinds.items()):
        raise MeshpassError(f"{path} is damaged: {HEADER} has the wrong form")
    return Parcel(header, arrays)


def _for_job(layout: Layout, arrays: Mapping[str, Array], per_replica: Mapping[str, int]) -> dict[str, Array]:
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


def _per_replica(layout: Layout) -> dict[str, int]:
    return {name_of(key): tensor.replicas.size for key, tensor in layout.tensors.items() if tensor.replicas}


def _is_checkpoint(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "format" in json.loads(archive.read(HEADER))
    except (OSError, TypeError, *_DAMAGE):
        return False
