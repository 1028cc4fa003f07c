"""Which ops run in half precision."""

import math
from collections import Counter
from itertools import chain
from typing import NamedTuple

from ... import ops as table
from ...analysis.interface import fetch_names, is_training
from ...analysis.phases import Phase
from ...analysis.step import Step
from ...ir import FLOATS, DType, Op, Program, Role, Slots, VarKind
from ...ir.attrs import RECOMPUTED
from ...ir.job import Job
from ...ops import Precision, Trait

_FLOAT16_RANGE = (2.0**-14, 65504.0)  # of normal numbers


class Lists(NamedTuple):
    white: frozenset[str]
    black: frozenset[str]
    black_variables: frozenset[str]


class Policy:
    """White ops run in half, and black ones in fp32. A gray op follows its activations, not its weights.

    Where they differ it stays fp32, or if `eager` goes to half unless a value might not fit.
    """

    def __init__(self, job: Job, step: Step, half: DType, lists: Lists, *, eager: bool, late: bool) -> None:
        program = job.main
        self.half, self.late, self._gradient_of = half, late, step.gradient_of
        self.serves = not is_training(program)
        self.in_half: set[Op] = set()
        self.floats = {v.name for v in program.all_vars() if v.dtype == DType.FLOAT32 and v.kind == VarKind.DENSE}
        self.parameters = _parameters(program, step)
        self.accumulations = {gradient.writer for gradient in step.gradients if gradient.accumulated}
        self.pinned = _pinned(program, step)
        if self.serves and not fetch_names(program):  # any last result may be fetched
            self.pinned.update(name for name in program.vars if not step.flow.readers(name) and _is_result(step, name))
        self._lists, self._eager = lists, eager
        self._other_floats = {var.name for var in program.all_vars() if var.dtype in FLOATS} - self.floats
        self._full_gradients = {name for op in self.accumulations for name in op.reads}
        self._full_gradients |= {gradient.name for gradient in step.gradients if not late}
        self._made_by: dict[str, Op] = {}
        self._halves: set[str] = set()
        self._huge = self._huge_state(job.startup)  # known not to fit
        if job.weights is not None and half is DType.FLOAT16:
            self._huge.update(name for name, size in job.weights.largest().items() if size > _FLOAT16_RANGE[1])
        self._neutral = self.parameters - self._huge  # weights and modest constants, and what is made of them alone
        written = {name for op in program.all_ops() for name in op.writes}
        self._unsure = (self.floats - self.parameters - written) | self._huge
        for op in program.all_ops():
            if not table.has(op, Trait.ORDERING) and step.phase.get(op) not in (Phase.SCHEDULE, Phase.UPDATE):
                self._decide(op)

    def convertible(self, op: Op, slots: Slots) -> list[str]:
        """The operands that are half when the op runs in half."""
        full = table.row(op.type).full_slots
        if full:
            slots = {slot: names for slot, names in slots.items() if slot.removesuffix(table.GRAD) not in full}
        return [name for names in slots.values() for name in names if name in self.floats]

    def _huge_state(self, startup: Program) -> set[str]:
        """What startup fills with a constant that is too large, such as a stored mask."""
        huge: set[str] = set()
        for op in startup.ops:
            if (self._misfit(op) or 0) > 1 or not huge.isdisjoint(op.reads):
                huge.update(op.writes)
        return {name for name in huge if name in startup.vars and startup.vars[name].persistable}

    def _decide(self, op: Op) -> None:
        inputs, outputs = self.convertible(op, op.inputs), self.convertible(op, op.outputs)
        if inputs and self._may_be_half(op) and self._wants_half(op, inputs):
            self.in_half.add(op)
            self._halves.update(name for name in outputs if name not in self.pinned)
        elif outputs and not table.is_gradient(op.type):
            self._follow_range(op, outputs)
        if not table.is_gradient(op.type):
            if self._neutral.issuperset(op.reads) and self._unsure.isdisjoint(outputs):
                self._neutral.update(op.writes)
            # An op that a pass added, such as the reduction of a partial sum, stands for the one before it.
            maker = self._made_by.get(op.reads[0], op) if op.origin is not None and op.reads else op
            self._made_by.update(dict.fromkeys(op.writes, maker))

    def _precision(self, op: Op) -> Precision:
        op_type = table.forward_type(op.type)
        if op_type in self._lists.black:
            return Precision.FULL
        row = table.row(op_type)
        is_square = Trait.MULTIPLIES in row.traits and op.input("X") == op.input("Y")  # leaves float16's range at 256
        precision = Precision.FULL if is_square else row.precision
        # An op with a dtype of its own would not write half, whatever the lists say.
        takes_half = precision is not Precision.ANY and op.attr("dtype", -1) == op.attr("out_dtype", -1) == -1
        return Precision.HALF if op_type in self._lists.white and takes_half else precision

    def _may_be_half(self, op: Op) -> bool:
        operands = op.reads + op.writes
        return (
            self.half in table.row(op.type).gpu.dtypes
            and not op.role & Role.LOSS
            and op not in self.accumulations
            and "ring_id" not in op.attrs  # the other ranks of a ring that came with the file expect its dtype
            and self._other_floats.isdisjoint(operands)
            and self._lists.black_variables.isdisjoint(operands)
        )

    def _wants_half(self, op: Op, inputs: list[str]) -> bool:
        if table.is_gradient(op.type) and (forward := self._forward_of(op)) is not None:
            return forward in self.in_half
        precision = self._precision(op)
        if precision is Precision.HALF:
            return self._huge.isdisjoint(inputs)
        if precision is not Precision.FOLLOW or self._misfit(op) is not None:
            return False
        if op.role & Role.BACKWARD and RECOMPUTED not in op.attrs:  # such as the sum that accumulates a gradient
            return self._halves.issuperset(inputs) and self._full_gradients.isdisjoint(op.writes)
        if self._eager:
            return self._unsure.isdisjoint(inputs) and any(n in self._halves or n in self.parameters for n in inputs)
        activations = [name for name in inputs if name not in self._neutral]
        return bool(activations) and self._halves.issuperset(activations)

    def _forward_of(self, op: Op) -> Op | None:
        for name in (name for slot, names in op.inputs.items() if slot.endswith(table.GRAD) for name in names):
            forward = self._made_by.get(self._gradient_of.get(name, name))
            if forward is not None and forward.type == table.forward_type(op.type):
                return forward
        return None

    def _misfit(self, op: Op) -> float | None:
        """The largest constant of the op that float16 would turn into infinity, or lose."""
        if self.half is not DType.FLOAT16:
            return None
        least, most = _FLOAT16_RANGE
        sizes = [size for size in map(abs, table.constants(op)) if 0 < size < least or most < size < math.inf]
        return max(sizes) if sizes else None

    def _follow_range(self, op: Op, outputs: list[str]) -> None:
        misfit, passes_on = self._misfit(op), self._precision(op) is not Precision.FULL
        overflows = misfit is not None and misfit > 1 and not table.has(op, Trait.CLAMPS)
        if overflows or (passes_on and self._huge & {*op.reads}):
            self._huge.update(outputs)
        if passes_on:
            modest = self._unsure.isdisjoint(op.reads)
        else:
            modest = table.has(op, Trait.BOUNDED) or table.has(op, Trait.CONSTANT)
        if misfit is not None or not modest:
            self._unsure.update(outputs)


