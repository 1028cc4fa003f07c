"""Batches of edits, anchored on ops and applied in one sweep."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from .attrs import CHANGES, PASS, REASON, Attr, make_attr
from .blocks import without_unused_blocks
from .build import fill
from .job import Job
from .op import EVERYWHERE, Op, Origin, Placement, Role, placement
from .program import Block, Program
from .variable import Identity, Var

if TYPE_CHECKING:
    from .tensor import LazyTensor

Predicates = tuple[str, ...]


@lru_cache(maxsize=1024)
def _marks(pass_name: str, reason: str) -> dict[str, Attr]:
    return {PASS: make_attr(PASS, pass_name), REASON: make_attr(REASON, reason)}


@lru_cache(maxsize=1024)
def _changes(earlier: tuple[str, ...], pass_name: str, reason: str) -> dict[str, Attr]:
    return {CHANGES: make_attr(CHANGES, tuple(dict.fromkeys([*earlier, f"{pass_name}: {reason}"])))}


class Names:
    """The one authority for fresh names. It knows every block of both programs."""

    def __init__(self, main: Program, startup: Program) -> None:
        self._main, self._startup = main.vars, startup.vars  # too large to copy for each pass
        self._taken = set[str]().union(*(block.vars for block in main.blocks[1:] + startup.blocks[1:]))
        self._tried: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._taken or name in self._main or name in self._startup:
            self._tried[hint] = self._tried.get(hint, 0) + 1
            name = f"{hint}.{self._tried[hint]}"
        self._taken.add(name)
        return name


class ProgramEdit:
    """Edits of one program. Anchors are its ops as they were before the batch.

    An op inserted beside an anchor runs under the anchor's conditions, unless `predicates` says otherwise.
    """

    def __init__(self, program: Program, pass_name: str, names: Names) -> None:
        self.program = program
        self.pass_name = pass_name
        self.removed: dict[Op, Origin] = {}
        self._names = names
        self._before: defaultdict[Op, list[Op]] = defaultdict(list)
        self._after: defaultdict[Op, list[Op]] = defaultdict(list)
        self._appended: list[Op] = []
        self._changed: dict[Op, Op] = {}
        self._moved: set[Op] = set()
        self._vars = [block.vars.copy() for block in program.blocks]
        self._declared = False

    @property
    def vars(self) -> dict[str, Var]:
        """The top block's variables, with this batch's declarations."""
        return self._vars[0]

    def before(self, anchor: Op, ops: Iterable[Op], reason: str, predicates: Predicates | None = None) -> None:
        self._before[anchor] += self.signed(ops, reason, anchor.place, predicates)

    def after(
        self, anchor: Op, ops: Iterable[Op], reason: str, predicates: Predicates | None = None, *, first: bool = False
    ) -> None:
        """With `first`, ahead of what this batch has already put after the anchor."""
        at = 0 if first else len(self._after[anchor])
        self._after[anchor][at:at] = self.signed(ops, reason, anchor.place, predicates)

    def append(self, ops: Iterable[Op], reason: str) -> None:
        self._appended += self.signed(ops, reason)

    def remove(self, op: Op, reason: str) -> None:
        self.removed[op] = Origin(self.pass_name, reason)

    def current(self, op: Op) -> Op:
        """The op with this batch's changes so far."""
        return self._changed.get(op, op)

    def change(self, op: Op, new: Op, reason: str | None) -> None:
        """Put `new` in the place of `op`. Bookkeeping that a reader need not see has no reason."""
        self._changed[op] = new if reason is None else self.explained(new, reason)

    def explained(self, op: Op, reason: str) -> Op:
        """A changed op, with the pass and the reason that a diff gives for it."""
        return op if PASS in op.attrs else op.marked(_changes(op.attr(CHANGES, ()), self.pass_name, reason))

    def place(self, op: Op, **changes: Any) -> None:
        self._changed[op] = self._changed.get(op, op).placed(**changes)

    def move(self, op: Op, anchor: Op, *, after: bool = False) -> None:
        self._moved.add(op)
        (self._after if after else self._before)[anchor].append(op)

    def declare(self, var: Var, block: int = 0) -> None:
        """Add a variable, or replace the one of that name."""
        self._vars[block][var.name] = var
        self._declared = True

    def undeclare(self, names: set[str]) -> None:
        """Remove variables, from every block."""
        self._vars = [{name: var for name, var in declared.items() if name not in names} for declared in self._vars]
        self._declared |= bool(names)

    def temporary(self, hint: str, like: Var, block: int = 0, **changes: Any) -> Var:
        """Declare a variable with a fresh name, and the type, identity and layout of `like` but for `changes`."""
        var = Var(self._names.fresh(hint), like.dtype, like.shape)
        var.kind, var.lod_level, var.layout = like.kind, like.lod_level, like.layout
        var.attrs[PASS] = _marks(self.pass_name, "")[PASS]
        var.identity = Identity(like.identity.stands_for, like.identity.gradient_of)
        for name, value in changes.items():
            setattr(var, name, value)
        self.declare(var, block)
        return var

    def signed(
        self, ops: Iterable[Op], reason: str, beside: Placement = EVERYWHERE, predicates: Predicates | None = None
    ) -> list[Op]:
        """New ops as they stand beside an op with this placement."""
        marks, predicates = _marks(self.pass_name, reason), beside.predicates if predicates is None else predicates
        signed = []
        for op in ops:
            new = op.marked(marks)
            new.attrs.pop(CHANGES, None)
            new.source = None
            if op.place.predicates != predicates or op.place.op_range != beside.op_range:
                new.place = placement(op.place, predicates=predicates, op_range=beside.op_range)
            signed.append(new)
        return signed

    def __bool__(self) -> bool:
        return bool(self._before or self._after or self._appended or self._changed or self.removed or self._declared)

    def apply(self) -> Program:
        if not self:
            return self.program
        sequences = [self._sweep(block.ops) for block in self.program.blocks]
        sequences[0] += self._appended
        orphans = self._orphans(sequences)
        blocks: list[Block] = []
        for block, ops, variables in zip(self.program.blocks, sequences, self._vars):
            if orphans:
                variables = variables.copy()
                for name in filter(variables.__contains__, orphans):
                    if not (variables[name].persistable or variables[name].is_feed):
                        del variables[name]
            blocks.append(dataclasses.replace(block, vars=variables, ops=tuple(ops)))
        program = Program(tuple(blocks), self.program.extra)
        return without_unused_blocks(program) if any(op.blocks for op in self.removed) else program

    def _sweep(self, ops: Sequence[Op]) -> list[Op]:
        before, after, gone = self._before, self._after, self._moved | self.removed.keys()
        result: list[Op] = []
        for op in ops:
            if op in before:
                result += before[op]
            if op not in gone:
                result.append(op)
            if op in after:
                result += after[op]
        return list(map(self._changed.get, result, result))

    def _orphans(self, sequences: list[list[Op]]) -> set[str]:
        """Variables that this batch left without any op."""
        names = {name for op in self.removed for name in op.reads + op.writes}
        names.update(*[op.writes for op, new in self._changed.items() if new.writes != op.writes])
        for operands in (attrgetter("writes"), attrgetter("reads")):
            if names:
                names.difference_update(*map(operands, chain.from_iterable(sequences)))
        return names


