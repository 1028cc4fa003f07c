"""One rank of a job, in training."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, overload

from ..analysis.interface import feed_names
from ..analysis.randomness import draws_anew
from ..emit.lowered import Lowered
from ..errors import MeshpassError
from ..files.load import Stored, load_job
from ..files.manifest import manifest_text
from ..ir import Program, dtype_name
from ..ir.schedule import with_ranges
from .backend import Array
from .batches import Feed, micro_batches, open_sizes, require_equal_shares
from .checkpoints import TrainingProgress
from .connections import Message
from .device import open_device
from .device.half import half_dtypes
from .evaluation import forward_program
from .job_state import JobState
from .launch import this_process
from .peers import Peers, Replies
from .rank_state import RankState
from .refusals import listed, require_known_rings, require_launched
from .seeds import Seeds
from .stage_runner import StageRunner
from .stages import from_all_stages, joined_stages, line_of
from .whole_loss import WholeLoss, whole_loss

_LOG = logging.getLogger("meshpass")
_LONGEST_TIMEOUT = 1e6  # seconds


class Trainer:
    """Loads this rank's programs, makes the rings and runs startup. Every rank makes the same calls, in one order.

    `job` is a folder that `meshpass apply` wrote, or a serial program. A rank stops when it has waited `timeout`
    seconds for another.
    """

    rank: int
    replica: int  # the position on `dp`. Ranks of one replica take the same feed
    replicas: int
    micro_steps: int  # calls of `step` for one update
    updates: int  # finished so far, those before a checkpoint included

    def __init__(self, job: str | os.PathLike[str], *, timeout: float = 1800) -> None:
        if not 0 < timeout <= _LONGEST_TIMEOUT:
            raise MeshpassError(f"timeout is in seconds, above 0 and at most {_LONGEST_TIMEOUT:,.0f}, not {timeout}")
        process, stored = this_process(), Stored(os.fspath(job))
        require_launched(os.fspath(job), stored.mesh, process)
        # A serial program has no manifest, and gets the one that it would be written with.
        self._manifest = stored.manifest if stored.manifest.exists else Lowered(load_job(os.fspath(job))).manifest
        self._mesh = stored.mesh
        programs = {"startup": Program.empty()} | stored.programs(process.rank)
        require_known_rings(self._manifest.rings, programs.values(), process.rank)

        self.rank, self.micro_steps, self.updates = process.rank, self._manifest.micro_steps, 0
        self.replica, self.replicas = self._mesh.replicas.position(self.rank), self._mesh.replicas.size
        self._variables, self._feeds = programs["main"].vars, _feeds_of(programs["main"])
        self._peers = Peers(process, timeout)
        self._require_one_job()
        self._device = open_device(self._peers, self._manifest.rings)

        self._held = RankState(programs, self._manifest, self._device)
        stages = self._manifest.stages
        self._seeds = Seeds(with_ranges(programs["main"]) if stages else programs["main"], self._manifest, self.rank)
        self._main = self._device.load(self._seeds.main)
        whole = programs["main"]
        if stages is not None:
            whole = joined_stages([stored.programs(rank)["main"] for rank in line_of(self._mesh, self.rank)])
            self._variables, self._feeds = whole.vars, _feeds_of(whole)
        if process.gpu is None and self.rank == 0:
            for name in map(dtype_name, half_dtypes(whole)):
                _LOG.warning(f"meshpass: {name} is emulated by casts on the CPU, and saves no time or memory")
        self._loss = whole_loss(whole, self._manifest, self._device)
        self._stage: StageRunner | None = None
        if stages is not None:
            turns = stages.schedule[self._manifest.stage_of(self.rank)]
            reported = self._on_this_rank(self._whole_loss().fetched)
            self._stage = StageRunner(self._seeds.main, turns, reported, self._device, self._held.scope)
        self._evaluations: dict[tuple[str, ...], tuple[Program, Any]] = {}  # by what they fetch; and as loaded
        if programs["startup"].ops:
            self._device.run(self._device.load(programs["startup"]), self._held.scope, "start the job")
        self._state = JobState(self._held, self._manifest, self._peers, self._seeds.seed)
        self._seeds.seed = self._state.first_seed

    def update(self, feed: Feed) -> float:
        """Run all the micro-steps of one update on this replica's share of its batch.

        Returns, on every rank, the loss of the whole batch.
        """
        self._state.require_between_updates("update")
        loss = self._whole_loss()
        self._require_operands(feed, [loss.name], self._feeds)
        parts, sizes = micro_batches(feed, self._variables, self.micro_steps), open_sizes(feed, self._variables)
        require_equal_shares(self._peers, sizes)
        stored = partial(self._held.variables, self._on_this_rank(loss.stored))
        if self._stage is None:
            shares = [stored() | self.run(part, loss.fetched) for part in parts]
        else:
            before = stored()
            shares = [before | each for each in self._stage.update(parts, self._seeded)]
            shares = self._from_all_stages("update", shares)
            self.updates += 1
        return loss.over_ranks("update", shares, sizes)

    def step(self, feed: Feed) -> float:
        """Run one micro-step on this replica's micro-batch. Returns its loss, unscaled and not averaged over ranks."""
        name = self._whole_loss().name
        return float(self.run(feed, [name])[name].sum())

    def run(self, feed: Feed, fetch: Sequence[str]) -> dict[str, Array]:
        """One micro-step, like `step`. Returns the named variables as this rank holds them."""
        self._require_operands(feed, fetch, self._feeds)
        values = self._run(self._main, "run a step", feed, fetch)
        self.updates += self._held.micro_step() == 0
        return values

    @overload
    def evaluate(self, feed: Feed) -> float: ...

    @overload
    def evaluate(self, feed: Feed, fetch: Sequence[str]) -> dict[str, Array]: ...

    def evaluate(self, feed: Feed, fetch: Sequence[str] | None = None) -> float | dict[str, Array]:
        """Run the forward pass alone, in test mode, on this replica's samples. It changes no state.

        Returns the loss of all replicas' samples or, with `fetch`, the named variables as this rank holds them.
        """
        wanted = self._whole_loss().fetched if fetch is None else fetch
        self._require_operands(feed, wanted, set())
        if tuple(wanted) not in self._evaluations:
            program = forward_program(self._seeds.main, self._on_this_rank(wanted))
            self._evaluations[tuple(wanted)] = program, self._device.load(program)
            if self.rank == 0 and (draw := next(filter(draws_anew, program.all_ops()), None)):
                _LOG.warning(f"meshpass: {draw} has no test mode, so it draws random numbers in evaluate too")
        program, loaded = self._evaluations[tuple(wanted)]
        needed = self._feeds & {*wanted, *(name for op in program.all_ops() for name in op.reads)}
        self._require_operands(feed, wanted, needed)
        own = self._held.written_by(program)
        try:
            self._held.set_variables(self._of_first_replica("evaluate", own))
            values = self._run(loaded, "evaluate the model", feed, wanted)
        finally:
            self._held.set_variables(own)
        if fetch is not None:
            return values
        loss = self._whole_loss()
        (stored,) = self._from_all_stages("evaluate", [self._held.variables(self._on_this_rank(loss.stored))])
        return loss.over_ranks("evaluate", [stored | values], open_sizes(feed, self._variables))

    def set_learning_rate(self, rate: float) -> None:
        """The optimizer's rate from the next update on. A parameter's own multiplier still applies."""
        self._state.set_learning_rate(rate)

    def state(self) -> dict[str, Array]:
        """On every rank: parameters, moments and statistics, whole and under their serial names."""
        return self._state.whole()

    def state_dict(self) -> dict[str, Array]:
        """On every rank: what the exported layer's `set_state_dict` takes. For a static program, all of `state`."""
        return self._state.state_dict()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace some or all of `state` or `state_dict`. Rank 0's values go to every rank; the others may give {}."""
        self._resume(self._state.set(state, TrainingProgress(self.updates, self._seeds.seed)))

    def save(self, path: str | os.PathLike[str], *, sharded: bool = False) -> None:
        """Write a checkpoint. An earlier one there is replaced in one step.

        Rank 0 writes it as one file. With `sharded`, each rank writes its own shards into a folder on a shared disk.
        """
        self._state.save(Path(path), TrainingProgress(self.updates, self._seeds.seed), sharded)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Resume from a checkpoint of any job of the same serial program, in either form."""
        self._resume(self._state.load(Path(path)))

    def _resume(self, progress: TrainingProgress) -> None:
        self.updates = progress.updates
        if progress.seed is not None:
            self._seeds.seed = progress.seed

    def _run(self, program: Any, doing: str, feed: Feed, fetch: Sequence[str]) -> dict[str, Array]:
        with self._seeded(self._held.micro_step()):
            values = self._device.run(program, self._held.scope, doing, feed, self._on_this_rank(fetch))
        (values,) = self._from_all_stages(doing, [values])
        return {name: values[name] for name in fetch}

    def _seeded(self, micro_step: int) -> AbstractContextManager[None]:
        return self._seeds.at((self.updates, micro_step), self._held.scope, self._device.generators())

    def _on_this_rank(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self._seeds.main.vars]

    def _from_all_stages(self, call: str, shares: list[dict[str, Array]]) -> list[dict[str, Array]]:
        return from_all_stages(self._peers, self._mesh, call, shares) if self._manifest.stages else shares

    def _whole_loss(self) -> WholeLoss:
        if self._loss is None:
            raise MeshpassError("the program has no backward pass, and so no loss. Use run(feed, fetch)")
        return self._loss

    def _of_first_replica(self, call: str, values: dict[str, Array]) -> Mapping[str, Array]:
        """Each replica has running statistics of its own. Those of the first are the model's, as in `state`."""
        group = self._mesh.replicas

        def share(messages: list[Message]) -> Replies:
            return lambda rank: Message(arrays=messages[rank - group.position(rank) * group.stride].arrays)

        return self._peers.gather_and_reply(call, Message(arrays={} if self.replica else values), share).arrays

    def _require_one_job(self) -> None:
        """Machines that each have a copy of the folder may have different ones."""

        def compare(messages: list[Message]) -> Replies:
            for rank, message in enumerate(messages):
                if message.header["job"] != messages[0].header["job"]:
                    raise MeshpassError(f"rank {rank} has another job than rank 0. Copy one folder to every machine")
            return lambda _: Message()

        digest = hashlib.sha256(manifest_text(self._manifest).encode()).hexdigest()
        self._peers.gather_and_reply("Trainer", Message({"job": digest}), compare)

    def _require_operands(self, feed: Feed, fetch: Sequence[str], needed: set[str]) -> None:
        self._state.require_complete()
        if isinstance(fetch, str):
            raise MeshpassError("fetch is a list of names, not one name")
        if unknown := {*feed, *fetch} - self._variables.keys():
            raise MeshpassError(f"rank {self.rank} has no variable {listed(unknown)}")
        if state := [name for name in feed if self._variables[name].persistable]:
            raise MeshpassError(f"{listed(state)} is state, not a feed. Use set_state or set_learning_rate")
        if missing := needed - feed.keys():
            raise MeshpassError(f"the feed lacks {listed(missing)}")


def _feeds_of(main: Program) -> set[str]:
    read = {name for op in main.all_ops() for name in op.reads}
    return {name for name in read.intersection(feed_names(main), main.vars) if not main.vars[name].persistable}
