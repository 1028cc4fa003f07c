"""Which ops some results depend on."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from .. import ops as table
from ..ir import Op, Program, Var, VarKind
from ..ir.blocks import without_unused_blocks
from ..ops import Trait
from .dataflow import flow_of, outer_effects
from .interface import named_in_attributes


def with_inner_ops(program: Program, ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        for block in op.blocks:
            yield from with_inner_ops(program, program.blocks[block].ops)


def names_read(op: Op) -> set[str]:
    return {*op.reads, *op.place.predicates, *named_in_attributes(op)}


def names_used(ops: Iterable[Op]) -> set[str]:
    return {name for op in ops for name in (*names_read(op), *op.writes)}


def subprogram(program: Program, ops: Sequence[Op], variables: Mapping[str, Var], also: Iterable[str] = ()) -> Program:
    """These ops alone, with the blocks that they run. Of the variables, it has those that they use, and `also`."""
    used = names_used(with_inner_ops(program, ops)).union(also)
    kept = {name: var for name, var in variables.items() if name in used}
    return without_unused_blocks(program.with_top(vars=kept, ops=tuple(ops)))


def names_changed(program: Program, op: Op) -> set[str]:
    return set(outer_effects(program, op)[1]) - table.frozen_statistics(op)


def live_ops(
    program: Program, ops: Iterable[Op], wanted: Iterable[str], is_root: Callable[[Op], bool] = lambda op: False
) -> set[Op]:
    """The roots, and the ops among these on which they or any value of the wanted variables may depend.

    It goes by name and not by order, so a loop's reads of its earlier iterations count, as do the views of a buffer.
    """
    writers: defaultdict[str, list[Op]] = defaultdict(list)
    pending = []
    for op in ops:
        for name in names_changed(program, op):
            writers[name].append(op)
        if is_root(op):
            pending.append(op)
    pending += (op for name in wanted for op in writers.pop(name, ()))
    live: set[Op] = set()
    while pending:
        if (op := pending.pop()) not in live:
            live.add(op)
            # A block may leave the variables that it writes as they were.
            for name in names_read(op).union(*outer_effects(program, op)) if op.blocks else names_read(op):
                pending += writers.pop(name, ())
    return live


def slice_between(
    program: Program, inputs: Collection[str], outputs: Iterable[str]
) -> tuple[dict[Op, set[str]], set[str]]:
    """The ops that make the last values of the outputs from the inputs, and what they need from outside.

    The ops come last first, each with all that it reads.
    """
    flow, needed, kept = flow_of(program), set(outputs), dict[Op, set[str]]()
    for op in reversed(program.ops):
        made = names_changed(program, op).difference(inputs)
        if table.has(op, Trait.FEED) or needed.isdisjoint(made):
            continue
        kept[op] = {*flow.reads[op], *(names_used(with_inner_ops(program, [op])) - {*flow.writes[op]})}
        if not (op.blocks or op.place.predicates):  # these may leave their results as they were
            needed -= {name for name in made if name in program.vars and program.vars[name].kind == VarKind.DENSE}
        needed |= kept[op]
    return kept, needed
