"""Give every op its operands in its own precision, with one cast for each value."""

from collections.abc import Mapping

from ... import ops as table
from ...analysis.dataflow import outer_effects
from ...analysis.phases import Phase
from ...analysis.step import Gradient, Step
from ...ir import Block, DType, Op, Program, Role, Slots, Var, build, dtype_name
from ...ir.edit import ProgramEdit
from ...ops import Trait
from .policy import Policy


def insert_casts(edit: ProgramEdit, step: Step, policy: Policy, reasons: Mapping[Op, str]) -> None:
    """`reasons` says why some ops stay fp32."""
    for block in edit.program.blocks:
        _BlockCasts(edit, step, policy, block).insert(reasons)


def _only_update_reads(step: Step, gradient: Gradient) -> bool:
    flow = step.flow
    readers = (op for op in flow.readers(gradient.name) if flow.position[op] > flow.position[gradient.writer])
    return not gradient.accumulated and all(step.phase[op] is Phase.UPDATE for op in readers)


def _with_operands(program: Program, block: Block) -> dict[str, Var]:
    visible = program.visible(block.index)
    return {name: visible[name] for op in block.ops for name in op.reads + op.writes if name in visible}


class _BlockCasts:
    def __init__(self, edit: ProgramEdit, step: Step, policy: Policy, block: Block) -> None:
        self.edit, self.step, self.policy, self.block = edit, step, policy, block
        self.vars = _with_operands(edit.program, block) if block.index else dict(edit.vars)
        self.scopes = edit.program.scopes(block.index)
        self.copies: dict[str, str] = {}  # the current value of a variable, in the other dtype
        late = step.gradients if policy.late and not block.index else ()
        self.deferred = {g.name: g.writer for g in late if _only_update_reads(step, g)}

    def insert(self, reasons: Mapping[Op, str]) -> None:
        for op in self.block.ops:
            computes = self.step.phase.get(op) not in (Phase.SCHEDULE, Phase.UPDATE)
            if computes and table.has(op, Trait.CASTS):
                self._follow_input(op)
            converts = computes and op not in self.policy.accumulations and not op.blocks
            converts = converts and table.row(op.type).precision is not table.Precision.ANY
            inputs = self._inputs(op) if converts else op.inputs
            for name in outer_effects(self.edit.program, op)[1]:
                self.copies.pop(name, None)
            if op in self.policy.in_half:
                new = op.replace(inputs=inputs, outputs=self._outputs(op))
                if self.policy.half in table.row(op.type).gpu.cudnn_only:
                    new = new.with_attrs({"use_cudnn": True})
                self.edit.change(op, new, f"runs in {dtype_name(self.policy.half)}")
            elif op in reasons:
                self.edit.change(op, op.replace(inputs=inputs), f"stays in float32: {reasons[op]}")
            elif inputs != op.inputs:
                self.edit.change(op, op.replace(inputs=inputs), "stays in float32")

    def _follow_input(self, op: Op) -> None:
        source = self.vars.get(op.input("X") or "")
        if source is not None and source.name in self.policy.floats and source.dtype != DType.FLOAT32:
            self.edit.change(op, op.with_attrs({"in_dtype": source.dtype}), "its input is now half")

    def _inputs(self, op: Op) -> Slots:
        in_half, full = op in self.policy.in_half, table.row(op.type).full_slots
        inputs = dict(op.inputs)
        for slot, names in op.inputs.items():
            if names and slot not in table.NO_DATA:  # a cast would trip over these
                half = in_half and not (full and slot.removesuffix(table.GRAD) in full)
                dtype = self.policy.half if half else DType.FLOAT32
                inputs[slot] = tuple([self._value(name, dtype, op) for name in names])
        return inputs

    def _value(self, name: str, dtype: DType, reader: Op) -> str:
        if name not in self.policy.floats or name not in self.vars or self.vars[name].dtype == dtype:
            return name
        if name not in self.copies:
            copy = self._copy(name, dtype)
            self.copies[name] = copy.name
            reason = f"{reader.type} takes {dtype_name(dtype)}"
            self.edit.before(reader, [build.cast(self.vars[name], copy, reader.role & Role.BACKWARD)], reason)
        return self.copies[name]

    def _copy(self, name: str, dtype: DType) -> Var:
        return self.edit.temporary(f"{name}.{dtype_name(dtype)}", self.vars[name], self.block.index, dtype=dtype)

    def _outputs(self, op: Op) -> Slots:
        redirected = {}
        for name in self.policy.convertible(op, op.outputs):
            if name not in self.vars:
                continue
            if name in self.policy.pinned:
                redirected[name] = self._cast_back(op, name)
            else:
                self.vars[name] = self.vars[name].replace(dtype=self.policy.half)
                home = next(scope for scope in self.scopes if name in scope.vars)
                self.edit.declare(self.vars[name], home.index)
        return op.renamed({}, redirected).outputs if redirected else op.outputs

    def _cast_back(self, op: Op, name: str) -> str:
        copy = self._copy(name, self.policy.half)
        if self.deferred.get(name) is op:
            widen = build.cast(copy, self.vars[name], Role.OPTIMIZE)
            self.edit.before(self.step.update[0], [widen], "the update takes float32, after any reduction")
        else:
            self.copies[name] = copy.name
            widen = build.cast(copy, self.vars[name], op.role & Role.BACKWARD)
            self.edit.after(op, [widen], "its readers expect float32")
        return copy.name
