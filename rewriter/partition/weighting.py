"""Weight each share of the batch, so that the average of the shares' gradients is the gradient of the whole batch.

A plain mean needs nothing. A term that is divided by a count is weighted by the share's count over the total. Across
replicas, the total is known before the backward pass. Across micro-steps it is not, so gradients are accumulated
times the share's count, and are divided by the total in the update.
"""

from ..analysis.batch_facts import BatchSizes, MaskedOrder
from ..analysis.liveness import slice_between
from ..analysis.loss import Divisor, Form, Loss, Term, loss_of
from ..ir import DType, Layout, Op, Role, Var, build
from ..ir.identity import final_gradients
from .empty_shares import EmptyShares
from .op_builder import OpBuilder
from .replicas import ReplicaPartition


def weigh_shares(partition: ReplicaPartition) -> None:
    if partition.job.plan.weighs_shares:
        _Weighting(partition, loss_of(partition.job.main)).run()


class _Weighting:
    def __init__(self, partition: ReplicaPartition, loss: Loss) -> None:
        self.partition, self.loss, self.step, self.edit = partition, loss, partition.step, partition.edit.main
        merge = partition.job.plan.merge
        self.replicas = partition.batch.size if partition.batch else 1
        # With an explicit avg, each micro-step counts as a batch of its own.
        self.steps = merge.steps if merge and partition.job.plan.average is None else 1
        self.defers = self.steps > 1 and bool(loss.divisors) and loss.accumulates
        self.shares = self.replicas * (self.steps if self.defers else 1)  # that a divisor's total covers
        if partition.batch is not None and not self.defers:
            partition.edit.on_behalf_of(partition.split_by[partition.batch])
        elif merge is not None:
            partition.edit.on_behalf_of(merge.pass_name)
        # Paddle has tensors with no dimensions since 2.5, and a loss of that shape shows it.
        self.unit = Var("", DType.FLOAT32, (1,) if self.step.vars[self.step.loss or ""].shape else ())
        self.empty = EmptyShares(self.edit, loss, self.unit)
        self.backward = OpBuilder(self.edit, self.unit, Role.BACKWARD)
        self.totals: dict[str, Var] = {}  # of this replica's micro-steps so far

    def run(self) -> None:
        self.empty.protect()
        if self.defers:
            self._defer()
        elif not self.loss.is_sum:  # the passes leave out the averaging of a sum
            divisors = self.loss.divisors if self.replicas > 1 else []
            ratios = {divisor.key: self._ratio(divisor) for divisor in divisors}
            self._place_before_backward("this replica's part of the count")
            for term in self.loss.terms:
                if term.form is None:
                    continue
                if term.form.divisor is not None and divisors:
                    self._weigh(term, ratios[term.form.divisor.key], self.replicas if term.form.summed else 1)
                elif term.form.divisor is None and term.form.summed:
                    self._weigh(term, None, self.replicas * self.steps)

    def _place_before_backward(self, reason: str) -> None:
        self.edit.before(self.step.seeds[0], self.backward.take(), reason)

    def _ratio(self, divisor: Divisor) -> Var:
        own, whole = self._own(divisor), self._whole(divisor, self.backward)
        return self.backward.binary(build.divide, "share.part", own, whole)

    def _own(self, divisor: Divisor) -> Var:
        var = self.edit.vars[divisor.name] if divisor.name else self.empty.counts[divisor.selection]
        return self.backward.nonzero(self.backward.scalar(var))

    def _whole(self, divisor: Divisor, ops: OpBuilder) -> Var:
        """The divisor, computed again from the totals of its counts."""
        if divisor.name is None:
            return ops.nonzero(self._total(self.empty.counts[divisor.selection], ops))
        kept, needed = slice_between(self.partition.job.main, self.loss.head_inputs, [divisor.name])
        names = {name: self._count(name, ops).name for name in sorted(needed) if self.loss.samples.fact(name)}
        for op in reversed(kept):
            results = {name: ops.new(f"{name}.whole", self.edit.vars[name]).name for name in op.writes}
            ops.ops.append(op.renamed(names, results).with_attrs({"op_role": ops.role}))
            names |= results
        return ops.nonzero(ops.scalar(self.edit.vars[names[divisor.name]]))

    def _count(self, name: str, ops: OpBuilder) -> Var:
        var, fact = self.edit.vars[name], self.loss.samples.fact(name)
        if isinstance(fact, BatchSizes) and (rows := fact.entries[0]) and isinstance(rows.order, MaskedOrder):
            present = self.backward.cast(self.empty.present[rows.order], var.dtype)
            var = self.backward.binary(build.multiply, f"{name}.selected", var, present)
        total = self._total(var, ops)
        return total if getattr(fact, "summed", True) else ops.times(total, 1 / self.shares)

    def _total(self, var: Var, ops: OpBuilder) -> Var:
        if self.defers:
            self.totals[var.name] = so_far = self._state(f"{var.name}.merged", var)
            self.backward.ops.append(build.add(so_far.name, var.name, so_far.name, Role.BACKWARD))
            var = so_far
        if self.partition.batch is None:
            return var
        partial = var.laid_out(Layout(partial=frozenset([self.partition.batch])))
        total = ops.new(f"{var.name}.total", var)
        ops.ops += self.partition.resharder(ops.role).copy(partial, var.mapping, var.name, into=total)[0]
        return total

    def _state(self, hint: str, like: Var) -> Var:
        return self.partition.edit.state(hint, Var("", like.dtype, like.shape), 0, "a count over the micro-steps")

    def _defer(self) -> None:
        (divisor,), update = self.loss.divisors, OpBuilder(self.edit, self.unit, Role.OPTIMIZE)
        form = next(term.form for term in self.loss.terms if term.form)
        own, constants = self._own(divisor), [term for term in self.loss.terms if term.form is None]
        whole = self._whole(divisor, self.backward if constants else update)
        # A count below 1, such as an empty share's epsilon, is undone before the backward pass, which would overflow.
        late = self.backward.binary(build.maximum, "share.count", own, self.backward.constant(1))
        early = self.backward.binary(build.divide, "share.fraction", own, late)
        weight = self._constant_weight(form, late, whole) if constants else None
        self._place_before_backward("count over the micro-steps")
        for term in self.loss.terms:
            self._weigh(term, early if term.form else weight, 1)

        factor = update.binary(build.divide, "share.factor", update.constant(self.shares if form.summed else 1), whole)
        for gradient in self.step.gradients:
            self._accumulate_times(gradient.writer, late)
            update.multiply_in_place(self.edit.vars[gradient.name], factor)
        update.ops += [build.fill(total, 0, Role.OPTIMIZE) for total in self.totals.values()]
        readers = (gradient.reader for gradient in self.step.gradients if gradient.reader is not None)
        first = min(readers, key=self.step.flow.position.__getitem__)
        self.edit.before(first, update.take(), "divide by the count of the whole batch", first.place.predicates[:1])

    def _constant_weight(self, form: Form, own: Var, whole: Var) -> Var:
        """A term that no sample affects must count once. Each micro-step adds as much as it adds to the divisor."""
        ops = self.backward
        self.totals[whole.name] = before = self._state("share.divisor", whole)
        growth = ops.binary(build.subtract, "share.growth", whole, before)
        ops.ops.append(build.assign(whole.name, before.name, ops.role))
        weight = ops.binary(build.divide, "share.weight", growth, own)
        return ops.times(weight, 1 / self.replicas if form.summed else self.steps)

    def _accumulate_times(self, accumulate: Op, weight: Var) -> None:
        """In the accumulator's precision, since a half gradient would overflow."""
        ops, dtype = self.backward, self.edit.vars[accumulate.writes[0]].dtype
        gradient = self.edit.vars[accumulate.inputs["Y"][0]]
        weighted = self.edit.temporary(f"{gradient.name}.weighted", gradient, dtype=dtype)
        if gradient.dtype != dtype:
            ops.ops.append(build.cast(gradient, weighted, ops.role))
        source = gradient if gradient.dtype == dtype else weighted
        ops.ops.append(build.multiply(source.name, ops.cast(weight, dtype).name, weighted.name, ops.role))
        self.edit.before(accumulate, ops.take(), "weight the gradient by this micro-batch's count")
        self.edit.change(accumulate, self.edit.current(accumulate).renamed({gradient.name: weighted.name}, {}), None)

    def _weigh(self, term: Term, weight: Var | None, factor: float) -> None:
        ops = self.backward
        for op, name in self._gradients_of(term):
            by = ops.constant(factor) if weight is None else ops.times(weight, factor)
            ops.multiply_in_place(self.edit.vars[name], by)
            self.edit.after(op, ops.take(), "weight this term of the loss as the whole batch does", first=True)

    def _gradients_of(self, term: Term) -> list[tuple[Op, str]]:
        """The gradients that the term gets from its reader, each with the op that writes it."""
        step, value = self.step, self.loss.samples.serial(term.value)
        if term.reader is None:
            name = final_gradients(self.partition.job.main)[value]
            return [(step.flow.writers(name)[-1], name)]
        results = set(map(self.loss.samples.serial, term.reader.writes))
        readers = [op for op in step.backward if not results.isdisjoint(map(step.gradient_of.get, op.reads))]
        return [(op, name) for op in readers for name in op.writes if step.gradient_of.get(name) == value]
