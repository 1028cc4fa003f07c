"""What need not be checked again. The ranks of a job share most of their ops and variables, as the very objects."""

from ..ir import Op, Program


def settled_ops(sound: Program | None, program: Program) -> set[Op]:
    """Those that a sound rank has too, and whose operands it declares and computes alike."""
    if sound is None:
        return set()
    was, now = set(sound.all_ops()), set(program.all_ops())
    changed = {var.name for var in {*sound.all_vars()} ^ {*program.all_vars()}}
    # The model's own ops may give one variable several shapes. Those of passes keep to the declared one.
    changed.update(*[op.writes for op in was ^ now if op.origin is None])
    return {op for op in was & now if changed.isdisjoint(op.reads) and changed.isdisjoint(op.writes)}
