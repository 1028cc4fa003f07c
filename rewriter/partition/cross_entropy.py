"""The cross entropy of logits that are sharded along the classes.

Ranks exchange three numbers for each token, and never the logits. Until this stage the op stays as it is, so that
other passes see one op that they know.
"""

from collections.abc import Callable

from .. import ops as table
from ..ir import DType, Layout, Op, ProcessGroup, Role, Var, build
from ..ir.layout import Reduction
from ..ir.variable import HALF
from ..ops import Trait
from .op_builder import OpBuilder
from .replicas import ReplicaPartition


def split_cross_entropies(partition: ReplicaPartition) -> None:
    edit = partition.edit
    for op in _with_split_classes(partition):
        edit.on_behalf_of(partition.job.plan.partitioned_by or "")
        expansion = _Expansion(partition, edit.main.current(op))
        ops = expansion.gradient() if table.is_gradient(op.type) else expansion.forward()
        edit.main.before(op, ops, f"the cross entropy of logits that are split along {expansion.group.name}")
        edit.main.remove(op, "it would need the logits of all classes")


def _with_split_classes(partition: ReplicaPartition) -> list[Op]:
    if partition.job.plan.partitioned_by is None:
        return []
    ops = (op for op in partition.step.flow.ops if Trait.CROSS_ENTROPY in table.row(op.type).traits)
    return [op for op in ops if _softmax(partition, op).mapping[-1]]


def _softmax(partition: ReplicaPartition, op: Op) -> Var:
    return partition.step.vars[op.input("Softmax") or op.outputs["Softmax"][0]]


class _Expansion:
    def __init__(self, partition: ReplicaPartition, op: Op) -> None:
        self.op, self.vars, self.role = op, partition.edit.main.vars, op.role & ~Role.LOSS
        self.softmax, self.label = _softmax(partition, op), self.vars[op.inputs["Label"][0]]
        self.group: ProcessGroup = partition.job.mesh.group(str(self.softmax.mapping[-1]))
        self.resharder = partition.resharder(self.role)
        self.ops = OpBuilder(partition.edit.main, Var("", DType.INT64, (1,)), self.role)
        if not op.attr("soft_label"):  # a narrow type may hold neither every class nor ignore_index
            self.label = self.ops.cast(self.label, DType.INT64)
        # The sum over a large vocabulary overflows in float16. Paddle's kernel also adds in float32.
        self.wide = DType.FLOAT32 if self.softmax.dtype in HALF else self.softmax.dtype
        shape, mapping = (*self.softmax.shape[:-1], 1), (*self.softmax.mapping[:-1], None)
        self.per_token = Var("", self.wide, shape, layout=Layout(mapping))

    def forward(self) -> list[Op]:
        ops = self.ops
        logits = ops.cast(self.vars[self.op.inputs["Logits"][0]], self.wide)
        largest = self._over_classes(build.max_along_last, "logits.max", logits, Reduction.MAX)
        shifted = ops.binary(build.subtract, "logits.shifted", logits, largest)
        powers = self._unary(build.exp, "logits.exp", shifted)
        total = self._over_classes(build.sum_along_last, "logits.total", powers, Reduction.SUM)
        self._give("Softmax", build.divide, powers, total)
        log_softmax = ops.binary(
            build.subtract, "logits.normalised", shifted, self._unary(build.log, "logits.log", total)
        )
        # Classes are picked first, since a product with 0 would turn a logit of minus infinity into NaN.
        terms, zeros = ops.new("log_softmax.picked", logits), self._unary(build.zeros_like, "zeros", logits)
        if self.op.attr("soft_label"):
            target = ops.cast(self.label, self.wide)
            is_label = ops.binary(build.not_equal, "label.picked", target, zeros, DType.BOOL)
        else:
            is_label = ops.binary(build.logical_and, "label.picked", self._one_hot(), self._is_counted())
        ops.ops.append(build.where(is_label.name, log_softmax.name, zeros.name, terms.name, self.role))
        if self.op.attr("soft_label"):
            terms = ops.binary(build.multiply, "log_softmax.weighted", terms, target)
        picked = self._over_classes(build.sum_along_last, "log_likelihood", terms, Reduction.SUM)
        self._give("Loss", build.multiply, picked, ops.constant(-1, Var("", self.wide, (1,))))
        return ops.take()

    def gradient(self) -> list[Op]:
        ops, incoming = self.ops, self.vars[self.op.inputs["Loss" + table.GRAD][0]]
        target, weight = self.label, incoming
        if not self.op.attr("soft_label"):
            target = ops.cast(self._one_hot(), self.softmax.dtype)
            weight = ops.binary(build.multiply, "loss.weight", incoming, ops.cast(self._is_counted(), incoming.dtype))
        error = ops.binary(build.subtract, "softmax.error", self.softmax, target)
        result = self.op.outputs["Logits" + table.GRAD][0]
        return [*ops.take(), build.multiply(error.name, weight.name, result, self.role)]

    def _give(self, slot: str, make: Callable[[str, str, str, int], Op], x: Var, y: Var) -> None:
        """Compute one of the op's results, in the dtype that it is declared with."""
        result = self.vars[self.op.outputs[slot][0]]
        if result.dtype == x.dtype:
            self.ops.ops.append(make(x.name, y.name, result.name, self.role))
        else:
            wide = self.ops.binary(make, f"{result.name}.wide", x, y)
            self.ops.ops.append(build.cast(wide, result, self.role))

    def _unary(self, make: Callable[[str, str, int], Op], hint: str, source: Var) -> Var:
        result = self.ops.new(hint, source)
        self.ops.ops.append(make(source.name, result.name, self.role))
        return result

    def _over_classes(self, make: Callable[[str, str, int], Op], hint: str, source: Var, how: Reduction) -> Var:
        layout = self.per_token.layout._replace(partial=frozenset([self.group]))
        result = self.ops.edit.temporary(
            hint, self.per_token.laid_out(layout) if how is Reduction.SUM else self.per_token
        )
        self.ops.ops += [
            make(source.name, result.name, self.role),
            *self.resharder.all_reduce(result.name, [self.group], how),
        ]
        return result

    def _one_hot(self) -> Var:
        """For each token and each class of this rank, whether that is the token's label."""
        ops, count = self.ops, self.softmax.shape[-1]
        start, end = ops.new("classes.start"), ops.new("classes.end")
        for var, offset in ((start, 0), (end, 1)):
            values = [(position + offset) * count for position in range(self.group.size)]
            ops.ops.append(build.fill_by_position(var, values, self.group, self.role))
        classes = ops.new("classes", Var("", self.label.dtype, (count,), layout=Layout((self.group.name,))))
        ops.ops.append(build.count_up(start.name, end.name, ops.constant(1).name, classes.name, self.role))
        result = ops.new("label.one_hot", self.softmax, DType.BOOL)
        ops.ops.append(build.equal(self.label.name, classes.name, result.name, self.role))
        return result

    def _is_counted(self) -> Var:
        ignored = self.ops.constant(self.op.attr("ignore_index", -100))
        return self.ops.binary(build.not_equal, "label.counted", self.label, ignored, DType.BOOL)
