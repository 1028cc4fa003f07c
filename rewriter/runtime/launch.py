"""This process among those that Paddle's launcher started, and how they talk outside the job's rings."""

import io
import os
from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from meshpass.errors import MeshpassError
from meshpass.runtime.backend import core, failures, paddle
from meshpass.runtime.parcels import Parcel, pack, unpack

LAUNCHER = "python -m paddle.distributed.launch"
_CHUNK = 4 * 2**20  # Paddle 3's store drops the connection over a value of more than 8 MiB

Replies = Callable[[int], Parcel]  # by rank


class Process:
    def __init__(self, rank: int, ranks: int, gpu: int | None) -> None:
        self.rank, self.ranks, self.gpu = rank, ranks, gpu
        self.place = paddle.CPUPlace() if gpu is None else paddle.CUDAPlace(gpu)
        self._chunks: Counter[tuple[int, int]] = Counter()  # so far, by sender and receiver

    @cached_property
    def store(self) -> Any:
        """Paddle's own, so that a script may also call init_parallel_env. Rank 0 serves it."""
        if not os.environ.get("PADDLE_MASTER") and not os.environ.get("PADDLE_TRAINER_ENDPOINTS"):
            raise MeshpassError(f"PADDLE_MASTER is not set, so the ranks cannot meet. Start them with {LAUNCHER}")
        with failures("connect the ranks"):
            return core.create_or_get_global_tcp_store()

    def consult(self, call: str, parcel: Parcel, decide: Callable[[list[Parcel]], Replies]) -> Parcel:
        """Every rank sends a parcel, rank 0 decides on them all, and each gets its reply, or the same error."""
        if self.ranks == 1:
            return decide([parcel])(0)
        with failures(f"reach the other ranks for {call}, which every rank must call"):
            if self.rank:
                self._send(0, Parcel({**parcel.header, "call": call}, parcel.arrays))
                reply = self._receive(0)
                if "error" in reply.header:
                    raise MeshpassError(reply.header["error"])
                return reply
            others = [self._receive(rank) for rank in range(1, self.ranks)]
        try:
            for rank, other in enumerate(others, start=1):
                if other.header["call"] != call:
                    theirs = other.header["call"]
                    raise MeshpassError(f"rank 0 called {call} and rank {rank} {theirs}. Make the same calls on each")
            replies = decide([parcel, *others])
        except Exception as error:
            failed = Parcel({"error": str(error) if isinstance(error, MeshpassError) else f"rank 0 failed: {error!r}"})
            self._reply(lambda _: failed)
            raise
        self._reply(replies)
        return replies(0)

    def _reply(self, replies: Replies) -> None:
        with failures("reach the other ranks"):
            for rank in range(1, self.ranks):
                self._send(rank, replies(rank))

    def _send(self, receiver: int, parcel: Parcel) -> None:
        """Waits until each chunk has been taken: the store stays small, and rank 0 cannot exit while it is needed."""
        packed = io.BytesIO()
        pack(parcel, packed)
        data = packed.getbuffer()
        for start in range(0, len(data), _CHUNK):
            key, more = self._next_key(self.rank, receiver), start + _CHUNK < len(data)
            self.store.set(key, bytes([more]) + data[start : start + _CHUNK])
            self.store.wait(f"{key}/taken")

    def _receive(self, sender: int) -> Parcel:
        packed, more = io.BytesIO(), True
        while more:
            key = self._next_key(sender, self.rank)
            chunk = self.store.get(key)
            self.store.set(key, "-")  # the store cannot delete
            self.store.set(f"{key}/taken", "-")
            more = chunk[0]
            packed.write(chunk[1:])
        return unpack(packed)

    def _next_key(self, sender: int, receiver: int) -> str:
        self._chunks[sender, receiver] += 1
        return f"meshpass/{sender}/{receiver}/{self._chunks[sender, receiver]}"


def this_process() -> Process:
    rank, ranks = _number("PADDLE_TRAINER_ID", 0), _number("PADDLE_TRAINERS_NUM", 1)
    if rank >= ranks:
        raise MeshpassError(f"PADDLE_TRAINER_ID is {rank}, but PADDLE_TRAINERS_NUM is {ranks}. Start with {LAUNCHER}")
    has_gpu = core.is_compiled_with_cuda() and core.get_cuda_device_count() > 0
    on_gpu = has_gpu and os.environ.get("PADDLE_DISTRI_BACKEND") != "gloo"
    return _process(rank, ranks, _number("FLAGS_selected_gpus", 0) if on_gpu else None)


_process = cache(Process)  # trainers share the store, and so the numbering of its keys


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    first = text.partition(",")[0]
    if not first.isdecimal():
        raise MeshpassError(f"the environment variable {variable} is {text!r}, which is not a number")
    return int(first)
