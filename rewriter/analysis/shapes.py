"""The shapes of a program's values, followed through its ops by the op table."""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import count
from typing import TypeVar

from .. import ops as table
from ..ir import DType, Op, Program, Shape
from ..ir.attrs import PREDICATED
from ..ir.identity import gradients_in
from ..ir.program import once_per_program
from ..ir.variable import SymbolicShape, Unknown
from ..ops import Numbers, Trait
from .dataflow import flow_of
from .liveness import with_inner_ops

W = TypeVar("W", bound="Walk")
_INTEGERS = frozenset({DType.INT32, DType.INT64})
_NO_RESULT = table.types_with(Trait.ORDERING, Trait.FEED)  # they leave their outputs as declared


class Walk(ABC):
    """One walk over the ops. It follows the elements of small tensors too, since a traced model computes its sizes.

    A subclass says what it makes of each op's shapes.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.declared = program.declared()
        self.vars = dict(self.declared)  # with their shapes as known so far
        self.numbers: dict[str, Numbers] = {}

    def follow(self: W, ops: Iterable[Op]) -> W:
        sizing, numbers = self._sizing_ops, self.numbers.keys()
        for op in ops:
            if op.blocks:
                self._enter(op)
            elif op.type not in _NO_RESULT:
                self._visit(op)
                if op in sizing:
                    self._compute_numbers(op)
                elif numbers and not numbers.isdisjoint(op.writes):
                    self._forget(op.writes)
        return self

    @abstractmethod
    def _visit(self, op: Op) -> None:
        """Works out the shapes of the results of an op that has no block."""

    @cached_property
    def _sizing_ops(self) -> set[Op]:
        """Those whose results may become sizes. Most small tensors are an optimizer's, and are not worth following."""
        wanted = {name for name, var in self.declared.items() if var.dtype in _INTEGERS}
        found = set()
        for op in reversed(ops_in_order(self.program)):
            if op.type in table.TAKE_FLOATS_AS_SIZES:
                wanted.update(op.reads)
            elif op.type in table.COMPUTE_NUMBERS and not wanted.isdisjoint(op.writes):
                wanted.update(op.reads)
                found.add(op)
        return found

    def _compute_numbers(self, op: Op) -> None:
        found = table.output_numbers(op, self.vars, self.numbers)
        self._forget(op.writes)
        self.numbers.update(found)

    def _forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.numbers.pop(name, None)

    def _enter(self, op: Op) -> None:
        """A block may run any number of times, so what it overwrites is known neither in it nor after it."""
        written = self._written_within(op)
        overwritten = [name for name in written if self._writers[name] > 1 or self._is_stored(name)]
        self._forget(overwritten)
        for block in op.blocks:
            self.follow(self.program.blocks[block].ops)
        self._forget(overwritten)

    def _is_stored(self, name: str) -> bool:
        return name in self.declared and (self.declared[name].persistable or self.declared[name].is_feed)

    def _written_within(self, op: Op) -> set[str]:
        return {name for inner in with_inner_ops(self.program, [op]) if not inner.blocks for name in inner.writes}

    @cached_property
    def _writers(self) -> Counter[str]:
        return Counter([name for op in self.program.all_ops() if not op.blocks for name in op.writes])


def ops_in_order(program: Program, ops: Iterable[Op] | None = None) -> list[Op]:
    """A sub-block's ops follow the op that runs it.

    The blocks that predicates become are left out, so that a job measures the same before and after it is written.
    """
    found = []
    for op in program.ops if ops is None else ops:
        if not op.blocks or PREDICATED not in op.attrs:
            found.append(op)
        for inner in op.blocks:
            found += ops_in_order(program, program.blocks[inner].ops)
    return found


@lru_cache(maxsize=4096)
def is_open(shape: Shape) -> bool:
    return min(shape, default=0) < 0


def named(op: Op, by_slot: Mapping[str, list[Shape]] | None) -> dict[str, Shape]:
    """What a rule gave for the op's output slots, by variable."""
    return {name: shape for slot, listed in (by_slot or {}).items() for name, shape in zip(op.outputs[slot], listed)}


def covering(first: Shape, second: Shape) -> Shape:
    """The sizes on which both shapes agree, and -1 for the others."""
    if len(first) != len(second):
        return (-1,) * len(first)
    return tuple(a if a == b else -1 for a, b in zip(first, second))


