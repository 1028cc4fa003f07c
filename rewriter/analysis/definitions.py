"""The reads that come before any write."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ..ir import Op, Program, RankMask, Var, VarKind
from ..ir.op import Placement
from ..ir.program import once_per_program
from .dataflow import ORDERING
from .liveness import names_used, with_inner_ops


class EarlyUse(NamedTuple):
    """An op reads a variable that nothing has written by then, or it names one that is not declared."""

    op: Op
    name: str
    var: Var | None


@once_per_program
def early_uses(program: Program) -> list[EarlyUse]:
    """In the order of the ops. State and feeds are not among them."""
    given = {name for name, var in program.vars.items() if var.persistable}  # only to spare the walk most of its work
    return [use for use in _walk(program, 0, given) if use.var is None or not _is_given(use.var)]


@once_per_program
def state_read_first(program: Program) -> dict[str, Op]:
    """The state whose earlier value a run needs, with the first op that reads it."""
    uses = reversed(list(_walk(program, 0, set())))
    return {name: op for op, name, var in uses if var is not None and var.persistable}


def _is_given(var: Var) -> bool:
    """Whether the variable has a value when a run starts."""
    return var.persistable or var.is_feed or var.kind != VarKind.DENSE


def _walk(program: Program, index: int, ready: set[str]) -> Iterator[EarlyUse]:
    """`ready` grows by what the block writes on every rank and under no condition."""
    variables = program.visible(index)
    sometimes: dict[str, list[Placement]] = {}
    for op in program.blocks[index].ops:
        place = op.place
        for name in op.reads + place.predicates:
            if name in ready:
                continue
            if (var := variables.get(name)) is None:
                yield EarlyUse(op, name, None)
            elif not (_covered(sometimes.get(name, ()), name, place) or _only_listed(op, name)):
                yield EarlyUse(op, name, var)
                if var.persistable or var.is_feed:
                    ready.add(name)
        for inner in op.blocks:
            named = names_used(with_inner_ops(program, program.blocks[inner].ops))
            is_placed = bool(place.predicates or place.mask)
            inside = {name for name in named if name in ready or (is_placed and name in sometimes)}
            before = set(inside)
            yield from _walk(program, inner, inside)
            ready.update(_temporaries(inside - before, variables))
        for name in op.writes:
            if name not in variables:
                yield EarlyUse(op, name, None)
        if op.type in ORDERING:
            continue
        writes = _temporaries(op.writes, variables) if op.blocks else op.writes
        if not (place.predicates or place.mask):
            ready.update(writes)
        else:
            for name in writes:
                if name not in ready:
                    sometimes.setdefault(name, []).append(place)


def _only_listed(op: Op, name: str) -> bool:
    """An op that runs a block may list, as inputs, variables that only the block itself fills."""
    return bool(op.blocks) and name not in (op.input("Cond"), op.input("Condition"))


def _temporaries(names: Iterable[str], variables: Mapping[str, Var]) -> list[str]:
    """A block may not run. State then keeps its old value, where a temporary is taken not to be read."""
    return [name for name in names if name not in variables or not variables[name].persistable]


def _covered(writers: Iterable[Placement], name: str, reader: Placement) -> bool:
    """Whether some of the writers ran, on every rank and under every condition that the reader runs."""
    predicates, mask = reader.predicates, reader.mask
    if name in predicates:  # an op's predicates are tested from the outside in
        predicates = predicates[: predicates.index(name)]
    masks: list[RankMask] = []
    for place in writers:
        if place.predicates == predicates[: len(place.predicates)]:
            if place.mask is None or place.mask == mask:
                return True
            masks.append(place.mask)
    if not masks:
        return False
    group = masks[0].group
    needed = _positions(mask) if mask is not None and mask.group == group else set(range(group.size))
    return needed <= set().union(*(_positions(other) for other in masks if other.group == group))


def _positions(mask: RankMask) -> set[int]:
    return set(range(mask.group.size)) - {mask.position} if mask.others else {mask.position}
