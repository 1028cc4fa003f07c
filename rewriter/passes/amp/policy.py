"""Which ops run in half precision."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from meshpass import ops as table
from meshpass.analysis.interface import fetch_names, is_training
from meshpass.analysis.phases import Phase
from meshpass.analysis.step import Step, forward_name
from meshpass.ir import DType, Op, Program, Role, Var, VarKind
from meshpass.ir.attrs import RECOMPUTED
from meshpass.ir.job import Job
from meshpass.ir.op import Slots
from meshpass.ir.variable import FLOATS
from meshpass.ops import Precision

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
        self.half, self.late = half, late
        self.serves = not is_training(program)
        self.in_half: set[Op] = set()
        self.floats = {var.name for var in program.all_vars() if _is_fp32(var)}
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
        for block in program.blocks:
            for op in block.ops:
                if op.type != "nop" and step.phase.get(op) not in (Phase.SCHEDULE, Phase.UPDATE):
                    self._decide(op)

    def convertible(self, op: Op, slots: Slots) -> Iterator[str]:
        """The operands that are half when the op runs in half."""
        full = table.row(op.type).full_slots
        for slot, names in slots.items():
            if not full or slot.removesuffix(table.GRAD) not in full:
                for name in names:
                    if name in self.floats:
                        yield name

    def _huge_state(self, startup: Program) -> set[str]:
        """What startup fills with a constant that is too large, such as a stored mask."""
        huge: set[str] = set()
        for op in startup.ops:
            if (self._misfit(op) or 0) > 1 or not huge.isdisjoint(op.reads):
                huge.update(op.writes)
        return {name for name in huge if name in startup.vars and startup.vars[name].persistable}

    def _decide(self, op: Op) -> None:
        inputs, outputs = list(self.convertible(op, op.inputs)), list(self.convertible(op, op.outputs))
        if inputs and self._may_be_half(op) and self._wants_half(op, inputs):
            self.in_half.add(op)
            self._halves.update(name for name in outputs if name not in self.pinned)
        elif outputs and not table.is_gradient(op.type):
            self._follow_range(op, outputs)
        if not table.is_gradient(op.type):
            if self._neutral.issuperset(op.reads) and self._unsure.isdisjoint(outputs):
                self._neutral.update(op.writes)
            # An op that a pass added, such as the sum of a partial result, stands for the one before it.
            maker = self._made_by.get(op.reads[0], op) if op.origin is not None and op.reads else op
            self._made_by.update(dict.fromkeys(op.writes, maker))

    def _precision(self, op: Op) -> Precision:
        op_type = table.forward_type(op.type)
        if op_type in self._lists.black:
            return Precision.FULL
        is_square = op_type == "elementwise_mul" and op.input("X") == op.input("Y")  # leaves float16's range at 256
        precision = table.row("square" if is_square else op_type).precision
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
        if op.role & Role.BACKWARD and RECOMPUTED not in op.attrs:  # such as the sum of a gradient's pieces
            return self._halves.issuperset(inputs) and self._full_gradients.isdisjoint(op.writes)
        if self._eager:
            return self._unsure.isdisjoint(inputs) and any(n in self._halves or n in self.parameters for n in inputs)
        activations = [name for name in inputs if name not in self._neutral]
        return bool(activations) and self._halves.issuperset(activations)

    def _forward_of(self, op: Op) -> Op | None:
        for slot, names in op.inputs.items():
            for name in names if slot.endswith(table.GRAD) else ():
                forward = self._made_by.get(forward_name(name))
                if forward is not None and forward.type == table.forward_type(op.type):
                    return forward
        return None

    def _misfit(self, op: Op) -> float | None:
        """The largest constant of the op that float16 would turn into infinity, or lose."""
        if self.half is not DType.FLOAT16:
            return None
        least, most = _FLOAT16_RANGE
        if not (table.row(op.type).constants or op.type == "assign_value" or "str_value" in op.attrs):
            return None
        sizes = [size for size in map(abs, _constants(op)) if 0 < size < least or most < size < math.inf]
        return max(sizes) if sizes else None

    def _follow_range(self, op: Op, outputs: list[str]) -> None:
        misfit, passes_on = self._misfit(op), self._precision(op) is not Precision.FULL
        if (misfit is not None and misfit > 1 and op.type != "clip") or (passes_on and self._huge & {*op.reads}):
            self._huge.update(outputs)
        if passes_on:
            modest = self._unsure.isdisjoint(op.reads)
        else:
            modest = op.type == "softmax" or op.type.startswith(("fill_", "assign_value"))
        if misfit is not None or not modest:
            self._unsure.update(outputs)


def _is_result(step: Step, name: str) -> bool:
    return any(name not in op.outputs.get("XShape", ()) for op in step.flow.writers(name))


def _is_fp32(var: Var) -> bool:
    return var.dtype == DType.FLOAT32 and var.kind == VarKind.DENSE


def _constants(op: Op) -> Iterator[float]:
    names = ("fp32_values", "values") if op.type == "assign_value" else table.row(op.type).constants
    for name in names:
        value = op.attr(name)
        yield from (item for item in (value if isinstance(value, tuple) else (value,)) if isinstance(item, float))
    try:
        yield float(op.attr("str_value"))
    except (TypeError, ValueError):
        return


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
        ops = [op for op in block.ops if op.type != "nop"]
        writers.update(chain.from_iterable([op.writes for op in ops]))
        if len(program.blocks) > 1:
            blocks.update({name for op in ops for name in op.reads + op.writes})
        for op in ops:
            if op.type in table.FETCHES or op.blocks or step.phase.get(op) in (Phase.SCHEDULE, Phase.UPDATE):
                pinned.update(op.reads, op.writes)
    return pinned | {name for counts in (blocks, writers) for name, count in counts.items() if count > 1}