class Shapes(Walk):
    """The shapes that hold at any batch size.

    An open size becomes a number where its op's rule gives one, and otherwise a named unknown, which factors pass on.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.refined: set[str] = set()  # the variables of which the walk has learnt something
        self._open = {name for name, var in self.declared.items() if -1 in var.shape}
        self._symbolic: dict[str, SymbolicShape] = {}
        self._unknowns = count()
        self._measured: dict[str, SymbolicShape] = {}  # the elements of tensors that hold sizes of other tensors

    def symbolic(self, name: str) -> SymbolicShape:
        """Equal for two variables only if they have one shape at every run."""
        if name in self._symbolic:
            return self._symbolic[name]
        shape = tuple(
            size if size >= 0 else Unknown(frozenset([f"n{next(self._unknowns)}"])) for size in self.vars[name].shape
        )
        if len(flow_of(self.program).writers(name)) <= 1:  # one that holds several values may change its size
            self._symbolic[name] = shape
        return shape

    @cached_property
    def _sizing_ops(self) -> set[Op]:
        return super()._sizing_ops if any(map(_lists_sizes, self.program.ops)) else set()

    def _compute_numbers(self, op: Op) -> None:
        super()._compute_numbers(op)
        if len(op.reads) != 1 or not self.vars.keys() >= {*op.reads, *op.writes}:
            return
        (source,) = op.reads
        if table.has(op, Trait.MEASURES):
            sizes = self.symbolic(source)
            found = {name: sizes for name in op.writes if self.vars[name].shape == (len(sizes),)}
        elif op.type in table.MOVE_NUMBERS and (sizes := self._measured.get(source, ())):
            positions = table.output_numbers(op, self.vars, {source: tuple(range(len(sizes)))})
            found = {name: tuple(sizes[int(i)] for i in each if i is not None) for name, each in positions.items()}
        else:
            return
        for name, sizes in found.items():
            if self.vars[name].dtype in _INTEGERS and len(flow_of(self.program).writers(name)) == 1:
                self._measured[name] = sizes

    def _listed_sizes(self, op: Op) -> list[int | Unknown | None]:
        """The entries of a reshape's list of tensors, or None for those that are not known."""
        names = op.inputs.get(table.row(op.type).size_list or "", ()) if table.has(op, Trait.RESHAPES) else ()
        numbers = [self.numbers.get(name, (None,))[0] for name in names]
        return [self._measured.get(name, (None,))[0] if n is None else int(n) for name, n in zip(names, numbers)]

    def _with_the_rest(self, op: Op) -> dict[str, Shape]:
        """The -1 of x.reshape([x.shape[0], -1, 64]) is known, because the open size cancels."""
        entries = self._listed_sizes(op)
        if entries.count(-1) != 1 or None in entries or 0 in entries or op.inputs.get("Shape"):
            return {}
        source = self.symbolic(op.inputs["X"][0])
        had, kept = ([size for size in sizes if isinstance(size, Unknown)] for sizes in (source, entries))
        # Adding a mask joins its batch size to that of the model's input, which is what the list measured.
        if len(had) != len(kept) or not all(new.names <= old.names for old, new in zip(had, kept)):
            return {}
        whole, given = (math.prod(size for size in sizes if isinstance(size, int)) for sizes in (source, entries))
        shape = (whole // -given if size == -1 else size if isinstance(size, int) else -1 for size in entries)
        return {} if whole % given else {op.outputs["Out"][0]: tuple(shape)}

    def _visit(self, op: Op) -> None:
        if self._open.isdisjoint(op.writes):
            return
        # The rules give no more than Paddle declared, but for these ops and what follows them.
        if table.has(op, Trait.RESHAPES) or _lists_sizes(op) or not self.refined.isdisjoint(op.reads):
            with suppress(ValueError):  # the shapes contradict each other, so they stay as they are
                for name, shape in self._results(op).items():
                    if name in self._open:
                        self._refine(name, shape)
        self._name_unknowns(op)
        if not table.is_gradient(op.type) and (entries := self._listed_sizes(op)):
            self._name_as_listed(op.outputs["Out"][0], entries)

    def _name_as_listed(self, name: str, entries: list[int | Unknown | None]) -> None:
        if len(own := self.symbolic(name)) == len(entries) and name in self._symbolic:
            self._symbolic[name] = tuple(
                entry if isinstance(entry, Unknown) and isinstance(size, Unknown) else size
                for entry, size in zip(entries, own)
            )

    def _results(self, op: Op) -> dict[str, Shape]:
        """By the op's rule, but a gradient has the shape of its value."""
        # Partitioning shards the sizes that this walk gives, and can change those in a list but not in other tensors.
        numbers = self.numbers if _lists_sizes(op) else None
        shapes = {} if table.is_gradient(op.type) else named(op, table.output_shapes(op, self.vars, numbers))
        shapes |= {} if table.is_gradient(op.type) else self._with_the_rest(op)
        values = gradients_in(self.program)
        return shapes | {name: self.vars[values[name]].shape for name in op.writes if values.get(name) in self.refined}

    def _refine(self, name: str, shape: Shape) -> None:
        var = self.vars[name]
        if len(flow_of(self.program).writers(name)) != 1:
            return
        shape = tuple(new if old < 0 else old for old, new in zip(var.shape, shape, strict=True))
        if shape != var.shape:
            self.vars[name] = var.replace(shape=shape)
            self.refined.add(name)

    def _name_unknowns(self, op: Op) -> None:
        factors = None if table.is_gradient(op.type) else table.factors(op, self.vars)
        if factors is None:
            return
        joined: defaultdict[int | None, frozenset[str]] = defaultdict(frozenset)
        for slot, names in op.inputs.items():
            for name, dims in zip(names, factors.slots.get(slot, ())):
                for factor, size in zip(dims, self.symbolic(name)):
                    if factor is not None and factor not in factors.uneven:
                        joined[factor] |= size.names if isinstance(size, Unknown) else {str(size)}
        for slot, names in op.outputs.items():
            for name, dims in zip(names, factors.slots.get(slot, ())):
                was_read = name in self._symbolic
                own = zip(dims, self.symbolic(name))
                if not was_read and name in self._symbolic:
                    self._symbolic[name] = tuple(
                        Unknown(joined[factor]) if isinstance(size, Unknown) and factor in joined else size
                        for factor, size in own
                    )


def _lists_sizes(op: Op) -> bool:
    return bool(op.inputs.get(table.row(op.type).size_list or ""))


def with_known_sizes(program: Program) -> Program:
    """Paddle declares the heads of reshape([0, 0, -1, 64]) as -1, and all that follows too. Fill such sizes in.

    Only a dimension of known size can be sharded, so these would keep attention whole.
    """
    return _refined(program) or program


@once_per_program
def _refined(program: Program) -> Program | None:
    shapes = Shapes(program).follow(op for op in program.ops if not op.blocks)
    if not shapes.refined:
        return None
    return program.with_top(vars={name: shapes.vars[name] for name in program.vars})
