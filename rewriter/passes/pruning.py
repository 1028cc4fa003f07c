"""Remove ops together with what only they needed: their blocks, variables and initialisers."""

from collections.abc import Container, Iterable

from ..analysis.liveness import live_ops, names_used, with_inner_ops
from ..ir import Op
from ..ir.edit import Edit, ProgramEdit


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
