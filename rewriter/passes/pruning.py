"""Remove ops together with what only they needed: their blocks, variables and initialisers."""

from collections.abc import Container, Iterable

from .. import ops as table
from ..analysis.liveness import live_ops, names_used, with_inner_ops
from ..analysis.step import role_pairs
from ..ir import Op, Program, Role
from ..ir.edit import Edit, ProgramEdit
from ..ir.identity import gradients_in


def dead_ops(program: Program, wanted: set[str]) -> list[Op]:
    # A gradient block hands its results over by name alone.
    nested = {name for block in program.blocks[1:] for op in block.ops for name in op.writes}
    handed_over = gradients_in(program).keys() & nested
    live = live_ops(program, program.all_ops(), wanted | handed_over, _acts)
    return [op for op in program.all_ops() if op not in live]


def _acts(op: Op) -> bool:
    row = table.row(op.type)
    return bool(row.effect is table.Effect.STATEFUL or row.collective or op.role & Role.LOSS or role_pairs(op))


def prune(edit: Edit, dead: Iterable[Op], reason: str, keep: Container[str]) -> None:
    """`keep` names the variables that stay declared even though no op uses them."""
    dropped = _remove(edit.main, dead, reason, keep)
    startup = edit.job.startup
    if dropped.isdisjoint(startup.vars):
        return
    state = {name for name, var in startup.vars.items() if var.persistable} - dropped
    top = set(startup.ops)
    live = live_ops(startup, startup.all_ops(), state, lambda op: bool(op.blocks or not op.writes) or op not in top)
    _remove(edit.startup, [op for op in startup.ops if op not in live], "it initialises state that is gone", state)


def _remove(edit: ProgramEdit, dead: Iterable[Op], reason: str, keep: Container[str]) -> set[str]:
    """Returns the variables that went."""
    for op in with_inner_ops(edit.program, dead):
        edit.remove(op, reason)
    used = names_used(edit.current(op) for op in edit.program.all_ops() if op not in edit.removed)
    unused = {name for name in edit.program.declared() if name not in used and name not in keep}
    edit.undeclare(unused)
    return unused
