"""What need not be checked again. The ranks of a job share most of their ops and variables, as the very objects."""

from collections import Counter
from collections.abc import Iterable

from ..ir import Op, Program
from ..ir.blocks import in_use


def settled_ops(sound: Program | None, program: Program) -> set[Op]:
    """Those that a sound rank has too, and whose operands it declares and computes alike."""
    if sound is None:
        return set()
    was, now = {op for block in in_use(sound.blocks) for op in block.ops}, set(program.all_ops())
    changed = {var.name for var in {*sound.all_vars()} ^ {*program.all_vars()}}
    # The model's own ops may give one variable several shapes. Those of passes keep to the declared one.
    changed.update(*[op.writes for op in was ^ now if op.origin is None])
    # What such a variable is at an op depends on where the op stands, and so does a name that several blocks declare.
    changed.update(_repeated([name for op in now if op.origin is None for name in op.writes]))
    changed.update(_repeated([name for block in program.blocks for name in block.vars]))
    return {op for op in was & now if changed.isdisjoint(op.reads) and changed.isdisjoint(op.writes)}


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
