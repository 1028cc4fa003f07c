"""Ops of the update that take a value from every parameter, written anew for ranks that have only some."""

from collections.abc import Sequence

from .. import ops as table
from ..analysis.step import Step
from ..ir import DType, Op, Role, Var, build
from ..ir.edit import ProgramEdit
from ..ops import Trait


def adds_up(step: Step, op: Op) -> bool:
    """Whether only the sum of the op's scalar inputs matters. Paddle's versions spell that in three ways."""
    if any(step.vars[name].elements() != 1 for name in op.reads) or op.reads != op.inputs.get("X"):
        return False
    if table.has(op, Trait.JOINS) and min(step.vars[op.writes[0]].shape, default=-1) > 0:
        readers = step.flow.readers(op.writes[0])
        return all(table.has(r, Trait.SUMS_ELEMENTS) and step.vars[r.writes[0]].elements() == 1 for r in readers)
    return table.has(op, Trait.SUMS_INPUTS)


def with_addends(op: Op, result: Var, names: Sequence[str]) -> tuple[Op, Var]:
    """An op that adds up, and its result, for other inputs."""
    if table.has(op, Trait.JOINS):
        result = result.replace(shape=tuple(len(names) if size == len(op.reads) else size for size in result.shape))
    return op.replace(inputs={**op.inputs, "X": tuple(names)}), result


def on_placeholder(edit: ProgramEdit, op: Op, hint: str) -> list[Op]:
    """An op of loss scaling, for a rank that has no gradient. The op insists on a tensor."""
    spare = edit.temporary(hint, Var("", DType.FLOAT32, (1,)))
    return [build.fill(spare, 0.0, Role.OPTIMIZE), restricted(op, [spare.name])]


def restricted(op: Op, names: Sequence[str]) -> Op:
    """An op that changes a list of tensors in place, for these alone."""
    return op.replace(inputs={**op.inputs, "X": tuple(names)}, outputs={**op.outputs, "Out": tuple(names)})
