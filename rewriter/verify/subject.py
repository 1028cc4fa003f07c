"""The job's side: all ranks of the written files, and what can be seen of them under serial names."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshpass import ops as table
from meshpass.analysis.dataflow import flow_of
from meshpass.analysis.step import UNSCALE, forward_name
from meshpass.ir import Mesh, Op, Program, Role
from meshpass.ir.numbers import Array
from meshpass.simulate.machine import Hook, Hooks, Machine, RunError
from meshpass.simulate.ranks import run_together
from meshpass.verify.draws import Draws
from meshpass.verify.feeds import Batch
from meshpass.verify.names import Names
from meshpass.verify.parts import part_of, replica_of, split_axes, whole_shape


class Piece(NamedTuple):
    """One rank's part of a tensor, and the op that wrote it last."""

    rank: int
    variable: str
    value: Array
    axes: Sequence[int]
    op: Op | None


class Subject:
    def __init__(
        self,
        ranks: list[dict[str, Program]],
        mesh: Mesh,
        manifest: dict[str, Any],
        names: Names,
        seed: int,
        rounds: bool,
        statistics: Collection[str],
    ) -> None:
        self.ranks, self.mesh, self.manifest, self.names = ranks, mesh, manifest, names
        self.statistics = statistics  # state that differs from replica to replica
        self.micro_steps: int = manifest.get("micro_steps", 1)
        self.draws = Draws(seed, names, mesh)
        self.machines = [Machine(rank, self.draws, rounds=rounds) for rank in range(len(ranks))]
        self.gradients: defaultdict[str, dict[int, Piece]] = defaultdict(dict)  # by parameter and rank
        self.losses: list[Piece] = []
        self._writers: list[dict[str, Op]] = [{} for _ in ranks]
        self._also: Hook | None = None

    def start(self) -> None:
        for machine in self.machines:
            machine.hooks = Hooks(after=self._after)
        self._run("startup")

    def step(self, batch: list[Batch], step: int, loss: str, also: Hook | None = None) -> None:
        """One update. `also` is called after each op."""
        if (loss := self.manifest.get("loss", loss)) is None:
            raise RunError("the manifest names no loss")
        self.gradients.clear()
        self.losses, self._also = [], also
        for micro in range(self.micro_steps):
            for machine, programs in zip(self.machines, self.ranks):
                index = replica_of(self.mesh, machine.rank) * self.micro_steps + micro
                machine.forget_temporaries(programs["main"])
                machine.values.update(batch[index])
                machine.hooks = Hooks(self._before, self._after)
                self.draws.moments[machine.rank] = step, index
            self._run("main")
            self.losses += [self.piece(rank, loss) for rank in range(len(self.ranks))]

    def piece(self, rank: int, name: str, axes: Sequence[int] = ()) -> Piece:
        if name not in self.machines[rank].values:
            raise RunError(f"{name} holds no value", rank)
        return Piece(rank, name, self.machines[rank].values[name], axes, self._writers[rank].get(name))

    def state(self, name: str) -> list[Piece]:
        """The most precise value of a serial tensor: on the ranks that the manifest names, and on any that reads it."""
        return self.everywhere(name, 0 if name in self.statistics else None)

    def everywhere(self, name: str, replica: int | None = None) -> list[Piece]:
        """As `state`, but a statistic too is taken from every replica, or from the one given."""
        plain: dict[str, Any] = {"variable": name, "dims_mapping": [], "ranks": [0]}
        entry = self.manifest["state"].get(name) if self.manifest else plain
        if entry is None:
            raise RunError(f"the manifest has no state entry for {name}")
        variable = entry["variable"]
        readers = [
            rank
            for rank, main in enumerate(programs["main"] for programs in self.ranks)
            if variable in main.vars and main.vars[variable].persistable and flow_of(main).readers(variable)
            if replica in (None, replica_of(self.mesh, rank))
        ]
        ranks = dict.fromkeys(readers if replica else entry["ranks"] + readers)
        return [self.piece(rank, variable, entry["dims_mapping"]) for rank in ranks]

    def align_statistics(self, state: dict[str, Array]) -> None:
        """Every replica goes on from these, so that each update is compared alone."""
        for name in filter(state.__contains__, self.statistics):
            for piece in self.everywhere(name):
                part = part_of(self.mesh, piece.rank, piece.axes, state[name].shape)
                self.machines[piece.rank].values[piece.variable] = np.asarray(state[name][part])

    def working_copies(self, name: str) -> Iterator[Piece]:
        """The half parameter that the model reads, where a master stands behind it."""
        pieces = self.state(name)
        for rank, programs in enumerate(self.ranks) if pieces and pieces[0].variable != name else ():
            var = programs["main"].vars.get(name)
            if var is not None and var.persistable:
                yield self.piece(rank, name, pieces[0].axes)

    def joined(self, pieces: Sequence[Piece]) -> Array:
        """The whole tensor. Where ranks hold the same part, the first one's counts."""
        first = pieces[0]
        whole = np.empty(whole_shape(self.mesh, first.axes, first.value.shape), first.value.dtype)
        filled = np.zeros(whole.shape, bool)
        for piece in reversed(pieces):
            part = part_of(self.mesh, piece.rank, piece.axes, whole.shape)
            if whole[part].shape != piece.value.shape:
                raise RunError(f"{piece.variable} has another shape than on rank {first.rank}", piece.rank, piece.op)
            whole[part], filled[part] = piece.value, True
        if not filled.all():
            raise RunError(f"only a part of {first.variable} reaches the update, and no rank has the rest")
        return whole

    def _run(self, title: str) -> None:
        runs = [
            machine.play(programs[title]) for machine, programs in zip(self.machines, self.ranks) if title in programs
        ]
        run_together(runs, self.manifest.get("rings", {}))

    def _before(self, machine: Machine, op: Op) -> None:
        """Note each gradient as the model's own update first gets it, past all that the passes do to it."""
        if op.role & Role.BACKWARD or op.type == UNSCALE or table.is_gradient(op.type):
            return
        for name in op.reads:
            parameter = forward_name(name)
            if parameter != name and machine.rank not in self.gradients.get(parameter, ()) and self._is_models(op):
                axes = split_axes(self.mesh, machine.variables.get(name))
                self.gradients[parameter][machine.rank] = self.piece(machine.rank, name, axes)

    def _is_models(self, op: Op) -> bool:
        """An op of the model, or one that stands in for such an op and makes its result."""
        return op.origin is None or any(name in self.names.serial and forward_name(name) == name for name in op.writes)

    def _after(self, machine: Machine, op: Op) -> None:
        writers = self._writers[machine.rank]
        for name in op.writes + machine.views_of(op.writes):
            writers[name] = op
        if self._also is not None:
            self._also(machine, op)
