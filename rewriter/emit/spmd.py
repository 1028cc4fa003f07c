"""One program for all ranks, and each rank's share of it."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import cached_property
from itertools import chain, filterfalse

from ..ir import Op, Program, RankMask, Var
from ..ir.attrs import STARTS
from ..ir.mesh import RankMasks
from .blocks import BlockFolder


class SpmdProgram:
    """`program` is flat: its ops carry their rank masks and predicates, and its state its owners."""

    def __init__(self, program: Program) -> None:
        self.program = program
        holders = {name: var.layout.owner for name, var in program.vars.items() if var.layout.owner and var.persistable}
        self._positions: defaultdict[RankMask | None, list[int]] = defaultdict(list)  # of the ops with each mask
        self._used_by: defaultdict[RankMask, list[str]] = defaultdict(list)
        for position, op in enumerate(program.ops):
            self._positions[op.place.mask].append(position)
            if op.place.mask is not None:
                self._used_by[op.place.mask] += op.reads + op.writes
        for name, holder in holders.items():
            self._used_by[holder].append(name)
        self.optional = _optional(program, set[str]().union(*self._used_by.values()), holders)
        self._varying = [op for op in program.ops if op.place.varies]
        self._varied_by = {op.place.varies[0] for op in self._varying if op.place.varies}
        self._bound: dict[tuple[Op, int], Op] = {}

    def masks(self, rank: int) -> RankMasks:
        return frozenset([None, *(mask for mask in self._used_by if mask.admits(rank))])

    def fingerprint(self, rank: int) -> Hashable:
        """Two ranks with the same one get the same program."""
        return self.masks(rank), *[group.position(rank) for group in self._varied_by]

    def own(self, masks: RankMasks) -> dict[str, None]:
        """The optional variables that a rank has."""
        used = chain.from_iterable(self._used_by[mask] for mask in masks if mask is not None)
        return dict.fromkeys(filter(self.optional.__contains__, used))

    def absent(self, masks: RankMasks) -> list[str]:
        """The variables that a rank lacks."""
        return list(filterfalse(self.own(masks).__contains__, self.optional))

    def of(self, rank: int) -> Program:
        """The rank's plain program: its own ops, with predicates as blocks, and its own values of attributes."""
        masks = self.masks(rank)
        return _with_range_marks(self._with_attrs_of(rank, self._folder.fold(self._admitted_by(masks), masks)))

    def _admitted_by(self, masks: RankMasks) -> Program:
        if not self._used_by:
            return self.program
        variables, stand_ins = self._in_order.copy(), self._stand_ins
        for name in self.absent(masks):
            if name in stand_ins:
                variables[name] = stand_ins[name]
            else:
                del variables[name]
        ops = self.program.ops
        admitted = [ops[at] for at in sorted(chain.from_iterable(self._positions[mask] for mask in masks))]
        return self.program.with_top(vars=variables, ops=tuple(admitted))

    def _with_attrs_of(self, rank: int, program: Program) -> Program:
        bound = {op: self._bind(op, rank) for op in self._varying}
        return program.map_ops(lambda op: bound.get(op, op)) if bound else program

    @cached_property
    def _folder(self) -> BlockFolder:
        return BlockFolder(self.program)

    @cached_property
    def _in_order(self) -> dict[str, Var]:
        """The variables of all ranks. Those that have a stand-in come first."""
        return self._stand_ins | self.program.vars

    @cached_property
    def _stand_ins(self) -> dict[str, Var]:
        """op_role_var goes on naming a parameter on the ranks that lack it, so they declare it, as a temporary."""
        naming = [op for op in self.program.ops if "op_role_var" in op.attrs and op.place.mask is None]
        named = set[str]().union(*[op.attrs["op_role_var"].value for op in naming])
        variables = (self.program.vars[name] for name in sorted(filter(self.optional.__contains__, named)))
        return {var.name: var.as_temporary() for var in variables}

    def _bind(self, op: Op, rank: int) -> Op:
        assert op.place.varies is not None
        group, choices = op.place.varies
        key = op, group.position(rank)
        if key not in self._bound:
            self._bound[key] = op.with_attrs({attr.name: attr for attr in choices[key[1]]})
        return self._bound[key]


def _with_range_marks(program: Program) -> Program:
    """In a pipeline stage, the first op of each range names it."""
    if not program.ops or program.ops[0].place.op_range is None:
        return program
    firsts = {op.place.op_range: op for op in reversed(program.ops) if op.place.op_range}
    marked = {op: op.with_attrs({STARTS: name}) for name, op in firsts.items()}
    return program.with_ops(map(marked.get, program.ops, program.ops))


def _optional(program: Program, masked: set[str], holders: Mapping[str, RankMask]) -> dict[str, None]:
    """The variables that not every rank has, in their order."""
    if not masked:
        return {}
    masked.difference_update(*[op.reads + op.writes for op in program.all_ops() if op.place.mask is None])
    names = filter(masked.__contains__, program.vars)
    return dict.fromkeys([name for name in names if name in holders or not program.vars[name].persistable])
