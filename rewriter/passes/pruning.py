"""Remove ops together with what only they needed: their blocks, variables and initialisers."""

from collections.abc import Container, Iterable, Iterator

from meshpass import ops as table
from meshpass.analysis.interface import named_in_attributes
from meshpass.ir import Op, Program
from meshpass.ir.edit import Edit, ProgramEdit


def with_inner_ops(program: Program, ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        for block in op.blocks:
            yield from with_inner_ops(program, program.blocks[block].ops)


def names_read(op: Op) -> set[str]:
    return {*op.reads, *op.place.gates, *named_in_attributes(op)}


def names_used(ops: Iterable[Op]) -> set[str]:
    return {name for op in ops for name in (*names_read(op), *op.writes)}


def frozen_statistics(op: Op) -> set[str]:
    """Outside training, batch norm lists its running statistics as outputs and leaves them as they are."""
    if not (op.attr("use_global_stats") or (op.attr("is_test") and not op.attr("trainable_statistics"))):
        return set()
    slots = table.row(op.type).statistics.values()
    return {name for slot in slots for name in op.outputs.get(slot, ()) if name in op.reads}


def prune(edit: Edit, dead: Iterable[Op], reason: str, keep: Container[str]) -> None:
    """`keep` names the variables that stay declared even though no op uses them."""
    dropped = _remove(edit.main, dead, reason, keep)
    startup = edit.job.startup
    if dropped.isdisjoint(startup.vars):
        return
    needed, unneeded = {name for name, var in startup.vars.items() if var.persistable} - dropped, []
    for op in reversed(startup.ops):
        if op.writes and needed.isdisjoint(op.writes) and not op.blocks:
            unneeded.append(op)
        else:
            needed |= names_used(with_inner_ops(startup, [op])) if op.blocks else names_read(op)
    _remove(edit.startup, unneeded, "it initialises state that is gone", needed)


def _remove(edit: ProgramEdit, dead: Iterable[Op], reason: str, keep: Container[str]) -> set[str]:
    """Returns the variables that went."""
    for op in with_inner_ops(edit.program, dead):
        edit.remove(op, reason)
    used = names_used(edit.current(op) for op in edit.program.all_ops() if op not in edit.removed)
    unused = {name for name in edit.program.declared() if name not in used and name not in keep}
    edit.undeclare(unused)
    return unused
