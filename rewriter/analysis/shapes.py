"""The shapes of a program's values, followed through its ops by the op table."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import count

from .. import ops as table
from ..ir import Op, Program, Shape
from ..ir.identity import gradients_in
from ..ir.program import once_per_program
from ..ir.variable import SymbolicShape, Unknown
from ..ops import Trait
from .dataflow import flow_of

_NO_RESULT = table.types_with(Trait.ORDERING, Trait.FEED)  # they leave their outputs as declared


class Shapes:
    """One walk over the ops. A size that the file leaves open becomes a number where its op's rule gives one.

    Any other becomes `batch` if that is given, and otherwise a named unknown, which its op's factors pass on.
    """

    def __init__(self, program: Program, batch: int | None = None) -> None:
        self.program, self.batch = program, batch
        self.declared = program.declared()
        self.vars = dict(self.declared)  # with their shapes as known so far
        self.refined: set[str] = set()  # those of which the walk has learnt something
        self._open = {name for name, var in self.declared.items() if -1 in var.shape}
        self._symbolic: dict[str, SymbolicShape] = {}
        self._numbers = count()
        if batch is not None:
            for var in map(self.declared.__getitem__, self._open):
                guess = 1 if var.persistable else batch
                self.vars[var.name] = var.replace(shape=tuple([guess if size < 0 else size for size in var.shape]))

    def follow(self, ops: Iterable[Op]) -> "Shapes":
        for op in ops:
            if op.blocks:
                self._enter(op)
            elif op.type not in _NO_RESULT:
                self._visit(op)
        return self

    def symbolic(self, name: str) -> SymbolicShape:
        """Equal for two variables only if they have one shape at every run."""
        if name in self._symbolic:
            return self._symbolic[name]
        shape = tuple(
            size if size >= 0 else Unknown(frozenset([f"n{next(self._numbers)}"])) for size in self.vars[name].shape
        )
        if len(flow_of(self.program).writers(name)) <= 1:  # one that holds several values may change its size
            self._symbolic[name] = shape
        return shape

    def results(self, op: Op) -> dict[str, Shape]:
        """By the op's rule, but a gradient has the shape of its value. Raises ValueError where inputs do not fit."""
        by_slot = {} if table.is_gradient(op.type) else table.output_shapes(op, self.vars) or {}
        shapes = {name: shape for slot, listed in by_slot.items() for name, shape in zip(op.outputs[slot], listed)}
        values = gradients_in(self.program)
        return shapes | {name: self.vars[values[name]].shape for name in op.writes if values.get(name) in self.refined}

    def _enter(self, op: Op) -> None:
        for block in op.blocks:
            self.follow(self.program.blocks[block].ops)

    def _visit(self, op: Op) -> None:
        if self._open.isdisjoint(op.writes):
            return
        # Without a batch size, the rules give no more than Paddle declared, but for a reshape and what follows it.
        if self.batch is not None or table.has(op, Trait.RESHAPES) or not self.refined.isdisjoint(op.reads):
            with suppress(ValueError):  # the shapes contradict each other, so they stay as they are
                for name, shape in (self.results(op) or self._same_elements(op)).items():
                    if name in self._open:
                        self._refine(name, shape)
        if self.batch is None:
            self._name_unknowns(op)

    def _refine(self, name: str, shape: Shape) -> None:
        var = self.vars[name]
        if self.batch is None:
            if len(flow_of(self.program).writers(name)) != 1:
                return
            shape = tuple(new if old < 0 else old for old, new in zip(var.shape, shape, strict=True))
        elif min(shape, default=0) < 0:
            return
        if shape != var.shape:
            self.vars[name] = var.replace(shape=shape)
            self.refined.add(name)

    def _same_elements(self, op: Op) -> dict[str, Shape]:
        """A reshape by tensors keeps the elements. Its last open size is taken to be what is left of them."""
        x, out = self.vars.get(op.input("X") or ""), self.vars.get(op.output("Out") or "")
        if self.batch is None or not table.has(op, Trait.RESHAPES) or x is None or out is None:
            return {}
        if -1 not in self.declared[out.name].shape or not out.elements():
            return {}
        last = max(dim for dim, size in enumerate(self.declared[out.name].shape) if size < 0)
        return {out.name: (*out.shape[:last], x.elements() * out.shape[last] // out.elements(), *out.shape[last + 1 :])}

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
    variables = {name: shapes.vars[name] for name in program.vars}
    return Program((replace(program.blocks[0], vars=variables), *program.blocks[1:]), program.extra)
