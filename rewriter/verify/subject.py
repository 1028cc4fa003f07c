"""The job's side: all ranks of the written files, and what can be seen of them under serial names."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshpass.analysis.step import UNSCALE, forward_name
from meshpass.ir import Mesh, Op, Program, Role
from meshpass.simulate.machine import Hook, Hooks, Machine, RunError
from meshpass.simulate.numbers import Array
from meshpass.simulate.ranks import run_together
from meshpass.verify.draws import Draws
from meshpass.verify.feeds import Batch
from meshpass.verify.names import Names, part_of, replica_of, split_axes, whole_shape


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
    ) -> None:
        self.ranks, self.mesh, self.manifest, self.names = ranks, mesh, manifest, names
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
            self.losses += [self.piece(rank, self.manifest.get("loss") or loss) for rank in range(len(self.ranks))]

    def piece(self, rank: int, name: str, axes: Sequence[int] = ()) -> Piece:
        if name not in self.machines[rank].values:
            raise RunError(f"{name} holds no value", rank)
        return Piece(rank, name, self.machines[rank].values[name], axes, self._writers[rank].get(name))

    def state(self, name: str) -> list[Piece]:
        """The most precise value of a serial tensor, on each rank that the manifest names."""
        entry = self.manifest.get("state", {}).get(name)
        if entry is None and "state" in self.manifest:
            raise RunError(f"the manifest has no state entry for {name}")
        entry = entry or {"variable": name, "dims_mapping": [], "ranks": [0]}
        return [self.piece(rank, entry["variable"], entry["dims_mapping"]) for rank in entry["ranks"]]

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
        whole = np.full(whole_shape(self.mesh, first.axes, first.value.shape), np.nan).astype(first.value.dtype)
        for piece in reversed(pieces):
            part = part_of(self.mesh, piece.rank, piece.axes, whole.shape)
            if whole[part].shape != piece.value.shape:
                raise RunError(f"{piece.variable} has another shape than on rank {first.rank}", piece.rank, piece.op)
            whole[part] = piece.value
        return whole

    def loss_scales(self) -> list[str]:
        """The dynamic loss scales."""
        ops = [op for programs in self.ranks[:1] for op in programs["main"].all_ops()]
        return [op.outputs["LossScaling"][0] for op in ops if op.type == "update_loss_scaling"]

    def _run(self, title: str) -> None:
        runs = [
            machine.play(programs[title]) for machine, programs in zip(self.machines, self.ranks) if title in programs
        ]
        run_together(runs, self.manifest.get("rings", {}))

    def _before(self, machine: Machine, op: Op) -> None:
        """Note each gradient as the model's own update first gets it, past all that the passes do to it."""
        if op.role & Role.BACKWARD or op.type == UNSCALE or op.type.endswith("_grad"):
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
