"""Which values are linear in the loss's gradient.

Loss scaling multiplies that gradient, and replicas and micro-steps add up what follows from it. Both leave the update
as it was only while every op on the way is linear. An ordinary backward pass is, and a gradient hook need not be.
"""

from collections.abc import Sequence

from .. import ops as table
from ..ir import Op, Program
from ..ir.identity import gradients_in
from ..ir.program import once_per_program
from ..ops import Trait
from .dataflow import ORDERING, outer_effects
from .phases import Phase
from .step import step_of


class LinearValues:
    """The state of a walk over a program: the variables that now hold a multiple of the loss's gradient."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.linear: set[str] = set()
        self.zeros: set[str] = set()  # Paddle fills in the gradient of an unused result. Any multiple of it is itself

    def read_by(self, op: Op) -> list[str]:
        """The linear values among the op's operands."""
        reads = outer_effects(self._program, op)[0]
        if self.linear.isdisjoint(reads):
            return []
        return [name for name in (reads if op.blocks else table.operands_read(op)) if name in self.linear]

    def is_linear(self, op: Op, read: Sequence[str]) -> bool:
        """Whether the op is linear in the values that `read_by` gave. A product of two of them is not."""
        if op.origin is not None:
            return True  # passes only copy, scale and add up gradients
        if op.blocks:
            return self._is_linear_inside(op)
        if table.truncates(op):  # Paddle also casts back the gradient of a mask or of integers, which goes no further
            return all(name in gradients_in(self._program) for name in op.writes)
        return any(
            [name for name in sorted(operands) if name not in self.zeros] == sorted(read)
            for operands in table.linear_operands(op)
        )

    def record(self, op: Op, *, linear: bool) -> None:
        """Step over the op, whose results are linear values or are not."""
        writes = outer_effects(self._program, op)[1]
        if not linear and self._gives_zeros(op):
            self.zeros.update(writes)
        else:
            self.zeros.difference_update(writes)
        if linear:
            self.linear.update(writes)
        else:
            self.linear.difference_update(writes)

    def _gives_zeros(self, op: Op) -> bool:
        if op.blocks or op.type in ORDERING:
            return False
        if self.zeros.isdisjoint(op.reads):
            return table.gives_zeros(op)
        return table.gives_zeros(op) or any(each and self.zeros.issuperset(each) for each in table.linear_operands(op))

    def _is_linear_inside(self, op: Op) -> bool:
        """A gradient block is handed its gradients under names of its own, so all that it finds there count."""
        if not table.is_gradient(op.type):
            return False
        inside, gradients = LinearValues(self._program), gradients_in(self._program)
        inside.linear.update(self.linear)
        for block in (self._program.blocks[index] for index in op.blocks):
            inside.linear.update(name for inner in block.ops for name in inner.reads if name in gradients)
            if inside.offenders(block.ops, set()):
                return False
        return True

    def offenders(self, ops: Sequence[Op], seeds: set[Op]) -> list[Op]:
        """Walk over the ops. Returns those that are not linear, whose results go on as gradients all the same."""
        found = []
        for op in ops:
            read = self.read_by(op)
            if read and not self.is_linear(op, read):
                found.append(op)
            self.record(op, linear=bool(read) or op in seeds)
        return found


@once_per_program
def non_linear_ops(program: Program) -> list[Op]:
    """In order, the ops outside the update that read a gradient of the loss and are not linear in it."""
    step = step_of(program)
    # Where no op is marked as the loss's seed, each constant that the backward pass starts from may be one.
    seeds = step.seeds or [op for op in table.having(step.backward, Trait.CONSTANT) if not table.gives_zeros(op)]
    ops = [op for op, phase in step.phase.items() if phase is not Phase.UPDATE and not table.has(op, Trait.FETCH)]
    return LinearValues(program).offenders(ops, set(seeds))
