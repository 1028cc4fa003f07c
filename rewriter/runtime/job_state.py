"""The state of all ranks as that of one serial program: reading, setting, saving and loading it."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import MeshpassError
from ..ir.manifest import Manifest
from . import checkpoint_folder, checkpoints
from .backend import Array
from .checkpoints import TrainingProgress
from .connections import Message
from .peers import Decide, Peers, Replies
from .rank_state import SERIAL, RankState
from .refusals import listed
from .sharded_checkpoints import Loading, Saving, plan_load
from .state_layout import StateLayout, name_of
from .tied import by_variable


class JobState:
    """Make it after startup. Every rank makes the same calls, and rank 0's arguments count."""

    def __init__(self, held: RankState, manifest: Manifest, peers: Peers, seed: int) -> None:
        self._held, self._manifest, self._peers, self.first_seed = held, manifest, peers, seed
        plan = peers.gather_and_reply("Trainer", Message(held.inventory()), self._plan).header
        self._sent, self._rates, self._unset = plan["sent"], plan["rates"], set(plan["unset"])
        self._stand_ins, self._keys, self.first_seed = set(plan["stand_ins"]), plan["keys"], plan["seed"]
        self._is_half_loaded = False

    def set_learning_rate(self, rate: float) -> None:
        for name, writer in self._rates.items():
            if writer is not None:
                raise MeshpassError(f"the program has a schedule of its own: {name} comes from {writer}")
        if len(self._rates) != 1:
            several = f"several learning rates ({listed(self._rates)}). Give each to set_state"
            raise MeshpassError(f"the program has {several if self._rates else 'no learning rate'}")
        if not 0 <= rate < math.inf:
            raise MeshpassError(f"a learning rate is finite and not negative, so it cannot be {rate}")
        (name,) = self._rates
        self._held.fill(SERIAL + name, rate)
        self._unset.discard(SERIAL + name)

    def whole(self) -> dict[str, Array]:
        def join(messages: list[Message]) -> Replies:
            wholes = self._layout.joined([message.arrays for message in messages])
            return lambda _: Message(arrays=wholes)

        own = self._held.read(key for key in self._sent if key.startswith(SERIAL))
        wholes = self._peers.gather_and_reply("state", Message(arrays=own), join).arrays
        return {name_of(key): value for key, value in wholes.items()}

    def state_dict(self) -> dict[str, Array]:
        self._require_weights()
        state = self.whole()
        return {key: state[name] for key, name in self._keys.items() if name in state} if self._keys else state

    def set(self, state: Mapping[str, Any], progress: TrainingProgress) -> TrainingProgress:
        def hand_out(_: list[Message]) -> Replies:
            given = by_variable(state, self._keys)
            return self._handed_out(self._layout.accepted({SERIAL + name: given[name] for name in given}), progress)

        return self._receive("set_state", hand_out)

    def save(self, path: Path, progress: TrainingProgress, sharded: bool) -> None:
        def write(messages: list[Message]) -> Replies:
            if checkpoint_folder.is_checkpoint(path):
                raise MeshpassError(f"{path} is a sharded checkpoint. Save with sharded=True, or choose another name")
            checkpoints.write(path, self._layout, self._layout.joined([each.arrays for each in messages]), progress)
            return lambda _: Message()

        self.require_complete()
        self.require_between_updates("save")
        if sharded:
            Saving(path, lambda: self._layout, progress).run(self._peers, self._held, self._sent)
        else:
            self._peers.gather_and_reply("save", Message(arrays=self._held.read(self._sent)), write)

    def load(self, path: Path) -> TrainingProgress:
        def hand_out(messages: list[Message]) -> Replies:
            if not os.path.isdir(path):
                return self._handed_out(*checkpoints.read(path, self._layout))
            keys, progress, task = plan_load(path, self._layout, len(messages))
            return lambda rank: Message({"set": keys, "progress": progress, "task": task(rank)})

        progress = self._receive("load", hand_out)
        self._is_half_loaded = False
        return progress

    def _handed_out(self, wholes: Mapping[str, Array], progress: TrainingProgress) -> Replies:
        return lambda rank: Message({"set": list(wholes), "progress": progress}, self._layout.shards(wholes, rank))

    def _receive(self, call: str, hand_out: Decide) -> TrainingProgress:
        """Each rank gets its shards, or the task of reading them."""
        self.require_between_updates(call)
        header, shards = self._peers.gather_and_reply(call, Message(), hand_out)
        if "task" in header:
            loading = Loading(self._peers, header["task"])
            self._is_half_loaded = True  # it stays so if the disk fails from here on
            loading.write_to(self._held)
        for key, shard in shards.items():
            self._held.write(key, shard)
        self._unset.difference_update(header["set"])
        return TrainingProgress(*header["progress"])

    def _plan(self, messages: list[Message]) -> Replies:
        inventories = [message.header for message in messages]
        self._layout = StateLayout(self._manifest.state, self._manifest.mesh, inventories)
        rates = {name: writer for inventory in inventories for name, writer in inventory["rates"].items()}
        unset = {key for inventory in inventories for key, found in inventory["tensors"].items() if found["unset"]}
        stand_ins = {key for inventory in inventories for key in inventory["stand_ins"]}
        keys = {key: name for inventory in inventories for key, name in inventory["keys"].items()}
        common = {"rates": rates, "unset": sorted(unset | stand_ins), "stand_ins": sorted(stand_ins), "keys": keys}
        return lambda rank: Message({"sent": self._layout.sent_by(rank), "seed": self.first_seed, **common})

    def _require_weights(self) -> None:
        if self._is_half_loaded:
            raise MeshpassError("a load failed halfway, so the state is partly old and partly new. Call load again")
        if lacking := set(map(name_of, self._unset & self._stand_ins)) - self._rates.keys():
            raise MeshpassError(
                f"the job lacks the layer's weights for {listed(lacking)}. "
                "Call set_state(layer.state_dict()) or load first"
            )

    def require_complete(self) -> None:
        self._require_weights()
        if self._unset & self._stand_ins:
            raise MeshpassError(
                "the optimizer had an LRScheduler, which lives in Python. "
                "Call set_learning_rate(scheduler()) before each update"
            )
        if self._unset:
            raise MeshpassError(
                f"no startup gives a value to {listed(map(name_of, self._unset))}. "
                "Call load or set_state first, or write the job again with --startup"
            )

    def require_between_updates(self, call: str) -> None:
        if done := self._held.micro_step():
            raise MeshpassError(
                f"cannot {call} after {done} of an update's {self._manifest.micro_steps} micro-steps. "
                "Finish the update first"
            )
