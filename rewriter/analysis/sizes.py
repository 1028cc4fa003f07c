"""The size of every tensor at one batch size: exact, an upper bound, or not known."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import filterfalse
from typing import NamedTuple

from .. import ops as table
from ..errors import MeshpassError
from ..ir import Op, Program, Shape, Var, VarKind
from ..ir.attrs import EXPECTED_SHAPES
from ..ops import Numbers, Trait
from .shapes import Walk, covering, is_open, named

USUAL_SIZE = 64  # stands for a size that is not known, to choose where to cut. The best cuts hardly depend on it


class UnknownSize(NamedTuple):
    """A tensor whose size cannot be known, and not because an earlier one's cannot."""

    name: str
    shape: Shape
    writer: Op | None  # None for what comes from outside the program

    def __str__(self) -> str:
        return f"{self.name} {list(self.shape)}"

    def way_out(self) -> str:
        if self.writer is None:
            return "Only a feed's first size is the batch. Fix the others with -p set-shape"
        cause = "takes it from values of the run" if table.is_known(self.writer.type) else "is not in the op table"
        return f"Its writer, {self.writer.type}, {cause}. Export the model with a fixed shape for it"


def require_known(unknown: list[UnknownSize], needed_by: str) -> None:
    if unknown:
        raise MeshpassError(
            f"{needed_by} needs the size of {unknown[0]}, which cannot be known. {unknown[0].way_out()}"
        )


def open_batch_feeds(program: Program) -> list[str]:
    """The inputs whose first size the file leaves open. That size is the batch, and no other is."""
    inputs = table.types_with(Trait.INPUT)
    names = {name for name, var in program.vars.items() if var.shape[:1] == (-1,) and not var.persistable}
    if not names:
        return []
    names.difference_update(*[op.writes for op in program.all_ops() if op.type not in inputs])
    variables = map(program.vars.__getitem__, names)
    names = {var.name for var in variables if var.is_feed or var.identity.gradient_of is None}
    return [name for op in program.all_ops() if not names.isdisjoint(op.reads) for name in op.reads if name in names]


