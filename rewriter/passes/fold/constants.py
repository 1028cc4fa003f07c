"""Replace the ops that work on constants alone by their results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ... import ops as table
from ...ir import FLOATS, Op, Var, build
from ...ir.edit import Edit
from ...ir.numbers import Array
from ...ir.tensor import LazyTensor, in_memory
from ...ir.variable import ITEM_BYTES, NO_IDENTITY
from ...ops import Trait
from ..base import MEGABYTE
from .values import DisputedError, NotComputedError, Values

_MOST_AT_ONCE = 128 * MEGABYTE  # of the tensors of one subgraph, which are all in memory while it is computed
_KEPT_IN_MEMORY = MEGABYTE // 16  # a larger result is computed again when it is written
_MOST_LISTED = 32  # elements of a result that an op spells out
_GROWTH, _LEAST_ALLOWANCE = 0.01, 1024  # by how much the weights may grow in all: a share of them, or bytes
_REASON = "it works on constants alone"


def fold_constants(edit: Edit) -> None:
    values = Values(edit.job)
    variables = values.uses.vars
    allowance = max(_GROWTH * sum(variables[name].nbytes() for name in values.weights), _LEAST_ALLOWANCE)
    left: dict[str, list[Op]] = defaultdict(list)
    for ops in _subgraphs(edit.job.main.ops, values):
        subgraph = _Subgraph(ops, values)
        if reason := subgraph.obstacle():
            left[reason].append(ops[-1])
            continue
        try:
            results = subgraph.results()
        except DisputedError:
            left["Paddle's versions or devices may differ on its ties, NaNs or very large integers"].append(ops[-1])
            continue
        except NotComputedError:
            left["meshpass cannot compute this form of it"].append(ops[-1])
            continue
        growth = subgraph.growth(results)
        if growth > allowance:
            left["its result would make the weights larger"].append(ops[-1])
        elif values.has_weights or not any(subgraph.is_stored(*result) for result in results.items()):
            allowance -= growth
            subgraph.replace(edit, results)
    for reason, ops in left.items():
        edit.note(f"{len(ops)} constant subgraph{'s' * (len(ops) > 1)} stayed, such as that of {ops[0]}: {reason}")


def _subgraphs(ops: Sequence[Op], values: Values) -> list[list[Op]]:
    """The ops that work on constants alone, in groups that share no weight and no result."""
    known: set[str] = set()
    constant = []
    for op in ops:
        reads_constants = op.reads and all(name in known or values.is_given(name) for name in op.reads)
        if reads_constants and values.is_computable(op) and not values.uses.must_stay(op):
            known.update(op.writes)
            constant.append(op)
    members, first_of = set(constant), dict[Op, Op]()
    groups: dict[Op, list[Op]] = defaultdict(list)
    for first in constant:
        pending = [] if first in first_of else [first]
        first_of.setdefault(first, first)
        while pending:
            op = pending.pop()
            for name in {*op.reads, *op.writes} & known | {*op.reads} & values.weights.keys():
                for other in (values.uses.writer(name), *values.uses.readers(name)):
                    if other is not None and other in members and other not in first_of:
                        first_of[other] = first
                        pending.append(other)
        groups[first_of[first]].append(first)
    return list(groups.values())


class _Subgraph:
    def __init__(self, ops: list[Op], values: Values) -> None:
        self._ops, self._values, self._uses = ops, values, values.uses
        inside = set(ops)
        self._names = dict.fromkeys(name for op in ops for name in (*op.reads, *table.values_written(op)))
        self._used_outside = {name for name in self._names if not inside.issuperset(self._uses.readers(name))}
        self._outputs = {
            name: op for op in ops for name in op.writes if not inside.issuperset(self._uses.readers(name))
        }
        computing = (op for op in ops if not table.has(op, Trait.CONSTANT))  # full_like takes only a weight's shape
        self._weights = {name for op in computing for name in table.values_read(op) if name in values.weights}

    def obstacle(self) -> str | None:
        if not self._used_outside.isdisjoint(self._weights):
            return "other ops share its weight"
        if sum(self._uses.vars[name].nbytes() for name in self._names) > _MOST_AT_ONCE:
            return f"its tensors take more than {_MOST_AT_ONCE // MEGABYTE} MB"
        return None

    def results(self) -> dict[str, Array]:
        found = self._values.compute(self._ops)
        if not all(name in found and found[name].size for name in self._outputs):
            raise NotComputedError
        return {name: found[name] for name in self._outputs}

    def is_stored(self, name: str, value: Array) -> bool:
        """Whether a result becomes a weight. Otherwise an op spells it out, where shapes and readers can see it."""
        dtype = self._uses.vars[name].dtype
        if dtype in FLOATS and (self._weights or not _fits_an_attribute(value)):
            return True
        return not (_is_uniform(value) or (value.size <= _MOST_LISTED and dtype in build.LISTED_DTYPES))

    def growth(self, results: dict[str, Array]) -> int:
        variables = self._uses.vars
        stored = [(name, value) for name, value in results.items() if self.is_stored(name, value)]
        new = sum(value.size * ITEM_BYTES[variables[name].dtype] for name, value in stored)
        return new - sum(variables[name].nbytes() for name in self._weights)

    def replace(self, edit: Edit, results: dict[str, Array]) -> None:
        for op in self._ops:
            edit.main.remove(op, _REASON)
        for name, value in results.items():
            op, var = self._outputs[name], self._uses.vars[name].replace(shape=value.shape, persistable=False)
            if not self.is_stored(name, value):
                edit.main.declare(var)
                edit.main.before(op, [_spelled_out(var, value, op.role)], "it gives the result of folded ops")
            elif any(table.has(reader, Trait.FETCH) for reader in self._uses.readers(name)):
                # Not every loader takes a weight as an output.
                weight = new_weight(edit, self._values, f"{name}.folded", var, self._lazy(var, value))
                edit.main.before(op, [build.assign(weight.name, name, op.role)], "it gives the result of folded ops")
            else:
                edit.main.declare(var.replace(persistable=True, is_parameter=self._values.marks_parameters))
                edit.tensors[name] = self._lazy(var, value)

    def _lazy(self, var: Var, value: Array) -> LazyTensor:
        assert var.dtype is not None
        if value.nbytes <= _KEPT_IN_MEMORY:
            return in_memory(value.copy(), var.dtype)

        def pieces() -> Iterator[Array]:
            yield self.results()[var.name].ravel()

        return LazyTensor(var.dtype, value.shape, pieces)


def new_weight(edit: Edit, values: Values, hint: str, like: Var, tensor: LazyTensor) -> Var:
    """It has no mark of a pass, since it is the model's own and needs no startup."""
    settings = {"persistable": True, "attrs": {}, "identity": NO_IDENTITY, "is_parameter": values.marks_parameters}
    var = edit.main.temporary(hint, like, 0, shape=tensor.shape, **settings)
    edit.tensors[var.name] = tensor
    return var


def _fits_an_attribute(value: Array) -> bool:
    return bool((abs(value[np.isfinite(value)]) <= np.finfo(np.float32).max).all())


def _is_uniform(value: Array) -> bool:
    return value.dtype.kind != "c" and bool((value == value.flat[0]).all())


def _spelled_out(var: Var, value: Array, role: int) -> Op:
    numbers = (value.astype(int) if value.dtype.kind == "b" else value).ravel()
    if _is_uniform(value):
        return build.fill(var, numbers[0].item(), role)
    return build.fill_listed(var, tuple(numbers.tolist()), role)
