"""A share with no counted token must add nothing to the update, where the serial program's ops would fail on it."""

from collections.abc import Callable, Hashable

from .. import ops as table
from ..analysis.batch_facts import MaskedOrder, Pool
from ..analysis.loss import Loss
from ..ir import Op, Role, Var, build
from ..ir.edit import ProgramEdit
from .op_builder import OpBuilder


class EmptyShares:
    """`counts` has the number of entries that each mask really selects, and `present` is 1 unless that is 0."""

    def __init__(self, edit: ProgramEdit, loss: Loss, unit: Var) -> None:
        self.edit, self.loss, self.samples, self.step, self.unit = edit, loss, loss.samples, loss.step, unit
        self.counts: dict[Hashable, Var] = {}
        self.present: dict[Hashable, Var] = {}

    def protect(self) -> None:
        for selection, mask in self.samples.masks.items():
            self._select_something(selection, mask)
        for name, pool in self.samples.facts.items():
            if isinstance(pool, Pool) and isinstance(pool.rows.order, MaskedOrder):
                self._cancel(name, pool.op.type, self.present[pool.rows.order])
        for divisor in self.loss.divisors:
            if divisor.name is not None:
                self._replace(table.divisor_slot, divisor.key, OpBuilder.nonzero, "a share may have nothing to count")

    def _select_something(self, selection: Hashable, mask: str) -> None:
        """Paddle's reductions and matmuls refuse an empty tensor. So an empty mask selects all, with a weight of 0."""

        def widened(ops: OpBuilder, var: Var) -> Var:
            count = ops.new(f"{var.name}.count")
            ops.ops.append(build.sum_elements(ops.cast(var, self.unit.dtype).name, count.name, ops.role))
            is_empty = ops.is_zero(count)
            if selection not in self.counts:
                self.counts[selection] = count
                self.present[selection] = ops.binary(build.divide, "share.present", count, ops.nonzero(count))
            return ops.binary(build.logical_or, f"{var.name}.or_all", var, is_empty)

        key = self.samples.alike(mask)
        self._replace(table.mask_slot, key, widened, "select something even where the mask is empty")

    def _replace(
        self, slot_of: Callable[[Op], str | None], key: Hashable, make: Callable[[OpBuilder, Var], Var], reason: str
    ) -> None:
        """Give the ops that take a value in some slot another, and so their replays and gradient ops."""
        made: dict[str, str] = {}
        for op in self.step.forward + self.step.backward:
            slot = slot_of(op)
            name = slot and op.input(slot)
            if slot is None or not name or not self.samples.fact(name) or self.samples.alike(name) != key:
                continue
            if name not in made:
                ops = OpBuilder(self.edit, self.unit, op.role & Role.BACKWARD)
                var = self.edit.vars[name]
                made[name] = (result := make(ops, var)).name
                self.edit.declare(result.replace(identity=var.identity._replace(is_final_gradient=False)))
                self.edit.before(op, ops.take(), reason)
            current = self.edit.current(op)
            self.edit.change(op, current.replace(inputs=current.inputs | {slot: (made[name],)}), reason)

    def _cancel(self, pool: str, pooling: str, present: Var) -> None:
        """What an empty mask selected counts for nothing, in the pool and in its gradient."""
        step, reason = self.step, "an empty mask selects nothing"
        for op in step.forward + step.backward:
            if op.type == pooling:
                for name in (name for name in op.writes if self.samples.serial(name) == pool):
                    ops = OpBuilder(self.edit, self.unit, op.role & Role.BACKWARD)
                    ops.multiply_in_place(self.edit.vars[name], present)
                    self.edit.after(op, ops.take(), reason, first=True)
            elif table.is_gradient(op.type) and table.forward_type(op.type) == pooling:
                for name in (name for name in op.reads if step.gradient_of.get(name) == pool):
                    ops = OpBuilder(self.edit, self.unit, Role.BACKWARD)
                    ops.multiply_in_place(self.edit.vars[name], present)
                    self.edit.before(op, ops.take(), reason)
