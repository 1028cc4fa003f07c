"""Where each whole tensor lies among the ranks. Only rank 0 keeps this."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import numpy as np

from ..errors import MeshpassError
from ..ir import BATCH_AXIS, Mesh, ProcessGroup, Shape
from ..ir.manifest import StateEntry
from ..ir.shards import DimShards, Sharding, shard_index, whole_shape
from ..syntax import suggestion
from .backend import Array, widened
from .rank_state import SERIAL
from .refusals import listed

Spans = list[list[tuple[int, int]]]  # by dimension, the stretches of a whole tensor that a shard joins


@dataclass
class Tensor:
    shard: Shape
    dtype: np.dtype[Any]
    sharding: Sharding
    replicas: ProcessGroup | None  # each has a value of its own, and the whole tensor stacks them
    sources: list[int]  # the ranks to read it from, one for each shard
    holders: list[int]
    needed: bool  # main reads its old value
    derived: bool  # no state, though persistable
    has_whole_copy: bool  # ZeRO slices it, but not the half parameter that is rounded from it

    @property
    def shape(self) -> Shape:
        return self.shape_from(self.shard)

    def shape_from(self, shard: Shape) -> Shape:
        stacked = (self.replicas.size,) if self.replicas else ()
        return stacked + whole_shape(self.sharding, shard)

    def index(self, rank: int) -> tuple[Any, ...]:
        """Of the shard that a rank gives."""
        return self._index(rank, self.sharding)

    def needed_index(self, rank: int) -> tuple[Any, ...]:
        """Of what a rank needs to set all its copies."""
        return self._index(rank, self._needed_sharding())

    def spans(self, rank: int, whole: Shape) -> Spans:
        """As `index`, but a replica's value keeps the axis along which the replicas are stacked."""
        return self._spans(rank, whole, self.sharding)

    def needed_spans(self, rank: int, whole: Shape) -> Spans:
        return self._spans(rank, whole, self._needed_sharding())

    def _needed_sharding(self) -> Sharding:
        unsliced = [dim if dim and dim.group.name != BATCH_AXIS else None for dim in self.sharding]
        return unsliced if self.has_whole_copy else self.sharding

    def _spans(self, rank: int, whole: Shape, sharding: Sharding) -> Spans:
        dims = chain([DimShards(self.replicas)] if self.replicas else [], sharding, repeat(None))
        ranges = (dim.spans(rank, size) if dim else [range(size)] for size, dim in zip(whole, dims))
        return [[(span.start, span.stop) for span in spans] for spans in ranges]

    def _index(self, rank: int, sharding: Sharding) -> tuple[Any, ...]:
        replica = (self.replicas.position(rank),) if self.replicas else ()
        return replica + shard_index(sharding, rank, whole_shape(self.sharding, self.shard))


