"""Tie reductions into the backward pass.

Paddle runs a collective after any compute that is ready, so every gradient would live until the backward pass ends.
"""

from bisect import bisect_right

from .. import ops as table
from ..analysis.step import Step
from ..ir import Op, Role, VarKind, build


class Ties:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._ops = [op for op in step.backward if table.is_gradient(op.type) and self._result(op)]
        self._leading = _leading_on(step)

    def after(self, writer: Op, reduced: str) -> list[Op]:
        """The op that holds back the gradient ops after `writer` until `reduced` has its last value, if any follow."""
        position = self._step.flow.position
        held: list[str] = []
        for index in range(bisect_right(self._ops, position[writer], key=position.__getitem__), len(self._ops)):
            held += self._result(self._ops[index])
            if self._ops[index] in self._leading:  # holding one that leads nowhere would let the rest run ahead
                break
        # What an op writes is held, since what it reads may be a view of a bucket, or have other readers.
        return [build.hold_back(list(dict.fromkeys(held)), [reduced], Role.BACKWARD)] if held else []

    def _result(self, op: Op) -> list[str]:
        variables = self._step.vars
        return [name for name in op.writes if name in variables and variables[name].kind == VarKind.DENSE][:1]


def _leading_on(step: Step) -> set[Op]:
    """The backward ops on which a later gradient op depends."""
    found: set[Op] = set()
    needed: set[str] = set()
    for op in reversed(step.backward):
        if not needed.isdisjoint(step.flow.writes[op]):
            found.add(op)
        if op in found or table.is_gradient(op.type):
            needed.update(step.flow.reads[op])
    return found
