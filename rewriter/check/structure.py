"""Variables are declared, reads follow writes, and state has an initialiser."""

from collections.abc import Iterator

from .. import ops as table
from ..analysis.dataflow import flow_of
from ..analysis.definitions import early_uses, state_read_first
from ..ir import Op, Program, dtype_name
from ..ir.attrs import PREDICATED
from ..ops import Trait, shapes_agree
from .finding import Diagnostic


def structure_diagnostics(program: Program) -> Iterator[Diagnostic]:
    uses = early_uses(program)
    written = {name for op in program.all_ops() for name in table.values_written(op)} if uses else set()
    marks_feeds = any(var.is_feed for var in program.vars.values())
    reported: set[str] = set()
    for op, name, var in uses:
        if name in reported:
            continue
        if var is None:
            reported.add(name)
            yield Diagnostic("structure", op, f"uses {name}, which is not declared")
        # Old files do not mark their feeds, so there anything that no op writes may be one.
        elif (marks_feeds or var.inserted or var.identity.gradient_of or name in written) and _needs(op, name, written):
            reported.add(name)
            when = "by then" if name in written else "at all"
            yield Diagnostic("structure", op, f"reads {name}, which nothing has written {when}")
    for op in table.having(program.all_ops(), Trait.BRANCH):
        if PREDICATED in op.attrs and not op.attr("is_scalar_condition"):
            yield Diagnostic("structure", op, "lacks is_scalar_condition, so Paddle ignores its condition")


def _needs(op: Op, name: str, written: set[str]) -> bool:
    """Paddle lets a gradient op name the gradient of an output that has none. An unknown op may fill what it reads."""
    incoming = [each for slot, names in op.inputs.items() if slot.endswith(table.GRAD) for each in names]
    if name in incoming and name not in written and not written.isdisjoint(incoming):
        return False
    return table.is_known(op.type) or name not in op.writes


def state_diagnostics(main: Program, startup: Program, whole: bool) -> Iterator[Diagnostic]:
    """Without `whole`, the startup holds only what passes added."""
    made = {name for op in startup.all_ops() for name in table.values_written(op)}
    state = [var for var in main.vars.values() if var.is_state_tensor]
    for var in state:
        name, initial = var.name, startup.vars.get(var.name)
        if name not in made:
            if (whole or var.inserted) and (reader := state_read_first(main).get(name)):
                yield Diagnostic("state", reader, f"reads {name}, which startup does not initialise")
        elif initial is not None and (initial.dtype != var.dtype or not shapes_agree(initial.shape, var.shape)):
            found, wanted = (f"{dtype_name(v.dtype)} {list(v.shape)}" for v in (initial, var))
            for reader in flow_of(main).readers(name)[:1]:
                yield Diagnostic("state", reader, f"reads {name} as {wanted}, but startup makes {found}")
