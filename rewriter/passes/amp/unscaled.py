"""True gradients for the ops that a loss scale would mislead: those that are not linear, and those that write state.

A gradient is divided by the scale, in place, before such an op reads it. What follows from it stays unscaled and fp32
until the backward pass takes it up again, where it is multiplied by the scale.
"""

from collections.abc import Iterable

from ... import ops as table
from ...analysis.definitions import state_read_first
from ...analysis.linearity import LinearValues
from ...analysis.liveness import with_inner_ops
from ...analysis.phases import Phase
from ...analysis.step import Step
from ...errors import MeshpassError
from ...ir import DType, Op, Role, Var, VarKind, build
from ...ir.edit import Edit
from .scaling import Unscaled, declare_scale

_SCALAR = Var("", DType.FLOAT32, ())


def unscale_where_needed(edit: Edit, step: Step, initial_scale: float) -> Unscaled:
    """The edit stays empty for an ordinary backward pass."""
    if len(step.seeds) != 1:
        return Unscaled()
    return _Walk(edit, step, initial_scale).run()


class _Walk:
    def __init__(self, edit: Edit, step: Step, initial_scale: float) -> None:
        self.edit, self.step, self.initial_scale = edit, step, initial_scale
        self.scaled = LinearValues(edit.job.main)
        self.true: set[str] = set()  # unscaled gradients, and what is computed from them
        self.ops: set[Op] = set()
        self.gradients = {gradient.name for gradient in step.gradients}
        self.accumulations = {gradient.writer: gradient.name for gradient in step.gradients if gradient.accumulated}
        self.state = {name for name, var in step.vars.items() if var.persistable} - self.gradients
        self.scale: Var | None = None
        self.divisor = ""  # this step's scale, with no dimensions
        # The same, but NaN once an unscaled value has overflowed. A clip would hide that from the update's check.
        self.factor = ""

    def run(self) -> Unscaled:
        step, also_checked = self.step, []
        for op in step.flow.ops[step.flow.position[step.backward[0]] :]:
            if op is step.update[0]:
                also_checked = self._hand_to_update(op)
            if step.phase[op] is not Phase.UPDATE:
                self._visit(op)
            elif late := self.scaled.read_by(op):
                self._unscale(op, late)  # made by an op that stands among the update's
        return Unscaled(self.scale, frozenset(self.ops), tuple(also_checked))

    def _visit(self, op: Op) -> None:
        reads, writes = self.step.flow.reads[op], self.step.flow.writes[op]
        stores = not self.state.isdisjoint(writes) and op.origin is None
        if op in self.accumulations:
            self._rescale(op, self._not_scaled(name for name in reads if name != self.accumulations[op]))
        elif table.is_gradient(op.type) and not self.true.isdisjoint(reads):
            incoming = reads if op.blocks else [name for names in table.linear_operands(op) for name in names]
            self._rescale(op, [name for name in incoming if name in self.true and name not in self.state])
        read = self.scaled.read_by(op)
        if read and (stores or not self.scaled.is_linear(op, read)):
            self._unscale(op, read)
            read = []
        self.scaled.record(op, linear=bool(read) or op is self.step.seeds[0])
        if not self.true:
            return
        if read or self.true.isdisjoint(reads if op.blocks else table.operands_read(op)):
            self.true.difference_update(writes)
        else:
            self.true.update(writes)
            self.ops.update(with_inner_ops(self.edit.job.main, [op]))
            if stores:
                self._protect_state(op)

    def _hand_to_update(self, first: Op) -> list[str]:
        """The update expects its optimizers' gradients scaled. A hand-written update may read others."""
        self._rescale(first, self._not_scaled(gradient.name for gradient in self.step.gradients))
        read = dict.fromkeys(name for op in self.step.update for name in self.step.flow.reads[op])
        others = [name for name in read if name in self.scaled.linear and name not in self.gradients]
        overflow = []
        if not self.true.isdisjoint(read):
            overflow = [self._temporary("loss_scaling.checked")]
            self._insert(first, [build.assign(self.factor, overflow[0], Role.BACKWARD)], "show the update any overflow")
        self.scaled.linear.difference_update(others, self.gradients)
        self.true.update(others, self.gradients)
        return others + overflow

    def _not_scaled(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.scaled.linear and name not in self.scaled.zeros]

    def _unscale(self, op: Op, names: list[str]) -> None:
        role = op.role & Role.BACKWARD
        for name in dict.fromkeys(names):
            self._prepare(op, name)
            total, factor = self._temporary("gradient_total"), self._temporary("loss_scaling.or_nan")
            self.edit.note(f"{op} reads a gradient, and is given it in float32 without the loss scale")
            self._insert(op, [build.divide(name, self.divisor, name, role)], f"{op.type} needs the true gradient")
            check = [
                build.sum_elements(name, total, role),
                build.scale(total, 0.0, role),  # NaN unless every element is finite
                build.add(self.factor, total, factor, role),
            ]
            self._insert(op, check, "remember an overflow, so that the update is skipped")
            self.factor = factor
            self.scaled.linear.remove(name)
            self.true.add(name)

    def _rescale(self, op: Op, names: list[str]) -> None:
        for name in dict.fromkeys(names):
            self._prepare(op, name)
            self._insert(op, [build.multiply(name, self.factor, name, Role.BACKWARD)], "scale the gradient again")
            self.true.discard(name)
            self.scaled.linear.add(name)

    def _prepare(self, op: Op, name: str) -> None:
        var = self.step.vars[name]
        if var.dtype != DType.FLOAT32 or var.kind != VarKind.DENSE:
            raise MeshpassError(
                f"the loss scale must be taken off {name} or put back at {op}, which is possible only for a dense "
                "float32 tensor. Use dtype=bfloat16"
            )
        if self.scale is None:
            self.scale = declare_scale(self.edit, self.initial_scale)
            self.divisor = self.factor = self._temporary("loss_scaling.scalar")
            scalar = build.sum_elements(self.scale.name, self.divisor, Role.BACKWARD)
            self.edit.main.before(self.step.backward[0], [scalar], "the loss scale of this step", ())

    def _protect_state(self, op: Op) -> None:
        """An overflow must leave the state as it was. These ops run before the update's own check, or beside it."""
        main, job, role = self.edit.main, self.edit.job, op.role & Role.BACKWARD
        lasting = {name for each in job.startup.ops for name in each.writes} | state_read_first(job.main).keys()
        for name in sorted(lasting & self.state & {*self.step.flow.writes[op]}):
            var = self.step.vars[name]
            if var.dtype != DType.FLOAT32:
                raise MeshpassError(
                    f"{op} stores what follows from a gradient in {name}, which an overflow would spoil. "
                    "Make it float32, or use dtype=bfloat16"
                )
            self._prepare(op, name)
            old, probe = (main.temporary(f"{name}.{hint}", var).name for hint in ("old", "or_nan"))
            finite = main.temporary(f"{name}.finite", var, dtype=DType.BOOL).name
            choose = [
                build.add(name, self.factor, probe, role),
                build.is_finite(probe, finite, role),
                build.where(finite, name, old, name, role),
            ]
            self._insert(op, [build.assign(name, old, role)], "keep the state in case a gradient overflows")
            main.after(op, choose, "restore the state if a gradient has overflowed")

    def _temporary(self, hint: str) -> str:
        return self.edit.main.temporary(hint, _SCALAR).name

    def _insert(self, anchor: Op, ops: list[Op], reason: str) -> None:
        self.edit.main.before(anchor, ops, reason, ())
