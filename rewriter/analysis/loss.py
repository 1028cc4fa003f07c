"""How the loss of the whole batch follows from those of its shares.

The head of the loss is what follows the sums and means over samples. Shares can stand in for the whole batch where
the head is a sum of terms, each a sum or a mean, perhaps divided by a count that has no gradient.
"""

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import NamedTuple

from .. import ops as table
from ..ir import Op, Program
from ..ir.program import once_per_program
from ..ops import Trait
from .batch_facts import BatchSizes, MaskedOrder, MixesSamplesError, Pool, Pooled, Rows
from .samples import samples_of


class Divisor(NamedTuple):
    """A count of a share, or a function of such counts."""

    key: Hashable  # equal for two that weight the shares alike
    op: Op  # that divides
    name: str | None  # None for the number of entries that a mask selects
    selection: MaskedOrder | None = None


class Form(NamedTuple):
    """On the whole batch, the shares' values are added or averaged. A divisor is undone first, and applied anew."""

    summed: bool
    divisor: Divisor | None = None

    @property
    def key(self) -> Hashable:
        return self.summed, self.divisor and self.divisor.key


MEAN, SUM = Form(summed=False), Form(summed=True)


class Term(NamedTuple):
    """A summand of the loss, at the last point before it meets one of another form."""

    value: str
    reader: Op | None  # None if it is the loss itself
    form: Form | None  # None for one that is the same on every share, such as a penalty on the weights


class _NonLinear(NamedTuple):
    op: Op
    problem: str = "is non-linear in a reduction over the batch"


_Value = Form | frozenset[Term] | _NonLinear | None  # a set holds the terms of a sum of several forms