class Edit:
    """What a pass returns: edits of main and startup together. The job itself is never touched.

    Only the members that docs/python.md lists are for passes outside this package.
    """

    def __init__(self, job: Job, pass_name: str) -> None:
        names = Names(job.main, job.startup)
        self.job = job
        self.plan = job.plan  # a pass replaces it with what it has decided
        self.main = ProgramEdit(job.main, pass_name, names)
        self.startup = ProgramEdit(job.startup, pass_name, names)
        self.tensors: dict[str, LazyTensor] = {}  # new values for stored variables
        self._notes: list[str] = []
        self._warnings: list[str] = []

    def note(self, text: str) -> None:
        """Tell the user something about this rewrite."""
        self._notes.append(f"{self.main.pass_name}: {text}")

    def warn(self, text: str) -> None:
        """Tell the user that the job may not train as the serial program does. A warning is also a note."""
        self.note(text)
        self._warnings.append(self._notes[-1])

    def on_behalf_of(self, pass_name: str) -> None:
        """Sign the edits from here on with another pass's name."""
        self.main.pass_name = self.startup.pass_name = pass_name

    def state(self, hint: str, like: Var, value: float, reason: str, *, on_cpu: bool = False, **changes: Any) -> Var:
        """Declare a persistable variable in both programs, and have startup fill it with `value`."""
        var = self.main.temporary(hint, like, persistable=True, **changes)
        self.startup.declare(var)
        self.startup.append([fill(var, value, Role.FORWARD, on_cpu=on_cpu)], reason)
        return var

    def apply(self) -> Job:
        removed = {op.source or op: origin for op, origin in (self.main.removed | self.startup.removed).items()}
        return dataclasses.replace(
            self.job,
            main=self.main.apply(),
            startup=self.startup.apply(),
            notes=tuple(dict.fromkeys([*self.job.notes, *self._notes])),
            warnings=tuple(dict.fromkeys([*self.job.warnings, *self._warnings])),
            removed=self.job.removed | removed,
            plan=self.plan,
            weights=self.job.weights and self.job.weights.with_tensors(self.tensors),
            edited=self.job.edited or bool(self.main),
        )
