"""A replica's share of a batch, and its micro-batches."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import MeshpassError
from ..ir import Var
from .connections import Message
from .peers import Peers, Replies
from .refusals import listed

Feed = Mapping[str, Any]


def open_sizes(feed: Feed, variables: Mapping[str, Var]) -> dict[str, int]:
    """For each feed, the size that may be its count of samples: its first, unless the file fixes that in all feeds."""
    dims = {name: variables[name].shape.index(-1) for name in feed if -1 in variables[name].shape}
    leading = {name: dim for name, dim in dims.items() if dim == 0}
    shapes = {name: np.shape(feed[name]) for name in dims}
    return {name: int(shapes[name][dim]) for name, dim in (leading or dims).items() if dim < len(shapes[name])}


def sample_counts(sizes: Sequence[Mapping[str, int]]) -> tuple[int, ...]:
    """Each rank's count of samples, from its open sizes. Most feeds have a row for each sample, unlike a table."""
    names = [name for name in sizes[0] if all(name in each for each in sizes)]
    votes = Counter(tuple(each[name] for each in sizes) for name in names)
    return max(votes, key=lambda counts: (votes[counts], len(set(counts))), default=(1,) * len(sizes))


def require_equal_shares(peers: Peers, sizes: Mapping[str, int]) -> None:
    """Gradients are averaged over the replicas, so a smaller share would count for too much."""

    def compare(messages: list[Message]) -> Replies:
        counts = sample_counts([message.header["sizes"] for message in messages])
        for rank, count in enumerate(counts):
            if count != counts[0]:
                raise MeshpassError(
                    f"rank 0 has {counts[0]} samples and rank {rank} has {count}, so the update would not be that of "
                    "the whole batch. Give every replica an equal share"
                )
        return lambda _: Message()

    peers.gather_and_reply("update", Message({"sizes": sizes}), compare)


def micro_batches(feed: Feed, variables: Mapping[str, Var], count: int) -> list[Feed]:
    """Equal parts along the first dimension. A feed of just its declared size, such as a rate, goes whole to each."""
    if count == 1:
        return [feed]
    arrays = {name: np.asarray(value) for name, value in feed.items()}
    batched = {
        name: array for name, array in arrays.items() if array.ndim and array.shape[:1] != variables[name].shape[:1]
    }
    rows = {len(array) for array in batched.values()}
    if len(rows) > 1:
        raise MeshpassError(
            f"{listed(batched)} differ in their first dimension, so update cannot split them into micro-batches. "
            "Split them yourself, and call step for each"
        )
    # Where the file fixes the batch size, a feed of one micro-batch must not be repeated in silence.
    fixed = {variables[name].shape[:1] for name in batched}
    if short := [name for name in arrays.keys() - batched if not batched or variables[name].shape[:1] in fixed]:
        raise MeshpassError(f"{listed(short)} holds one micro-batch, and update takes all {count} of them")
    if any(size % count or not size for size in rows):
        raise MeshpassError(f"the feed has {min(rows)} samples, which do not split into {count} equal micro-batches")
    parts = {name: np.split(array, count) for name, array in batched.items()}
    return [arrays | {name: split[index] for name, split in parts.items()} for index in range(count)]