class Loss:
    def __init__(self, program: Program) -> None:
        self.samples = samples = samples_of(program)
        self.step = samples.step
        self.mixing = dict(samples.mixing)  # the first op that keeps shares from standing in for the batch, and why
        self._values: dict[str, _Value] = {}
        for op in samples.head:
            try:
                self._visit(op)
            except MixesSamplesError as error:
                self._values |= dict.fromkeys(map(samples.serial, op.writes), _NonLinear(op, str(error)))
        self.terms = self._terms(self.step.loss or "")
        forms = {term.form for term in self.terms}
        self.is_mean, self.is_sum = forms <= {MEAN, None}, forms == {SUM}

    @cached_property
    def divisors(self) -> list[Divisor]:
        found = {term.form.divisor.key: term.form.divisor for term in self.terms if term.form and term.form.divisor}
        return list(found.values())

    @cached_property
    def accumulates(self) -> bool:
        """Whether one accumulator can serve. A divisor is known only after the last micro-step, and applies to all."""
        return not self.divisors or len({term.form.key for term in self.terms if term.form}) == 1

    @cached_property
    def head_inputs(self) -> list[str]:
        """The pools, sizes and constants from which the head computes the loss."""
        samples, flow = self.samples, self.step.flow
        computing = [op for op in samples.head if not isinstance(samples.fact(op.writes[0]), Pool)]
        names = dict.fromkeys([*(name for op in computing for name in op.reads), self.step.loss or ""])
        for divisor in filter(None, map(self.divisor_of, names.copy())):
            names |= dict.fromkeys([divisor.name] if divisor.name else [])
        return [
            name
            for name in dict.fromkeys(map(self.unguarded, names))
            if not isinstance(samples.fact(name), Rows | Pooled)
            if not any(table.has(op, Trait.FILLS) and not op.reads for op in flow.writers(name))
        ]

    @cached_property
    def trained(self) -> set[str]:
        """The values, by serial name, through which a gradient reaches a parameter."""
        step = self.step
        wanted = {gradient.name for gradient in step.gradients}
        for op in reversed(step.backward):
            if not wanted.isdisjoint(step.flow.writes[op]):
                wanted.update(step.flow.reads[op])
        return {self.samples.serial(step.gradient_of[name]) for name in wanted if name in step.gradient_of}

    def divisor_of(self, name: str) -> Divisor | None:
        """For a pool that is divided already, such as a mean over what a mask selects."""
        value = self._value(name) if isinstance(self.samples.fact(name), Pool) else None
        return value.divisor if isinstance(value, Form) else None

    def unguarded(self, name: str) -> str:
        """The count or the mask behind the one that a job makes safe for a share with nothing to count."""
        for op in self.step.flow.writers(name):
            is_guard = op.origin is not None and len(op.reads) == 2 and not table.has(op, Trait.JOINS)
            if is_guard and self.samples.serial(op.reads[0]) == self.samples.serial(name):
                return op.inputs["X"][0]
        return name

    def is_summed(self, name: str) -> bool:
        value = self._value(name)
        return isinstance(value, Form) and value.summed

    def _terms(self, loss: str) -> list[Term]:
        value, writers = self._value(loss), self.step.flow.writers(loss)
        if isinstance(self.samples.fact(loss), Rows) and writers:
            value = _NonLinear(writers[-1], "leaves a loss for each sample")
        if isinstance(value, _NonLinear):
            self.mixing = self.mixing or {value.op: value.problem}
            return [Term(loss, None, MEAN)]
        if not isinstance(value, frozenset):
            return [Term(loss, None, value)]
        return sorted(value, key=lambda term: (self.step.flow.position[term.reader or writers[-1]], term.value))

    def _value(self, name: str) -> _Value:
        fact = self.samples.fact(name)
        return SUM if isinstance(fact, BatchSizes) else self._values.get(self.samples.serial(name))

    def _is_trained(self, name: str) -> bool:
        return self.samples.serial(name) in self.trained

    def _visit(self, op: Op) -> None:
        for name in op.writes:
            fact = self.samples.fact(name)
            if isinstance(fact, Pool | Pooled):
                self._values[self.samples.serial(name)] = (
                    self._pool(fact) if isinstance(fact, Pool) else self._result(op)
                )

    def _pool(self, pool: Pool) -> _Value:
        form, order = Form(pool.summed), pool.rows.order
        if pool.divisor is not None:
            form = Form(True, Divisor(self.samples.alike(pool.divisor), pool.op, pool.divisor))
        elif isinstance(order, MaskedOrder) and not pool.summed:
            form = Form(True, Divisor(order, pool.op, None, order))
        return self._divided(form, pool.rows.divided_by) if pool.rows.divided_by else form

    def _result(self, op: Op) -> _Value:
        varying = {name: value for name in op.reads if (value := self._value(name)) is not None}
        if table.has(op, Trait.DIVIDES) and op.input("Y") in varying:
            if (numerator := varying.get(op.inputs["X"][0])) is None or isinstance(numerator, frozenset):
                return _NonLinear(op)
            return numerator if isinstance(numerator, _NonLinear) else self._divided(numerator, op)
        if failed := [value for value in varying.values() if isinstance(value, _NonLinear)]:
            return failed[0]
        if table.has(op, Trait.MULTIPLIES) or table.has(op, Trait.DIVIDES):
            return self._product(op, varying)
        if not table.has(op, Trait.LINEAR) or op.input("ScaleTensor") or table.truncates(op):
            return _NonLinear(op)
        if table.scale_factor(op) != 1:
            self._require_scalable(next(iter(varying.values())))
        return self._sum(op, varying)

    def _product(self, op: Op, varying: Mapping[str, _Value]) -> _Value:
        if len(varying) > 1 or op.input("X") == op.input("Y"):
            counts = [name for name in varying if self._counts_samples(name)]
            return SUM if len(counts) == 1 and set(varying.values()) == {MEAN, SUM} else _NonLinear(op)
        ((name, value),) = varying.items()
        if isinstance(value, frozenset) and any(self._is_trained(other) for other in op.reads if other != name):
            raise MixesSamplesError("multiplies terms that weight the samples differently by a trained factor")
        self._require_scalable(value)
        return value

    def _require_scalable(self, value: _Value) -> None:
        if self.samples.size > 0 and value == SUM:
            raise MixesSamplesError("scales a sum over the batch by a number, which may be the batch size of the file")

    def _sum(self, op: Op, varying: Mapping[str, _Value]) -> _Value:
        forms = [value for value in varying.values() if isinstance(value, Form)]
        is_shifted = len(varying) < len(set(op.inputs.get("X", ()) + op.inputs.get("Y", ()))) or op.attr("bias")
        alike = len(forms) == len(varying) and len({form.key for form in forms}) == 1
        if alike and (not is_shifted or forms[0] == MEAN):
            return forms[0]
        terms = {Term(name, op, None) for name in op.reads if name not in varying and self._is_trained(name)}
        for name, value in varying.items():
            if isinstance(value, Form):
                terms.add(Term(name, op, value))
            elif isinstance(value, frozenset):
                terms |= value
        return frozenset(terms)

    def _counts_samples(self, name: str) -> bool:
        """Whether the value is in proportion to the size of a share, which is the same for all."""
        fact = self.samples.fact(name)
        return isinstance(fact, BatchSizes) and not any(
            rows and isinstance(rows.order, MaskedOrder) for rows in fact.entries
        )

    def _divided(self, numerator: Form, op: Op) -> Form:
        name = op.inputs["Y"][0]
        if numerator == SUM and self._counts_samples(name):
            return MEAN
        if numerator.divisor is not None or self.samples.vars[name].elements(2) != 1:
            raise MixesSamplesError("divides by several reductions over the batch")
        if self._is_trained(name):
            raise MixesSamplesError("divides by a reduction over the batch that has a gradient")
        self._require_counts(name)
        return Form(numerator.summed, Divisor(self.samples.alike(name), op, name))

    def _require_counts(self, name: str) -> None:
        """The value must be one that can be computed again, from totals over the shares."""
        fact, var = self.samples.fact(name), self.samples.vars[name]
        if isinstance(fact, Pooled):
            fits = table.row(fact.op.type).effect is table.Effect.PURE
            for operand in fact.op.reads:
                self._require_counts(operand)
        elif fact is None:
            fits = not var.is_parameter  # its owner alone may hold it
        else:
            is_total = self._value(name) in (SUM, MEAN) and all(getattr(fact, "entries", [True]))
            fits = is_total and -1 not in var.shape
        if not fits:
            raise MixesSamplesError("divides by a reduction over the batch that is not made of sums over samples")


loss_of = once_per_program(Loss)
