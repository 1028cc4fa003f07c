"""Why a step on micro-batches, averaged, may not equal the step on the whole batch."""

from .. import ops as table
from ..ir import Op, Program
from ..ir.program import once_per_program
from ..ops import Trait
from .batch import batch_dimensions
from .liveness import live_ops
from .step import step_of


def batch_caveats(program: Program, *, averaged: bool = True) -> list[str]:
    step = step_of(program)
    caveats = []
    if statistics := step.statistics():
        norm = next(iter(statistics.values()))
        caveats.append(
            f"{norm.type} sees one micro-batch at a time, so the job cannot equal the serial program on the whole batch"
        )
    mixer, total = _pooling(program)
    if mixer is not None:
        caveats.append(
            f"the loss is not a plain mean over samples: {mixer} is non-linear in a reduction over the batch, "
            "which becomes one over a micro-batch"
        )
    elif total is not None and averaged:
        caveats.append(
            f"the loss is a sum over the batch, by {total}: an average over n micro-batches is 1/n of that sum"
        )
    return caveats


@once_per_program
def _pooling(program: Program) -> tuple[Op | None, Op | None]:
    """An op that is non-linear in a reduction over the batch, and one that sums over the batch."""
    step = step_of(program)
    upstream = live_ops(program, step.forward, [step.loss] if step.loss else [])
    ops = [op for op in step.forward if op in upstream]
    pools = [op for op in ops if table.row(op.type).reduces]
    if not pools or (pools == ops[-1:] and table.has(pools[0], Trait.AVERAGES)):
        return None, None
    batch = batch_dimensions(program)
    pooled: set[str] = set()
    total = None
    for op in ops:
        if not pooled.isdisjoint(op.reads):
            varying = [name for name in op.reads if name in step.from_batch]
            divides = table.has(op, Trait.DIVIDES) and varying[0] == op.input("X")
            by_constant = len(varying) == 1 and (divides or table.has(op, Trait.MULTIPLIES))
            if not (pooled.issuperset(varying) and (by_constant or table.has(op, Trait.LINEAR))):
                return op, total
            pooled.update(op.writes)
        elif table.row(op.type).reduces and op.input("X") in batch and op.output("Out") not in batch:
            if table.has(op, Trait.SUMS_ELEMENTS):
                total = op
            elif not table.has(op, Trait.AVERAGES):
                return op, total
            pooled.update(op.writes)
    return None, total
