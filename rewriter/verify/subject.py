"""The job's side: all ranks of the written files, and what can be seen of them under serial names."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import ops as table
from ..analysis.dataflow import flow_of
from ..analysis.step import Step
from ..emit.annotations import annotated_sharding
from ..ir import Op, Program, Role, Var
from ..ir.manifest import Manifest, StateEntry
from ..ir.numbers import Array
from ..ir.schedule import FORWARD, Schedule, ops_by_range, with_ranges
from ..ir.shards import Sharding, shard_index, whole_shape
from ..simulate.machine import Hook, Machine, Run, RunError
from ..simulate.ranks import run_together
from ..simulate.samples import Batch
from .draws import Draws


class LocalTensor(NamedTuple):
    """One rank's shard of a tensor, and the op that wrote it last."""

    rank: int
    variable: str
    value: Array
    sharding: Sharding
    op: Op | None


class Subject:
    def __init__(
        self, ranks: list[dict[str, Program]], manifest: Manifest, serial: Step, draws: Draws, rounds: bool
    ) -> None:
        self.ranks, self.mesh, self.manifest = ranks, manifest.mesh, manifest
        self.statistics = serial.statistics()  # state that differs from replica to replica
        # After an earlier backward pass, as for a gradient penalty, Paddle names a gradient after an alias.
        self._parameters = {
            serial.vars[gradient.name].identity.gradient_of or gradient.parameter: gradient.parameter
            for gradient in serial.gradients
        }
        self.micro_steps = manifest.micro_steps
        self.draws = draws
        self.machines = [Machine(rank, self.draws, rounds=rounds) for rank in range(len(ranks))]
        self.gradients: defaultdict[str, dict[int, LocalTensor]] = defaultdict(dict)  # by parameter and rank
        self.losses: dict[int, list[LocalTensor]] = {}  # by micro-batch
        self._writers: list[dict[str, Op]] = [{} for _ in ranks]
        self._also: Hook | None = None

    def start(self) -> None:
        for machine in self.machines:
            machine.before, machine.after = None, self._after
        self._run("startup")

    def step(self, batch: list[Batch], step: int, loss: str, also: Hook | None = None) -> None:
        """One update. `also` is called after each op."""
        if self.manifest.exists:
            if self.manifest.loss is None:
                raise RunError("the manifest names no loss")
            loss = self.manifest.loss
        self.gradients.clear()
        self.losses, self._also = {}, also
        if self.manifest.stages is not None:
            schedule = self.manifest.stages.schedule
            run_together(
                [self._follow(schedule, machine, batch, step, loss) for machine in self.machines], self.manifest.rings
            )
            return
        for micro in range(self.micro_steps):
            for machine, programs in zip(self.machines, self.ranks):
                index = self.mesh.replicas.position(machine.rank) * self.micro_steps + micro
                machine.forget_temporaries(programs["main"])
                machine.values.update(batch[index])
                machine.before, machine.after = self._before, self._after
                self.draws.moments[machine.rank] = step, index
            self._run("main")
            for rank, (_, index) in self.draws.moments.items():
                self.losses.setdefault(index, []).append(self.local(rank, loss))

    def _follow(self, schedule: Schedule, machine: Machine, batch: list[Batch], step: int, loss: str) -> Run:
        """One rank of a pipeline. Each micro-batch has temporaries of its own."""
        rank, stage = machine.rank, self.manifest.stage_of(machine.rank)
        main, first = self.ranks[rank]["main"], self.mesh.replicas.position(rank) * self.micro_steps
        ranges, temporaries = ops_by_range(with_ranges(main)), list(batch[first : first + self.micro_steps])
        machine.before, machine.after = self._before, self._after
        machine.forget_temporaries(main)
        for op_range, index in schedule[stage]:
            machine.values |= temporaries[index]
            self.draws.moments[rank] = step, first + index
            yield from machine.play(main, ranges[op_range])
            if op_range == FORWARD and stage == len(schedule) - 1:
                self.losses.setdefault(first + index, []).append(self.local(rank, loss))
            values = machine.values
            machine.forget_temporaries(main)
            temporaries[index] = {name: value for name, value in values.items() if name not in machine.values}

    def parameter_of(self, var: Var) -> str | None:
        """The parameter whose gradient the variable holds, or a summand or a copy of that."""
        return self._parameters.get(var.identity.gradient_of or "")

    def local(self, rank: int, name: str, sharding: Sharding = ()) -> LocalTensor:
        if name not in self.machines[rank].values:
            raise RunError(f"{name} holds no value", rank)
        return LocalTensor(rank, name, self.machines[rank].values[name], sharding, self._writers[rank].get(name))

    def state(self, name: str) -> list[LocalTensor]:
        """The most precise value of a serial tensor: on the ranks that the manifest names, and on any that reads it."""
        return self.everywhere(name, 0 if name in self.statistics else None)

    def everywhere(self, name: str, replica: int | None = None) -> list[LocalTensor]:
        """As `state`, but a statistic too is taken from every replica, or from the one given."""
        entry = self.manifest.state.get(name) if self.manifest.exists else StateEntry(name, [], [0])
        if entry is None:
            raise RunError(f"the manifest has no state entry for {name}")
        variable = entry.variable
        readers = [
            rank
            for rank, main in enumerate(programs["main"] for programs in self.ranks)
            if variable in main.vars and main.vars[variable].persistable and flow_of(main).readers(variable)
            if replica in (None, self.mesh.replicas.position(rank))
        ]
        ranks = dict.fromkeys(readers if replica else [*entry.ranks, *readers])
        return [self.local(rank, variable, entry.sharding(self.mesh)) for rank in ranks]

    def align_statistics(self, state: dict[str, Array]) -> None:
        """Every replica goes on from these, so that each update is compared alone."""
        for name in filter(state.__contains__, self.statistics):
            for local in self.everywhere(name):
                where = shard_index(local.sharding, local.rank, state[name].shape)
                self.machines[local.rank].values[local.variable] = np.asarray(state[name][where])

    def working_copies(self, name: str) -> Iterator[LocalTensor]:
        """The half parameter that the model reads, where a master stands behind it."""
        shards = self.state(name)
        if not shards or shards[0].variable == name:
            return
        for rank, programs in enumerate(self.ranks):
            var = programs["main"].vars.get(name)
            if var is not None and var.persistable:
                yield self.local(rank, name, annotated_sharding(self.mesh, var))

    def joined(self, shards: Sequence[LocalTensor]) -> Array:
        """The whole tensor. Where ranks hold the same shard, the first one's counts."""
        first = shards[0]
        whole = np.empty(whole_shape(first.sharding, first.value.shape), first.value.dtype)
        filled = np.zeros(whole.shape, bool)
        for local in reversed(shards):
            where = shard_index(local.sharding, local.rank, whole.shape)
            if whole[where].shape != local.value.shape:
                raise RunError(f"{local.variable} has another shape than on rank {first.rank}", local.rank, local.op)
            whole[where], filled[where] = local.value, True
        if not filled.all():
            raise RunError(f"only a part of {first.variable} reaches the update, and no rank has the rest")
        return whole

    def _run(self, title: str) -> None:
        runs = [machine.play(own[title]) for machine, own in zip(self.machines, self.ranks) if title in own]
        run_together(runs, self.manifest.rings)

    def _before(self, machine: Machine, op: Op) -> None:
        """Note each gradient as the model's own update first gets it, past all that the passes do to it."""
        if op.role & Role.BACKWARD or table.is_gradient(op.type):
            return
        for var in filter(None, map(machine.variables.get, op.reads)):
            parameter = self.parameter_of(var)
            is_new = machine.rank not in self.gradients.get(parameter or "", ())
            if parameter and is_new and _is_models(op, machine.variables):
                self.gradients[parameter][machine.rank] = self.local(
                    machine.rank, var.name, annotated_sharding(self.mesh, var)
                )

    def _after(self, machine: Machine, op: Op) -> None:
        self._writers[machine.rank].update(dict.fromkeys(op.writes + machine.views_of(op.writes), op))
        if self._also is not None:
            self._also(machine, op)


def _is_models(op: Op, variables: Mapping[str, Var]) -> bool:
    """An op of the model, or one that stands in for such an op and makes its result, in whatever layout."""
    results = [var.identity for var in filter(None, map(variables.get, op.writes))]
    return op.origin is None or any(result.stands_for and result.gradient_of is None for result in results)
