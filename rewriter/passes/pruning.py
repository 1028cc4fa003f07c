"""Remove ops together with what only they needed: their blocks, variables and initialisers."""

from collections.abc import Container, Iterable, Iterator

from meshpass.analysis.interface import named_in_attributes
from meshpass.ir import Op, Program
from meshpass.ir.edit import Edit, ProgramEdit


def with_inner_ops(program: Program, ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        for block in op.blocks:
            yield from with_inner_ops(program, program.blocks[block].ops)


def names_used(ops: Iterable[Op]) -> set[str]:
    return {name for op in ops for name in (*op.reads, *op.writes, *named_in_attributes(op))}


def prune(edit: Edit, dead: Iterable[Op], reason: str, keep: Container[str]) -> None:
    """`keep` names the variables that stay declared even though no op uses them."""
    dropped = _remove(edit.main, dead, reason, keep)
    state = {name for name in dropped if name in edit.job.startup.vars}
    startup, needed, unneeded = edit.job.startup, set(edit.job.startup.vars) - state, []
    needed = {name for name in needed if startup.vars[name].persistable}
    for op in reversed(startup.ops) if state else ():
        if op.writes and needed.isdisjoint(op.writes) and not op.blocks:
            unneeded.append(op)
        else:
            needed.update(op.reads)
    if state:
        _remove(edit.startup, unneeded, "it initialises state that is gone", needed)


def _remove(edit: ProgramEdit, dead: Iterable[Op], reason: str, keep: Container[str]) -> set[str]:
    """Returns the variables that went."""
    for op in with_inner_ops(edit.program, dead):
        edit.remove(op, reason)
    used = names_used(edit.current(op) for op in edit.program.all_ops() if op not in edit.removed)
    unused = {name for block in edit.program.blocks for name in block.vars if name not in used and name not in keep}
    edit.undeclare(unused)
    return unused