def _is_result(step: Step, name: str) -> bool:
    return any(name in table.values_written(op) for op in step.flow.writers(name))


def _parameters(program: Program, step: Step) -> set[str]:
    """Files from before Paddle 2 do not mark parameters: there, all state that no op writes is one."""
    state = [var for var in program.vars.values() if var.persistable]
    marked = {var.name for var in state if var.is_parameter}
    fixed = marked or {var.name for var in state if not step.flow.writers(var.name)}
    return fixed | {gradient.parameter for gradient in step.gradients}


def _pinned(program: Program, step: Step) -> set[str]:
    """Variables that keep their dtype: others rely on it, or several ops write them."""
    pinned = {var.name for var in program.all_vars() if var.persistable or var.is_feed}
    pinned.update(gradient.name for gradient in step.gradients)
    pinned.update([step.loss] if step.loss else [])
    blocks: Counter[str] = Counter()
    writers: Counter[str] = Counter()
    for block in program.blocks:
        ops = [op for op in block.ops if not table.has(op, Trait.ORDERING)]
        writers.update(chain.from_iterable([op.writes for op in ops]))
        if len(program.blocks) > 1:
            blocks.update({name for op in ops for name in op.reads + op.writes})
        for op in ops:
            if table.has(op, Trait.FETCH) or op.blocks or step.phase.get(op) in (Phase.SCHEDULE, Phase.UPDATE):
                pinned.update(op.reads, op.writes)
    return pinned | {name for counts in (blocks, writers) for name, count in counts.items() if count > 1}
