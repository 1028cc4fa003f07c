"""One rank of a job, in training."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meshpass.analysis.interface import feed_names
from meshpass.errors import MeshpassError
from meshpass.files.load import Stored, load_job
from meshpass.ir import Program
from meshpass.lower.ranks import Lowered
from meshpass.runtime import checkpoints, refusals
from meshpass.runtime.backend import Array, failures, loaded, paddle, static_mode
from meshpass.runtime.holdings import SERIAL, Holdings, widened
from meshpass.runtime.launch import Replies, this_process
from meshpass.runtime.layout import Layout, listed, name_of
from meshpass.runtime.parcels import Parcel
from meshpass.runtime.rings import make_rings


class Trainer:
    """Loads this rank's programs, makes the rings and runs startup. Every rank makes the same calls, in one order.

    `job` is a folder that `meshpass apply` wrote, or a serial program.
    """

    rank: int
    replica: int  # the position on `dp`. Ranks of one replica take the same feed
    replicas: int
    micro_steps: int  # calls of `step` for one update
    updates: int  # finished so far, those before a checkpoint included

    def __init__(self, job: str | os.PathLike[str]) -> None:
        self._process = process = this_process()
        stored = Stored(os.fspath(job))
        refusals.demand_launched(os.fspath(job), stored.mesh, process)
        self._mesh, self._manifest = stored.mesh, _manifest(os.fspath(job), stored)
        programs = {"startup": Program.empty()} | stored.programs(process.rank)
        refusals.demand_runnable(self._manifest, programs.values(), process)

        self.rank, self.micro_steps, self.updates = process.rank, self._manifest["micro_steps"], 0
        self.replica, self.replicas = self._mesh.replicas.position(self.rank), self._mesh.replicas.size
        self._variables = programs["main"].vars
        read = {name for op in programs["main"].all_ops() for name in op.reads}
        fed = read.intersection(feed_names(programs["main"]), self._variables)
        self._feeds = {name for name in fed if not self._variables[name].persistable}

        self._demand_one_job()
        make_rings(process, self._manifest["rings"], self._manifest.get("target", "current"))
        self._held = Holdings(programs, self._manifest["state"], process.place)
        with failures("start the job"), static_mode():
            self._executor, self._main = paddle.static.Executor(process.place), loaded(programs["main"])
            if programs["startup"].ops:
                self._executor.run(loaded(programs["startup"]), scope=self._held.scope)
        plan = process.consult("Trainer", Parcel(self._held.inventory()), self._plan).header
        self._sent, self._rates, self._unset = plan["sent"], plan["rates"], set(plan["unset"])

    def step(self, feed: Mapping[str, Any]) -> float:
        """Run one micro-step on this replica's micro-batch. Returns its loss, unscaled and not averaged over ranks."""
        if (loss := self._manifest["loss"]) is None:
            raise MeshpassError("the program has no backward pass, and so no loss. Use run(feed, fetch)")
        return float(self.run(feed, [loss])[loss].sum())

    def run(self, feed: Mapping[str, Any], fetch: Sequence[str]) -> dict[str, Array]:
        """One micro-step, like `step`. Returns the named variables as this rank holds them."""
        self._demand_state()
        if isinstance(fetch, str):
            raise MeshpassError("fetch is a list of names, not one name")
        if unknown := {*feed, *fetch} - self._variables.keys():
            raise MeshpassError(f"rank {self.rank} has no variable {listed(unknown)}")
        if state := [name for name in feed if self._variables[name].persistable]:
            raise MeshpassError(f"{listed(state)} is state, not a feed. Use set_state or set_learning_rate")
        if missing := self._feeds - feed.keys():
            raise MeshpassError(f"the feed lacks {listed(missing)}")
        with failures("run a step"), static_mode():
            values = self._executor.run(self._main, dict(feed), list(fetch), scope=self._held.scope)
        self.updates += self._held.micro_step() == 0
        return {name: widened(np.array(value)) for name, value in zip(fetch, values)}

    def set_learning_rate(self, rate: float) -> None:
        """The optimizer's rate from the next update on. A parameter's own multiplier still applies."""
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

    def state(self) -> dict[str, Array]:
        """On every rank: parameters, moments and statistics, whole and under their serial names."""

        def join(parcels: list[Parcel]) -> Replies:
            wholes = self._layout.joined([parcel.arrays for parcel in parcels])
            return lambda _: Parcel(arrays=wholes)

        own = self._held.read(key for key in self._sent if key.startswith(SERIAL))
        wholes = self._process.consult("state", Parcel(arrays=own), join).arrays
        return {name_of(key): value for key, value in wholes.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace some or all of what `state` returns. Rank 0's values go to every rank; the others may give {}."""

        def accepted() -> tuple[dict[str, Array], int]:
            return self._layout.accepted({f"{SERIAL}{name}": value for name, value in state.items()}), self.updates

        self._hand_out("set_state", accepted)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Rank 0 writes a checkpoint, as one file. An earlier checkpoint there is replaced in one step."""

        def write(parcels: list[Parcel]) -> Replies:
            wholes = self._layout.joined([parcel.arrays for parcel in parcels])
            checkpoints.write(Path(path), self._layout, wholes, self.updates)
            return lambda _: Parcel()

        self._demand_state()
        self._demand_between_updates("save")
        self._process.consult("save", Parcel(arrays=self._held.read(self._sent)), write)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Resume from a checkpoint of any job of the same serial program. Only rank 0 reads the file."""
        self._hand_out("load", lambda: checkpoints.read(Path(path), self._layout))

    def _hand_out(self, call: str, source: Callable[[], tuple[dict[str, Array], int]]) -> None:
        def cut(_: list[Parcel]) -> Replies:
            wholes, updates = source()
            return lambda rank: Parcel({"set": list(wholes), "updates": updates}, self._layout.pieces(wholes, rank))

        self._demand_between_updates(call)
        header, pieces = self._process.consult(call, Parcel(), cut)
        for key, piece in pieces.items():
            self._held.write(key, piece)
        self._unset.difference_update(header["set"])
        self.updates = header["updates"]

    def _plan(self, parcels: list[Parcel]) -> Replies:
        inventories = [parcel.header for parcel in parcels]
        self._layout = Layout(self._manifest["state"], self._mesh, inventories)
        rates = {name: writer for inventory in inventories for name, writer in inventory["rates"].items()}
        unset = {key for inventory in inventories for key, found in inventory["tensors"].items() if found["unset"]}
        return lambda rank: Parcel({"sent": self._layout.sent_by(rank), "rates": rates, "unset": sorted(unset)})

    def _demand_one_job(self) -> None:
        """Machines that each have a copy of the folder may have different ones."""

        def compare(parcels: list[Parcel]) -> Replies:
            for rank, parcel in enumerate(parcels):
                if parcel.header["job"] != parcels[0].header["job"]:
                    raise MeshpassError(f"rank {rank} has another job than rank 0. Copy one folder to every machine")
            return lambda _: Parcel()

        digest = hashlib.sha256(json.dumps(self._manifest).encode()).hexdigest()
        self._process.consult("Trainer", Parcel({"job": digest}), compare)

    def _demand_state(self) -> None:
        if self._unset:
            raise MeshpassError(
                f"no startup gives a value to {listed(map(name_of, self._unset))}. "
                "Call load or set_state first, or write the job again with --startup"
            )

    def _demand_between_updates(self, call: str) -> None:
        if done := self._held.micro_step():
            raise MeshpassError(
                f"cannot {call} after {done} of an update's {self.micro_steps} micro-steps. Finish the update first"
            )


def _manifest(job: str, stored: Stored) -> dict[str, Any]:
    """A serial program has none, and gets the one that it would be written with."""
    manifest = stored.manifest() or Lowered(load_job(job)).manifest()
    for key in ("rings", "micro_steps", "loss", "state"):
        if key not in manifest or (key == "rings" and not all(map(str.isdecimal, manifest[key]))):
            raise MeshpassError(f"the manifest of {job} is damaged: {key} is missing or wrong. Write the job again")
    return manifest
