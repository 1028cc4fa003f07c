"""Find the first activation, or gradient of one, that differs from the serial program's."""

import numpy as np

from .. import ops as table
from ..emit.annotations import annotated_sharding
from ..ir import Op, Role, Var
from ..ir.attrs import PARTIAL_AXES, RECOMPUTED
from ..ir.shards import shard_index
from ..ops import Trait
from ..simulate.machine import Machine
from ..simulate.single import Values
from .result import Mismatch
from .subject import Subject
from .tolerance import describe, distance, norm


class Tracer:
    """A hook for the job's ops. `serial` has the serial values for each micro-batch.

    Without `loss_gradient` it passes over gradients: a job that weights its micro-batches has others than theirs.
    """

    def __init__(self, subject: Subject, serial: list[Values], loss_gradient: str | None, tolerance: float) -> None:
        self.subject, self.serial, self.loss_gradient, self.tolerance = subject, serial, loss_gradient, tolerance

    def __call__(self, machine: Machine, op: Op) -> None:
        # An op may measure a shard, or make room for what another stage will send.
        if op.role & (Role.OPTIMIZE | Role.SCHEDULE) or table.has(op, Trait.MEASURES) or table.has(op, Trait.ALLOCATES):
            return
        # A replay makes a serial value under another name. Other copies may be on their way between layouts.
        replays = RECOMPUTED in op.attrs and not (table.row(op.type).collective or table.has(op, Trait.SPLICES))
        for var in filter(None, map(machine.variables.get, op.writes)):
            if (replays or not var.inserted) and PARTIAL_AXES not in var.attrs and var.name in machine.values:
                self._compare(machine, op, var)

    def _compare(self, machine: Machine, op: Op, var: Var) -> None:
        _, index = self.subject.draws.moments[machine.rank]
        serial, name, gradient_of = self.serial[index], var.identity.stands_for or "", var.identity.gradient_of
        value = machine.variables.get(gradient_of or name)
        if name not in serial or (value and value.persistable) or (gradient_of or name) in self.subject.manifest.state:
            return  # state and the gradients of parameters are compared as wholes
        if gradient_of and self.loss_gradient is None:
            return
        expected, found, mesh = serial[name], machine.values[var.name], self.subject.mesh
        if gradient_of and self.loss_gradient and self.loss_gradient in machine.values:  # the loss may be scaled
            expected = expected * np.mean(machine.values[self.loss_gradient]) / np.mean(serial[self.loss_gradient])
        expected = expected[shard_index(annotated_sharding(mesh, var), machine.rank, expected.shape)]
        if distance(found, expected) > self.tolerance * norm(expected) and norm(expected) > 0:
            raise Mismatch(describe(found, expected), var.name, machine.rank, op)
