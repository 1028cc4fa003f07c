"""One program for all ranks, and each rank's share of it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain, compress, filterfalse

from meshpass.ir import Guard, Op, Program, Var
from meshpass.ir.mesh import Guards
from meshpass.lower.gates import Folder


class Spread:
    """`program` is flat: its ops carry their guards and gates. `holders` names the state that few ranks keep."""

    def __init__(self, program: Program, holders: Mapping[str, Guard] | None = None) -> None:
        self.program, holders = program, holders or {}
        self._guards = [op.place.guard for op in program.ops]
        self._used_by: defaultdict[Guard, list[str]] = defaultdict(list)
        for op in compress(program.ops, self._guards):
            assert op.place.guard is not None
            self._used_by[op.place.guard] += op.reads + op.writes
        for name, holder in holders.items():
            self._used_by[holder].append(name)
        self.optional = _optional(program, set[str]().union(*self._used_by.values()), holders)
        self._varying = [op for op in program.ops if op.place.varies]
        self._bound: dict[tuple[Op, int], Op] = {}

    def guards(self, rank: int) -> Guards:
        return frozenset([None, *(guard for guard in self._used_by if guard.admits(rank))])

    def own(self, guards: Guards) -> dict[str, None]:
        """The optional variables that a rank has."""
        used = chain.from_iterable(self._used_by[guard] for guard in guards if guard is not None)
        return dict.fromkeys(filter(self.optional.__contains__, used))

    def absent(self, guards: Guards) -> list[str]:
        """The variables that a rank lacks."""
        return list(filterfalse(self.own(guards).__contains__, self.optional))

    def of(self, rank: int) -> Program:
        """The rank's plain program."""
        program, guards = self.program, self.guards(rank)
        if self._used_by:
            variables = program.vars.copy()
            for name in self.absent(guards):
                del variables[name]
            ops = tuple(compress(program.ops, map(guards.__contains__, self._guards)))
            top = replace(
                program.blocks[0], vars=self._stand_ins | variables if self._stand_ins else variables, ops=ops
            )
            program = Program((top, *program.blocks[1:]), program.extra)
        program = self._folder.fold(program, guards)
        if not self._varying:
            return program
        bound = {op: self._bind(op, rank) for op in self._varying}
        blocks = (replace(block, ops=tuple(map(bound.get, block.ops, block.ops))) for block in program.blocks)
        return Program(tuple(blocks), program.extra)

    @cached_property
    def _folder(self) -> Folder:
        return Folder(self.program)

    @cached_property
    def _stand_ins(self) -> dict[str, Var]:
        """op_role_var goes on naming a parameter on the ranks that lack it, so they declare it, as a temporary."""
        naming = [op for op in self.program.ops if "op_role_var" in op.attrs and op.place.guard is None]
        named = set[str]().union(*[op.attrs["op_role_var"].value for op in naming])
        variables = (self.program.vars[name] for name in sorted(filter(self.optional.__contains__, named)))
        return {var.name: var.replace(persistable=False, is_parameter=False) for var in variables}

    def _bind(self, op: Op, rank: int) -> Op:
        assert op.place.varies is not None
        span, choices = op.place.varies
        key = op, span.position(rank)
        if key not in self._bound:
            self._bound[key] = op.with_attrs({attr.name: attr for attr in choices[key[1]]})
        return self._bound[key]


def _optional(program: Program, guarded: set[str], holders: Mapping[str, Guard]) -> dict[str, None]:
    """The variables that not every rank has, in their order."""
    if not guarded:
        return {}
    guarded.difference_update(*[op.reads + op.writes for op in program.all_ops() if op.place.guard is None])
    names = filter(guarded.__contains__, program.vars)
    return dict.fromkeys([name for name in names if name in holders or not program.vars[name].persistable])
