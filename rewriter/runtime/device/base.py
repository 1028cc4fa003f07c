"""What the CPU and a GPU have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from ...errors import MeshpassError
from ...ir import Program
from ...ir.manifest import Rings, group_of
from ..backend import Array, failures, loaded, paddle, static_mode, widened
from ..peers import Peers


class Device(ABC):
    def __init__(self, peers: Peers, rings: Rings, place: Any) -> None:
        self.peers, self.place = peers, place
        found = {ring: group_of(rings, ring, peers.process.rank) for ring in rings}
        self.groups = {ring: group for ring, group in sorted(found.items()) if group}  # this rank's, by ring id

    @abstractmethod
    def adapt(self, program: Program) -> Program:
        """The program as this device can run it."""

    @abstractmethod
    def stored(self, value: Array, dtype: int | None) -> Array:
        """The value as an adapted program holds a variable that the file declares with this dtype."""

    @abstractmethod
    def generators(self) -> list[Any]:
        """Those of Paddle's random generators from which ops draw here."""

    @abstractmethod
    def _communicating(self, doing: str) -> AbstractContextManager[None]:
        """Around each run: turns a collective that does not end into a message."""

    def load(self, program: Program) -> Any:
        """With an executor of its own, since one keeps only a few programs ready to run."""
        with failures("load the job"), static_mode():
            return partial(paddle.static.Executor(self.place).run, loaded(self.adapt(program)))

    def run(
        self, program: Any, scope: Any, doing: str, feed: Mapping[str, Any] | None = None, fetch: Sequence[str] = ()
    ) -> dict[str, Array]:
        """`program` is what `load` returned. `doing` completes "Paddle could not"."""
        with self._communicating(doing), failures(doing), static_mode():
            values = program(dict(feed or {}), list(fetch), scope=scope)
            if empty := [name for name, value in zip(fetch, values) if value is None]:
                rank = self.peers.process.rank
                raise MeshpassError(f"rank {rank} holds no value of {empty[0]}. `state` gives all state")
            return {name: widened(np.array(value)) for name, value in zip(fetch, values)}