class Sizes(Walk):
    """`vars` and `numbers` hold what is the same at every run, and -1 or None for the rest.

    Where that depends on the data, the same rules run again on upper bounds.
    """

    def __init__(self, program: Program, batch: int) -> None:
        super().__init__(program)
        self._open = {name for name, var in self.declared.items() if is_open(var.shape)}
        self._batch = batch
        self.feeds = open_batch_feeds(program)
        self.takes_batch = bool(self.feeds) or any(EXPECTED_SHAPES in op.attrs for op in program.ops)
        self._written = set(self.feeds)
        for var in map(self.declared.__getitem__, self._written):
            self.vars[var.name] = var.replace(shape=(batch, *var.shape[1:]))
        self._bounds: dict[str, Var] = {}
        self._number_bounds: dict[str, Numbers] = {}
        self._earlier: dict[str, list[Var]] = {}  # the other shapes that a variable has held
        self._unknown: dict[str, UnknownSize] = {}

    def follow(self, ops: Iterable[Op]) -> "Sizes":
        return super().follow(ops) if self._open else self

    def largest(self) -> dict[str, Var]:
        """Each variable with the largest shape that it can hold. A size that cannot be known is -1."""
        found = self.vars | self._bounds
        for name, earlier in self._earlier.items():
            found[name] = max((found[name], *earlier), key=lambda var: (is_open(var.shape), var.elements()))
        return found

    def unknown(self, used: Iterable[str]) -> list[UnknownSize]:
        """The causes of open sizes, if any of these variables has one: inputs first, then in the order of the ops."""
        largest = self.largest()
        still_open = {name for name in self._open if is_open(largest[name].shape) and 0 not in largest[name].shape}
        names = dict.fromkeys(filter(still_open.__contains__, used if still_open else ()))
        inputs = [
            UnknownSize(n, self.declared[n].shape, None) for n in names if n not in self._written or n in self.feeds
        ]
        causes = [*inputs, *(cause for name, cause in self._unknown.items() if name in names)]
        return causes or [UnknownSize(name, largest[name].shape, self._writer(name)) for name in names][:1]

    def _writer(self, name: str) -> Op | None:
        return next((op for op in self.program.all_ops() if name in op.writes), None)

    def _visit(self, op: Op) -> None:
        if not self._open.isdisjoint(op.writes) and not table.has(op, Trait.INPUT):
            self._write(op, [name for name in op.writes if name in self._open])

    def _write(self, op: Op, names: list[str]) -> None:
        exact = self._shapes(op, names, self.vars, self.numbers)
        still_open = [name for name in names if -1 in exact[name]]
        bounds = self._upper_bounds(op, still_open) if still_open else {}
        for name, shape in exact.items():
            if name in self._written:
                self._earlier.setdefault(name, []).append(self._bounds.pop(name, self.vars[name]))
            self._written.add(name)
            self.vars[name] = var = self.declared[name].replace(shape=shape)
            if name in bounds and bounds[name] != shape:
                self._bounds[name] = var.replace(shape=bounds[name])
        for name in still_open:
            if -1 in bounds[name] and not any(map(self._is_unknown, op.reads)):
                self._unknown.setdefault(name, UnknownSize(name, self.declared[name].shape, op))

    def _is_unknown(self, name: str) -> bool:
        return name in self._open and is_open(self._bounds.get(name, self.vars[name]).shape)

    def _shapes(
        self, op: Op, names: list[str], variables: Mapping[str, Var], numbers: Mapping[str, Numbers]
    ) -> dict[str, Shape]:
        """By the op's rule. Failing that, a gradient or a copy of a value has its sizes, whichever op writes it."""
        if EXPECTED_SHAPES in op.attrs and len(shapes := op.attr(EXPECTED_SHAPES)) == 2 * len(
            self.vars[names[0]].shape
        ):
            pairs = zip(shapes, shapes[len(shapes) // 2 :])  # at a batch of 1 and of 2
            return {names[0]: tuple(-1 if one < 0 else one + (two - one) * (self._batch - 1) for one, two in pairs)}
        is_gradient = table.is_gradient(op.type)
        alike = {name: self._like_its_value(name, variables) for name in names} if is_gradient else {}
        if alike and not any(-1 in shape for shape in alike.values()):
            return alike
        made = {}
        with suppress(ValueError):  # the shapes contradict each other
            by_slot = (
                table.gradient_shapes(op, variables) if is_gradient else table.output_shapes(op, variables, numbers)
            )
            made = named(op, by_slot)
        for name in names:
            if name not in made or -1 in made[name]:
                shape = self._like_its_value(name, variables)
                made[name] = _filled(made.get(name, shape), shape)
            if is_gradient and -1 in made[name]:
                made[name] = _filled(made[name], _by_factors(op, name, variables))
        # Workspaces are not counted.
        for slot in filter(table.MAY_BE_EMPTY.__contains__, op.outputs):
            made.update((name, (0,)) for name in op.outputs[slot] if -1 in made.get(name, ()))
        return {name: made[name] for name in names}

    def _like_its_value(self, name: str, variables: Mapping[str, Var]) -> Shape:
        var = self.declared[name]
        value = var.identity.gradient_of or var.identity.stands_for
        if value is None or value == name or value not in variables:
            return tuple([max(size, -1) for size in var.shape])
        return _filled(var.shape, variables[value].shape)

    def _upper_bounds(self, op: Op, names: list[str]) -> dict[str, Shape]:
        variables = ChainMap(self._bounds, self.vars)
        shapes = self._shapes(op, names, variables, self._numbers_with_bounds(op))
        largest = {}
        with suppress(ValueError):
            largest = named(op, table.largest_shapes(op, variables))
        return {name: _filled(shape, largest.get(name, shape)) for name, shape in shapes.items()}

    def _numbers_with_bounds(self, op: Op) -> Mapping[str, Numbers]:
        usable = self._number_bounds.keys() & table.rising_inputs(op)
        return ChainMap({name: self._number_bounds[name] for name in usable}, self.numbers)

    def _compute_numbers(self, op: Op) -> None:
        bounds: dict[str, Numbers] = {}
        if not (self._bounds.keys().isdisjoint(op.reads) and self._number_bounds.keys().isdisjoint(op.reads)):
            bounds = table.output_numbers(op, ChainMap(self._bounds, self.vars), self._numbers_with_bounds(op))
        super()._compute_numbers(op)
        for name, numbers in bounds.items():
            # A negative number bounds no size: it may be a count that was multiplied by -1.
            pairs = zip(self.numbers.get(name, (None,) * len(numbers)), numbers)
            self._number_bounds[name] = tuple(
                exact if exact is not None or bound is None or bound < 0 else bound for exact, bound in pairs
            )

    def _forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.numbers.pop(name, None)
            self._number_bounds.pop(name, None)

    def _enter(self, op: Op) -> None:
        """After a block, a variable has the shape that it had before or the one that the block gave it."""
        carried = sorted(self._written.intersection(self._written_within(op)))
        while True:
            before = [(self.vars[name], self._bounds.get(name, self.vars[name])) for name in carried]
            super()._enter(op)
            widened = [self._merge(op, *held) for held in before]
            if not any(widened) or not table.has(op, Trait.LOOP):
                break
        if unwritten := list(filterfalse(self._written.__contains__, filter(self._open.__contains__, op.writes))):
            self._write(op, unwritten)

    def _merge(self, op: Op, exact: Var, bound: Var) -> bool:
        """Returns whether less is known of the variable than before the block."""
        name, now = exact.name, self._bounds.pop(exact.name, self.vars[exact.name]).shape
        self.vars[name] = exact.replace(shape=covering(exact.shape, self.vars[name].shape))
        # What a loop makes larger once, it may make larger at each turn.
        may_grow = table.has(op, Trait.LOOP) and exact.kind == VarKind.DENSE
        most = tuple(-1 if min(a, b) < 0 or (may_grow and b > a) else max(a, b) for a, b in zip(bound.shape, now))
        if most != self.vars[name].shape:
            self._bounds[name] = exact.replace(shape=most)
        if -1 in most and -1 not in bound.shape:
            self._unknown.setdefault(name, UnknownSize(name, most, op))
        return (self.vars[name].shape, most.count(-1)) != (exact.shape, bound.shape.count(-1))


def _by_factors(op: Op, result: str, variables: Mapping[str, Var]) -> Shape:
    """For a gradient op that does not read the value, such as tanh's: the inputs' sizes along the same factors."""
    factors = table.factors(op, variables)
    if factors is None:
        return ()
    sizes: dict[int | None, int] = {}
    for slot, names in op.inputs.items():
        for name, dims in zip(names, factors.slots.get(slot, ())):
            if name in variables:
                sizes.update(pair for pair in zip(dims, variables[name].shape) if pair[1] >= 0)
    slot, names = next(entry for entry in op.outputs.items() if result in entry[1])
    dims = factors.slots[slot][names.index(result)] if slot in factors.slots else ()
    return tuple(-1 if factor is None or factor in factors.uneven else sizes.get(factor, -1) for factor in dims)


def _filled(shape: Shape, source: Shape) -> Shape:
    """With its open sizes taken from another shape."""
    if len(shape) != len(source):
        source = (-1,) * len(shape)
    return tuple([size if size >= 0 else max(other, -1) for size, other in zip(shape, source)])
