"""The factors of one op of a program, in its own slot names."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ..ir import NO_VARIABLE, Op, Shape, Var, VarKind
from .losses import with_split_classes
from .row import GRAD, Dims, Factors, Operands
from .rules import UNCOVERED, FactorRule
from .table import is_gradient, row
from .traits import Trait

_DENSE = int(VarKind.DENSE)
_MOST_FORMS = 50_000

# Layers repeat, so most ops have a form seen before: the same type, slots, shapes and attributes that matter.
_by_form: dict[tuple[Any, ...], Factors | None] = {}
_attrs_that_matter: dict[str, tuple[str, ...]] = {}


class _WatchedOperands(Operands):
    """Notes each attribute that a rule reads, so that no row has to list them."""

    def attr(self, name: str, default: Any = None) -> Any:
        known = _attrs_that_matter.get(self.op.type, ())
        if name not in known:
            _attrs_that_matter[self.op.type] = (*known, name)
        return super().attr(name, default)


def factors(op: Op, variables: Mapping[str, Var]) -> Factors | None:
    """How the op's dimensions relate, or None where every operand must be whole. The result is shared."""
    rule = row(op.type).factors
    form = None if rule is None else _form(op, variables)
    if rule is None or form is None:
        return None
    try:
        return _by_form[form]
    except KeyError:
        found = derive(rule, op, variables)
    if len(_by_form) >= _MOST_FORMS:
        _by_form.clear()
    _by_form[_form(op, variables) or form] = found  # the rule may have read attributes that no op before it needed
    return found


def class_factors(op: Op, variables: Mapping[str, Var]) -> Factors | None:
    """For a cross entropy or its gradient op, the factors with one for the classes too."""
    return derive(with_split_classes, op, variables) if Trait.CROSS_ENTROPY in row(op.type).traits else None


def _form(op: Op, variables: Mapping[str, Var]) -> tuple[Any, ...] | None:
    """All that the op's factors depend on. None unless every operand is a declared dense tensor."""
    form: list[Any] = [op.type]
    for slots in (op.inputs, op.outputs):
        for slot, names in slots.items():
            form.append(slot)
            for name in names:
                var = variables.get(name)
                if var is not None and var.kind == _DENSE:
                    form.append(var.shape)
                elif name == NO_VARIABLE:
                    form.append(-1)
                else:
                    return None
        form.append(None)
    attrs = op.attrs
    for name in _attrs_that_matter.get(op.type, ()):
        form.append(attrs[name].value if name in attrs else None)
    return tuple(form)


def derive(rule: FactorRule, op: Op, variables: Mapping[str, Var]) -> Factors | None:
    try:
        forward = rule(_WatchedOperands(op, variables))
        return None if forward is None else _in_own_slots(forward, op, variables)
    except (*UNCOVERED, ValueError):
        return None


def _in_own_slots(forward: Factors, op: Op, variables: Mapping[str, Var]) -> Factors | None:
    """None where the declared shapes contradict the factors, as they do after a few of Paddle's inferences."""
    gradient = is_gradient(op.type)
    results = [slot for slot in op.inputs if slot.endswith(GRAD)] if gradient else list(op.outputs)
    slots: dict[str, tuple[Dims, ...]] = {}
    sizes: defaultdict[int, set[int]] = defaultdict(set)
    for slot, names in (*op.inputs.items(), *op.outputs.items()):
        entries = forward.slots.get(slot.removesuffix(GRAD))
        if entries is None or not names:
            continue
        fitted = []
        for name, dims in zip(names, entries, strict=True):
            if name == NO_VARIABLE:
                fitted.append(dims)
                continue
            shape = variables[name].shape
            fitted.append(_without_ones(dims, shape))
            for factor, size in zip(dims, shape):
                if factor is not None and (size != 1 or slot in results):  # a result does not broadcast
                    sizes[factor].add(size)
        slots[slot] = tuple(fitted)
    if not all(_can_be_equal(found) for factor, found in sizes.items() if factor not in forward.uneven):
        return None
    summed = [slot for slot in op.outputs if (slot.endswith(GRAD) if gradient else slot in forward.summed)]
    return Factors(slots, frozenset(summed), forward.uneven, forward.fusion)


def _without_ones(dims: Dims, shape: Shape) -> Dims:
    """Raises ValueError where the ranks differ."""
    if len(dims) <= 1 and shape == (1,):  # older files give scalars this shape
        return (None,)
    return tuple(None if size == 1 else factor for factor, size in zip(dims, shape, strict=True))


def _can_be_equal(sizes: set[int]) -> bool:
    """A size of 1 has lost its factor, so it does not go with an unknown size that keeps it."""
    return len(sizes if 1 in sizes else {size for size in sizes if size >= 0}) <= 1
