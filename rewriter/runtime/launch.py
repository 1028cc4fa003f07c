"""This process among those that Paddle's launcher started."""

import faulthandler
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..errors import MeshpassError
from .backend import core, failures, gpu_count

LAUNCHER = "python -m paddle.distributed.launch"
GRACE_SECONDS = 2.0  # for a wait that another, better informed one should end first


class Process(NamedTuple):
    rank: int
    ranks: int
    gpu: int | None


def this_process() -> Process:
    rank, ranks = _number("PADDLE_TRAINER_ID", 0), _number("PADDLE_TRAINERS_NUM", 1)
    if rank >= ranks:
        raise MeshpassError(f"PADDLE_TRAINER_ID is {rank}, but PADDLE_TRAINERS_NUM is {ranks}. Start with {LAUNCHER}")
    on_gpu = gpu_count() > 0 and os.environ.get("PADDLE_DISTRI_BACKEND") != "gloo"
    return Process(rank, ranks, _number("FLAGS_selected_gpus", 0) if on_gpu else None)


def own_host() -> str:
    """The address at which the launcher tells the other ranks to find this one."""
    for variable in ("PADDLE_CURRENT_ENDPOINT", "PADDLE_MASTER"):
        if endpoint := os.environ.get(variable):
            return endpoint.rpartition(":")[0]
    raise MeshpassError(f"PADDLE_MASTER is not set, so the ranks cannot meet. Start them with {LAUNCHER}")


def store() -> Any:
    """Paddle's own, so that a script may also call init_parallel_env. The first call waits for every rank."""
    with failures("connect the ranks"):
        return core.create_or_get_global_tcp_store()


@contextmanager
def watchdog(rank: int, seconds: float, awaited: str) -> Iterator[None]:
    """Ends the process if the block takes too long. A wait inside Paddle or NCCL cannot be interrupted."""

    def stop() -> None:
        print(f"meshpass: {timeout_message(rank, seconds, awaited)}", file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(seconds, stop)
    timer.start()
    # Some of Paddle's calls keep the timer's thread from running. This one prints the call and needs no thread.
    faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, file=2, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        timer.cancel()


def timeout_message(rank: int, seconds: float, awaited: str) -> str:
    return (
        f"rank {rank} waited {seconds:g} s for {awaited}. Every rank must make every call, in the same order. "
        "If a rank is only slow, give Trainer a longer timeout"
    )


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    first = text.partition(",")[0]
    if not first.isdecimal():
        raise MeshpassError(f"the environment variable {variable} is {text!r}, which is not a number")
    return int(first)