class StateLayout:
    def __init__(self, state: Mapping[str, StateEntry], mesh: Mesh, inventories: Sequence[Mapping[str, Any]]) -> None:
        self._mesh = mesh
        self.tensors: dict[str, Tensor] = {}
        self._masters = {key: master for inventory in inventories for key, master in inventory["masters"].items()}
        for key in sorted({key for inventory in inventories for key in inventory["tensors"]}):
            held = {rank: found["tensors"][key] for rank, found in enumerate(inventories) if key in found["tensors"]}
            added = StateEntry(name_of(key), next(iter(held.values()))["dims_mapping"], list(held))
            entry = state[name_of(key)] if key.startswith(SERIAL) else added
            self.tensors[key] = self._tensor(key, entry, held)

    def sent_by(self, rank: int) -> list[str]:
        return [key for key, tensor in self.tensors.items() if rank in tensor.sources and not tensor.derived]

    def joined(self, shards: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
        """Whole tensors, from what each rank sent."""
        wholes = {}
        for key, tensor in self.tensors.items():
            if all(key in shards[rank] for rank in tensor.sources):
                wholes[key] = shards[tensor.sources[0]][key]
                if len(tensor.sources) > 1:
                    wholes[key] = np.empty(tensor.shape, tensor.dtype)
                    for rank in tensor.sources:
                        wholes[key][tensor.index(rank)] = shards[rank][key]
        return wholes

    def shards(self, wholes: Mapping[str, Array], rank: int) -> dict[str, Array]:
        held = (key for key in wholes if rank in self.tensors[key].holders)
        return {key: np.asarray(wholes[key][self.tensors[key].needed_index(rank)]) for key in held}

    def accepted(self, given: Mapping[str, Any]) -> dict[str, Array]:
        """All are checked before any is written."""
        if unknown := [name_of(key) for key in given if key not in self.tensors]:
            near = suggestion(unknown[0], (name_of(key) for key in self.tensors if key.startswith(SERIAL)))
            hint = near or " Names are those of the serial program's variables"
            raise MeshpassError(f"the job has no state named {listed(unknown)}.{hint}")
        wholes = {key: self._fitted(key, value) for key, value in given.items() if not self.tensors[key].derived}
        return {key: wholes[origin] for key, origin in self.origins(wholes).items()}

    def origins(self, given: Collection[str]) -> dict[str, str]:
        """For each tensor that the given ones set, the one whose value it takes."""
        # A master that the serial program has of its own would undo new weights at the first update.
        return {master: key for key, master in self._masters.items() if key in given} | {key: key for key in given}

    def _fitted(self, key: str, given: Any) -> Array:
        tensor, name = self.tensors[key], name_of(key)
        try:
            value = np.asarray(given)
        except (TypeError, ValueError) as error:
            raise MeshpassError(f"the value for {name} is not an array: {error}") from error
        if "bfloat16" in str(getattr(given, "dtype", "")):  # a tensor of Paddle's or an array of ml_dtypes
            value = widened(value.view(np.uint16))
        if value.dtype.kind.replace("u", "i") != tensor.dtype.kind.replace("u", "i"):
            raise MeshpassError(f"{name} holds {tensor.dtype}, and the value given is {value.dtype}. Convert it")
        if value.shape in ((), (1,)) and tensor.shape in ((), (1,)):  # Paddle changed its scalars' shape in 2.5
            return value.reshape(tensor.shape)
        if value.ndim != len(tensor.shape) or any(0 <= size != got for size, got in zip(tensor.shape, value.shape)):
            stacked = ", with a value for each replica" if tensor.replicas else ""
            raise MeshpassError(f"{name} has the shape {list(tensor.shape)}{stacked}, not {list(value.shape)}")
        return value

    def _tensor(self, key: str, entry: StateEntry, held: Mapping[int, Mapping[str, Any]]) -> Tensor:
        mesh, ranks = self._mesh, entry.ranks
        replicas = mesh.group(BATCH_AXIS) if entry.per_replica and BATCH_AXIS in mesh.axes else None
        if replicas:
            ranks = [rank + i * replicas.stride for rank in ranks for i in range(replicas.size)]
        if not ranks or not held.keys() >= set(ranks) or max(entry.dims_mapping, default=-1) >= len(mesh.axes):
            raise MeshpassError(f"the manifest and the programs disagree on {name_of(key)}. Write the job again")
        shard = tuple(held[ranks[0]]["shape"])
        sharding = entry.sharding(mesh)[: len(shard)]
        groups = [*filter(None, [replicas]), *(dim.group for dim in sharding if dim)]
        sources = {tuple(group.position(rank) for group in groups): rank for rank in reversed(ranks)}
        if len(sources) != np.prod([group.size for group in groups]):
            raise MeshpassError(f"the manifest names no rank for a shard of {name_of(key)}. Write the job again")
        return Tensor(
            shard,
            np.dtype(held[ranks[0]]["dtype"]),
            sharding,
            replicas,
            sorted(sources.values()),
            holders=list(held),
            needed=any(found["needed"] for found in held.values()),
            derived=all(found["derived"] for found in held.values()),
            has_whole_copy=any(found["has_whole_copy"] for found in held.values()),
        )


def shape_of(spans: Spans) -> Shape:
    return tuple(sum(stop - start for start, stop in dim) for dim in spans)


def name_of(key: str) -> str:
    return key.partition("/")[2]
