"""Find the first activation, or gradient of one, that differs from the serial program's."""

import numpy as np

from meshpass import ops as table
from meshpass.analysis.step import forward_name
from meshpass.ir import Op, Role
from meshpass.ir.attrs import RECOMPUTED
from meshpass.simulate.machine import Machine
from meshpass.verify.parts import part_of, split_axes
from meshpass.verify.reference import Values
from meshpass.verify.result import Mismatch
from meshpass.verify.subject import Subject
from meshpass.verify.tolerance import describe, distance, norm


class Tracer:
    """A hook for the job's ops. `serial` has the serial values for each part of the batch."""

    def __init__(self, subject: Subject, serial: list[Values], loss: str, tolerance: float) -> None:
        self.subject, self.serial, self.tolerance = subject, serial, tolerance
        self.loss_gradient = loss + table.GRAD
        self.terms: list[set[str]] = [set() for _ in subject.ranks]  # values that are still to be summed

    def __call__(self, machine: Machine, op: Op) -> None:
        if op.role & (Role.OPTIMIZE | Role.SCHEDULE):
            return
        mesh, terms = self.subject.mesh, self.terms[machine.rank]
        split = {axis for name in op.reads for axis in split_axes(mesh, machine.variables.get(name))} - {-1}
        collective = table.row(op.type).collective
        for name in op.writes:
            axes = split_axes(mesh, machine.variables.get(name))
            if not collective and op.type != "concat" and (not split <= set(axes) or not terms.isdisjoint(op.reads)):
                terms.add(name)
            else:
                terms.discard(name)
                self._compare(machine, op, name, axes)

    def _compare(self, machine: Machine, op: Op, name: str, axes: list[int]) -> None:
        stem = self.subject.names.stem(name)
        _, index = self.subject.draws.moments[machine.rank]
        serial = self.serial[index]
        is_copy = RECOMPUTED in op.attrs and not table.row(op.type).collective and op.type not in ("split", "slice")
        if stem not in serial or not (stem == name or is_copy) or name not in machine.values:
            return
        owner = machine.variables.get(forward_name(stem))
        if (owner is not None and owner.persistable) or forward_name(stem) in self.subject.manifest.get("state", ()):
            return  # state and the gradients of parameters are compared as wholes
        expected, found = serial[stem], machine.values[name]
        if forward_name(stem) != stem and self.loss_gradient in machine.values:  # the loss may be scaled
            expected = expected * np.mean(machine.values[self.loss_gradient]) / np.mean(serial[self.loss_gradient])
        expected = expected[part_of(self.subject.mesh, machine.rank, axes, expected.shape)]
        if distance(found, expected) > self.tolerance * norm(expected) and norm(expected) > 0:
            raise Mismatch(describe(found, expected), name, machine.rank, op)
