"""How the ranks write and read a sharded checkpoint together. Rank 0 plans, and no tensor passes between them."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import MeshpassError, os_failures
from ..ir import Shape
from . import checkpoints, shard_files
from .checkpoint_folder import SHARED_DISK, Assembly, Draft, Shard, StoredTensor, read_index
from .checkpoints import TrainingProgress, reading
from .connections import Message
from .peers import Peers, Replies
from .rank_state import RankState
from .shard_files import Digest, Reader
from .state_layout import StateLayout, name_of, shape_of

_SAVE = "save(sharded=True)"


class Saving:
    """One save. The index names the files only when every rank has reported its own as whole."""

    def __init__(self, folder: Path, layout: Callable[[], StateLayout], progress: TrainingProgress) -> None:
        self._folder, self._layout, self._progress = folder, layout, progress
        self._draft: Draft | None = None  # only rank 0 has one
        self._tensors: dict[str, StoredTensor] = {}

    def run(self, peers: Peers, held: RankState, keys: Sequence[str]) -> None:
        try:
            task = peers.gather_and_reply(_SAVE, Message({"shapes": held.shapes(keys)}), self._begin).header
            peers.attempt_together(_SAVE, lambda: _write(task, held, peers.process.rank), self._commit)
        except BaseException:
            if self._draft is not None:
                self._draft.abandon()
            raise

    def _begin(self, messages: list[Message]) -> Replies:
        self._draft = draft = Draft(self._folder)
        shapes = [message.header["shapes"] for message in messages]
        declared: list[dict[str, tuple[str, Shape]]] = [{} for _ in messages]
        for key, tensor in self._layout().tensors.items():
            if all(key in shapes[rank] for rank in tensor.sources):
                dtype, shape = tensor.dtype.name, tensor.shape_from(tuple(shapes[tensor.sources[0]][key]))
                if dtype not in shard_files.DTYPES:
                    raise MeshpassError(f"safetensors cannot hold {name_of(key)}, which is {dtype}. Save one file")
                shards = [Shard(file=draft.file_of(rank), spans=tensor.spans(rank, shape)) for rank in tensor.sources]
                self._tensors[key] = StoredTensor(dtype=dtype, shape=shape, shards=shards)
                for rank, shard in zip(tensor.sources, shards):
                    declared[rank][key] = dtype, shape_of(shard["spans"])
        folder = os.path.realpath(self._folder)
        return lambda rank: Message({"folder": folder, "file": draft.file_of(rank), "declared": declared[rank]})

    def _commit(self, reports: list[Any]) -> None:
        assert self._draft is not None
        files = {self._draft.file_of(rank): Digest(*report) for rank, report in enumerate(reports) if report}
        self._draft.commit(checkpoints.header_of(self._layout(), self._progress), files, self._tensors)


def _write(task: Mapping[str, Any], held: RankState, rank: int) -> Digest | None:
    if not task["declared"]:
        return None
    path = _folder_of(task, rank) / task["file"]
    with os_failures(f"write {path}"):
        return shard_files.write(path, task["declared"], lambda key: held.read([key])[key])


def plan_load(
    folder: Path, layout: StateLayout, ranks: int
) -> tuple[list[str], TrainingProgress, Callable[[int], Any]]:
    """On rank 0: the keys that the checkpoint sets, its progress, and each rank's task for `Loading`."""
    index = read_index(folder)
    stored, files = index["tensors"], list(index["files"].items())
    with reading(folder):
        # These take no memory, and get the checks that the arrays of one file get.
        blanks = {key: np.broadcast_to(np.zeros((), each["dtype"]), each["shape"]) for key, each in stored.items()}
    fitted = checkpoints.for_job(folder, layout, blanks, index["per_replica"])
    origins = layout.origins(fitted.keys() & stored.keys())

    def task(rank: int) -> Any:
        parts = {}
        for key, origin in origins.items():
            if rank in (tensor := layout.tensors[key]).holders:
                parts[key] = {
                    "origin": origin,
                    "stored": stored[origin],
                    "spans": tensor.needed_spans(rank, stored[origin]["shape"]),
                    "shape": shape_of(tensor.needed_spans(rank, fitted[key].shape))[bool(tensor.replicas) :],
                }
        return {"folder": os.path.realpath(folder), "parts": parts, "checked": dict(files[rank::ranks])}

    return list(origins), TrainingProgress(index["updates"], index.get("seed")), task


class Loading:
    """One rank's share of a load."""

    def __init__(self, peers: Peers, task: Mapping[str, Any]) -> None:
        """Checks the files, and changes nothing. Each file's checksum is one rank's job."""
        self._peers, self._task, self._folder = peers, task, Path(task["folder"])
        self._assemblies: dict[str, Assembly] = {}
        self._readers: dict[str, Reader] = {}
        peers.attempt_together("load", self._check)
        peers.attempt_together("load", self._open)

    def write_to(self, held: RankState) -> None:
        def write() -> None:
            with reading(self._folder):
                for key, assembly in self._assemblies.items():
                    held.write(key, assembly.read(self._readers).reshape(self._task["parts"][key]["shape"]))

        self._peers.attempt_together("load", write)

    def _check(self) -> None:
        folder = _folder_of(self._task, self._peers.process.rank)
        for name, expected in self._task["checked"].items():
            with reading(path := folder / name):
                size, crc32 = shard_files.digest(path)
            if size != expected["size"]:
                raise MeshpassError(f"{path} is damaged: it has {size:,} bytes, not {expected['size']:,}")
            if crc32 != expected["crc32"]:
                raise MeshpassError(f"{path} is damaged: it does not match its checksum")

    def _open(self) -> None:
        with reading(self._folder):
            for key, part in self._task["parts"].items():
                self._assemblies[key] = assembly = Assembly(part["origin"], part["stored"], part["spans"])
                for name in assembly.blocks.keys() - self._readers.keys():
                    self._readers[name] = Reader(self._folder / name)


def _folder_of(task: Mapping[str, Any], rank: int) -> Path:
    if not os.path.isdir(task["folder"]):
        raise MeshpassError(f"rank {rank} does not find the folder {task['folder']}. {SHARED_DISK}")
    return Path(task["folder"])
