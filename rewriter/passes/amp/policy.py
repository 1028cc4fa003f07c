"""Which ops run in half precision."""

from collections import Counter
from itertools import chain
from typing import NamedTuple

from ... import ops as table
from ...analysis.interface import fetch_names, is_training
from ...analysis.phases import Phase
from ...analysis.step import Step
from ...errors import MeshpassError
from ...ir import FLOATS, DType, Op, Program, Role, Slots, VarKind
from ...ir.attrs import RECOMPUTED
from ...ir.job import Job
from ...ops import Precision, Trait
from .ranges import Ranges
from .sizes import size_ops
from .state import state_ops

_KEEP_SIZE = table.types_with(Trait.LINEAR, Trait.CLAMPS, Trait.MULTIPLIES)


class Lists(NamedTuple):
    white: frozenset[str]
    black: frozenset[str]
    black_variables: frozenset[str]


class Policy:
    """White ops run in half, and black ones in fp32. A gray op follows its activations, not its weights.

    Where they differ it stays fp32, or if `eager` goes to half unless a value might not fit.
    Whatever their colour, the ops in `exact` stay fp32, as do those that move state, compute a size, or read
    no weight or activation.
    An op that has no fp32 kernel runs in half before all that.
    """

    def __init__(
        self, job: Job, step: Step, half: DType, lists: Lists, exact: frozenset[Op], *, eager: bool, late: bool
    ) -> None:
        program = job.main
        self.half, self.late, self._gradient_of = half, late, step.gradient_of
        self.serves = not is_training(program)
        self.in_half: set[Op] = set()
        self.forced: set[Op] = set()  # those of them that have no fp32 kernel
        self.overflowing: dict[str, Op] = {}  # values that may not fit, and an op that takes only half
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
        self.state_ops = state_ops(program, step)
        self._exact = exact | self.state_ops | size_ops(program)
        self._ranges = Ranges(job, half, self.parameters)
        self._neutral = self.parameters - self._ranges.unsure  # weights, modest constants, and what only they make
        self._sources: dict[str, str] = {}  # for a value that is about linear in one activation, that activation
        for op in program.all_ops():
            if not table.has(op, Trait.ORDERING) and step.phase.get(op) not in (Phase.SCHEDULE, Phase.UPDATE):
                self._decide(op)

    def convertible(self, op: Op, slots: Slots) -> list[str]:
        """The operands that are half when the op runs in half."""
        full = table.row(op.type).full_slots
        if full:
            slots = {slot: names for slot, names in slots.items() if slot.removesuffix(table.GRAD) not in full}
        return [name for names in slots.values() for name in names if name in self.floats]

    def _decide(self, op: Op) -> None:
        inputs, outputs = self.convertible(op, op.inputs), self.convertible(op, op.outputs)
        ranges, is_gradient = self._ranges, table.is_gradient(op.type)
        fixed = ranges.is_fixed(op)
        forced = bool(inputs) and self._must_be_half(op, inputs)
        if forced or (inputs and not fixed and self._may_be_half(op) and self._wants_half(op, inputs)):
            self.in_half.add(op)
            self._halves.update(name for name in outputs if name not in self.pinned)
        elif not is_gradient:
            ranges.follow(op, passes_on=self._precision(op) is not Precision.FULL)
        if not fixed:
            ranges.forget(op.writes)
        if not is_gradient:
            self._follow_source(op, inputs, outputs)
            steady = self._neutral.issuperset(op.reads) or (fixed and table.has(op, Trait.BOUNDED))
            if steady and ranges.unsure.isdisjoint(op.writes):
                self._neutral.update(op.writes)
            # An op that a pass added, such as the reduction of a partial sum, stands for the one before it.
            maker = self._made_by.get(op.reads[0], op) if op.origin is not None and op.reads else op
            self._made_by.update(dict.fromkeys(op.writes, maker))

    def _follow_source(self, op: Op, inputs: list[str], outputs: list[str]) -> None:
        if op.type in _KEEP_SIZE:
            sources = {self._sources.get(name, name) for name in inputs if name not in self._neutral}
            if len(sources) == 1:
                self._sources.update(dict.fromkeys(outputs, sources.pop()))

    def _is_square(self, op: Op) -> bool:
        """A product of a value with itself, or of two parts of it such as a box's sides, overflows float16 at 256."""
        x, y = op.input("X") or "", op.input("Y") or ""
        return Trait.MULTIPLIES in table.row(op.type).traits and self._sources.get(x, x) == self._sources.get(y, y)

    def _precision(self, op: Op) -> Precision:
        op_type = table.forward_type(op.type)
        if op_type in self._lists.black:
            return Precision.FULL
        precision = Precision.FULL if self._is_square(op) else table.row(op_type).precision
        # An op with a dtype of its own would not write half, whatever the lists say.
        takes_half = precision is not Precision.ANY and op.attr("dtype", -1) == op.attr("out_dtype", -1) == -1
        return Precision.HALF if op_type in self._lists.white and takes_half else precision

    def _must_be_half(self, op: Op, inputs: list[str]) -> bool:
        if DType.FLOAT32 in table.row(op.type).gpu.dtypes:
            return False
        named = sorted(self._lists.black_variables.intersection(op.reads + op.writes))
        if named or table.forward_type(op.type) in self._lists.black:
            way_out = f"{named[0]} off custom_black_varnames" if named else "it off custom_black_list"
            raise MeshpassError(f"{op} has no float32 kernel on a GPU. Take {way_out}")
        self.overflowing.update(dict.fromkeys(sorted(self._ranges.huge.intersection(inputs)), op))
        self.forced.add(op)
        return True

    def _may_be_half(self, op: Op) -> bool:
        operands = op.reads + op.writes
        return (
            self.half in table.row(op.type).gpu.dtypes
            and not op.role & Role.LOSS
            and op not in self.accumulations
            and op not in self._exact
            and "ring_id" not in op.attrs  # the other ranks of a ring that came with the file expect its dtype
            and self._other_floats.isdisjoint(operands)
            and self._lists.black_variables.isdisjoint(operands)
        )

    def _wants_half(self, op: Op, inputs: list[str]) -> bool:
        if table.is_gradient(op.type) and (forward := self._forward_of(op)) is not None:
            return forward in self.in_half
        precision = self._precision(op)
        if precision is Precision.HALF:
            return self._ranges.huge.isdisjoint(inputs) and self._ranges.delicate.isdisjoint(inputs)
        if precision is not Precision.FOLLOW or self._ranges.misfit(op) is not None:
            return False
        if op.role & Role.BACKWARD and RECOMPUTED not in op.attrs:  # such as the sum that accumulates a gradient
            return self._halves.issuperset(inputs) and self._full_gradients.isdisjoint(op.writes)
        if self._eager:
            has_half = any(name in self._halves or name in self.parameters for name in inputs)
            return has_half and self._ranges.unsure.isdisjoint(inputs)
        activations = [name for name in inputs if name not in self._neutral]
        return bool(activations) and self._halves.issuperset(activations)

    def _forward_of(self, op: Op) -> Op | None:
        for name in (name for slot, names in op.inputs.items() if slot.endswith(table.GRAD) for name in names):
            forward = self._made_by.get(self._gradient_of.get(name, name))
            if forward is not None and forward.type == table.forward_type(op.type):
                return forward
        return None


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
