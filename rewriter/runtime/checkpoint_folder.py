"""The folder of a sharded checkpoint: a file from each rank, and an index that says where each shard lies."""

import json
import os
import re
import secrets
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, product
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from ..errors import MeshpassError, os_failures
from ..files.atomic import durable, staged, sync_folder
from ..ir import Shape
from .backend import Array
from .checkpoints import HEADER, reading, require_header
from .shard_files import Digest, Reader
from .state_layout import Spans, shape_of

SHARED_DISK = "A sharded checkpoint needs a disk that all ranks share"
_SHARD_FILE = re.compile(r"meshpass-[0-9a-f]{16}-rank\d+\.safetensors")


class Shard(TypedDict):
    file: str
    spans: Spans


class StoredTensor(TypedDict):
    dtype: str
    shape: Shape
    shards: list[Shard]


class Draft:
    """A save under way, on rank 0. Its files have new names, so the earlier checkpoint is whole until `commit`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._index, self._prefix = folder, folder / HEADER, f"meshpass-{secrets.token_hex(8)}-"
        if os.path.lexists(folder) and not folder.is_dir():
            raise MeshpassError(f"{folder} is a file, and a sharded checkpoint is a folder. Choose another name")
        with os_failures(f"write {folder}"):
            if os.path.lexists(self._index) and not is_checkpoint(folder):
                raise MeshpassError(
                    f"{self._index} exists and is not a checkpoint's index, so it is never replaced. "
                    "Choose another folder"
                )
            folder.mkdir(parents=True, exist_ok=True)
            self._earlier_index = self._present_index()
            # Those of the earlier checkpoint, and whatever a killed save left.
            self._earlier_files = [path for path in folder.iterdir() if _SHARD_FILE.fullmatch(path.name)]

    def file_of(self, rank: int) -> str:
        return f"{self._prefix}rank{rank}.safetensors"

    def commit(
        self, header: Mapping[str, Any], files: Mapping[str, Digest], tensors: Mapping[str, StoredTensor]
    ) -> None:
        def require() -> None:
            if self._present_index() != self._earlier_index:
                raise MeshpassError(f"something else wrote to {self._index} meanwhile, so it was left as it is")
            for name, digest in files.items():
                if not (self.folder / name).exists() or os.path.getsize(self.folder / name) != digest.size:
                    raise MeshpassError(f"rank 0 does not find all of {self.folder / name}. {SHARED_DISK}")

        index = {**header, "files": {name: digest._asdict() for name, digest in files.items()}, "tensors": tensors}
        with staged(self._index, require) as new, durable(new) as file:
            file.write(json.dumps(index | {"crc32": _crc32(index)}).encode() + b"\n")
            sync_folder(self.folder)
        with os_failures(f"write {self.folder}"):
            sync_folder(self.folder)  # or a power cut could bring the earlier index back, without its files
        _remove(self._earlier_files)

    def abandon(self) -> None:
        """The disk tells whether the index was replaced, since an interrupt can arrive just after the rename."""
        with suppress(OSError):
            if self._prefix.encode() not in self._present_index():
                _remove(list(self.folder.glob(f"{self._prefix}*")))

    def _present_index(self) -> bytes:
        return self._index.read_bytes() if os.path.lexists(self._index) else b""


def is_checkpoint(folder: Path) -> bool:
    try:
        return {"format", "meshpass", "files", "tensors"} <= set(json.loads((folder / HEADER).read_bytes()).keys())
    except (OSError, ValueError, AttributeError, RecursionError):
        return False


def read_index(folder: Path) -> dict[str, Any]:
    with reading(folder / HEADER):
        index: dict[str, Any] = json.loads((folder / HEADER).read_bytes())
    require_header(folder, index, files=dict, tensors=dict, crc32=int)
    if index.pop("crc32") != _crc32(index):
        raise MeshpassError(f"{folder} is damaged: {HEADER} does not match its checksum")
    return index


class Assembly:
    """A part of a tensor, and where it lies among the stored shards, however those were cut."""

    def __init__(self, key: str, stored: StoredTensor, wanted: Spans) -> None:
        self._key, self._dtype, self._shape = key, stored["dtype"], shape_of(wanted)
        found = ((each["file"], list(product(*map(_overlaps, wanted, each["spans"])))) for each in stored["shards"])
        self.blocks = {file: blocks for file, blocks in found if blocks}

    def read(self, readers: Mapping[str, Reader]) -> Array:
        part = np.empty(self._shape, self._dtype)
        for file, blocks in self.blocks.items():
            shard = readers[file].mapped(self._key)
            for block in blocks:
                part[tuple(target for target, _ in block)] = shard[tuple(source for _, source in block)]
        return part


def _overlaps(wanted: Sequence[tuple[int, int]], stored: Sequence[tuple[int, int]]) -> list[tuple[slice, slice]]:
    """Along one dimension, each stretch that both have: its place in the wanted part, and in the stored shard."""

    def placed(spans: Sequence[tuple[int, int]]) -> Iterable[tuple[tuple[int, int], int]]:
        return zip(spans, accumulate((stop - start for start, stop in spans), initial=0))

    found = []
    for ((start, stop), at), ((their_start, their_stop), their_at) in product(placed(wanted), placed(stored)):
        first, last = max(start, their_start), min(stop, their_stop)
        if first < last:
            shift, their_shift = at - start, their_at - their_start
            found.append((slice(first + shift, last + shift), slice(first + their_shift, last + their_shift)))
    return found


def _crc32(index: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # the next save tries again
            path.unlink()
