"""Connections between the ranks' hosts, which carry messages of named arrays.

Paddle's own means cannot keep a deadline: its store waits for ever, and Gloo gives up after a fixed 30 seconds.
"""

import json
import socket
from collections.abc import Mapping
from functools import cache
from io import BufferedRWPair
from typing import Any, NamedTuple

import numpy as np

from .backend import Array, failures
from .launch import Process, own_host, store, watchdog

_ADDRESS_KEY = "meshpass/address/{}"


class Message(NamedTuple):
    header: Mapping[str, Any] = {}  # JSON
    arrays: Mapping[str, Array] = {}


class Connection:
    """Its methods raise TimeoutError past the timeout, and another OSError if the other end has gone."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connected
        self._stream: BufferedRWPair = connected.makefile("rwb")

    def send(self, message: Message, timeout: float) -> None:
        self._socket.settimeout(timeout)
        self._stream.write(json.dumps([message.header, list(message.arrays)]).encode() + b"\n")
        for array in message.arrays.values():
            np.lib.format.write_array(self._stream, array, allow_pickle=False)
        self._stream.flush()

    def receive(self, timeout: float) -> Message:
        self._socket.settimeout(timeout)
        try:
            header, names = json.loads(self._stream.readline())
            return Message(header, {name: np.lib.format.read_array(self._stream, allow_pickle=False) for name in names})
        except ValueError as error:
            raise ConnectionError("the message was cut off") from error


class Connections:
    """One to each rank that this one talks to, made on first use: the higher rank calls the lower."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.lost: str | None = None  # why the ranks can no longer talk
        self._open: dict[int, Connection] = {}
        self._listener: socket.socket | None = None

    def listen(self, timeout: float) -> None:
        if self._listener is None:
            listener = socket.create_server((own_host(), 0), backlog=socket.SOMAXCONN)
            with watchdog(self._rank, timeout, "the other ranks to start"), failures("connect the ranks"):
                store().set(_ADDRESS_KEY.format(self._rank), json.dumps(listener.getsockname()))
            self._listener = listener

    def to(self, rank: int, timeout: float) -> Connection:
        while rank not in self._open:
            if rank < self._rank:
                self._call(rank, timeout)
            else:
                self._accept(timeout)
        return self._open[rank]

    def _call(self, rank: int, timeout: float) -> None:
        with watchdog(self._rank, timeout, f"rank {rank} to start"), failures(f"reach rank {rank}"):
            host, port = json.loads(store().get(_ADDRESS_KEY.format(rank)))
        self._open[rank] = Connection(socket.create_connection((host, port), timeout))
        self._open[rank].send(Message({"rank": self._rank}), timeout)

    def _accept(self, timeout: float) -> None:
        assert self._listener is not None
        self._listener.settimeout(timeout)
        connection = Connection(self._listener.accept()[0])
        self._open[connection.receive(timeout).header["rank"]] = connection


@cache
def connections_of(process: Process) -> Connections:
    """The trainers of one process share them."""
    return Connections(process.rank)
