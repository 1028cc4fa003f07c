"""Why a step on parts of a batch, averaged, may not equal the step on the whole batch."""

from meshpass import ops as table
from meshpass.analysis.batch import batch_dimensions
from meshpass.analysis.step import step_of
from meshpass.ir import Op, Program

_MEANS = frozenset({"mean", "reduce_mean"})
_ADDITIVE = _MEANS | {"scale", "cast", "assign", "sum", "elementwise_add", "elementwise_sub", "reduce_sum"}
_ADDITIVE |= {"reshape2", "squeeze2", "unsqueeze2", "stack", "concat", "all_reduce"}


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
            f"the loss is not a plain mean over samples: {mixer} works on a figure of the whole batch, "
            "which becomes that of one micro-batch"
        )
    elif total is not None and averaged:
        caveats.append(f"the loss is a sum over the batch, by {total}: an average over n parts is 1/n of that sum")
    return caveats


def _pooling(program: Program) -> tuple[Op | None, Op | None]:
    """An op that is not linear in a figure of the whole batch, and one that sums over the batch."""
    step = step_of(program)
    upstream = step.flow.upstream([step.loss] if step.loss else [], within=set(step.forward))
    ops = [op for op in step.forward if op in upstream]
    pools = [op for op in ops if table.row(op.type).reduces]
    if not pools or (pools == ops[-1:] and pools[0].type in _MEANS):
        return None, None
    batch = batch_dimensions(program)
    pooled: set[str] = set()
    total = None
    for op in ops:
        if not pooled.isdisjoint(op.reads):
            varying = [name for name in op.reads if name in step.from_batch]
            by_constant = op.type == "elementwise_mul" or (op.type == "elementwise_div" and varying[0] == op.input("X"))
            if not pooled.issuperset(varying) or not (op.type in _ADDITIVE or (by_constant and len(varying) == 1)):
                return op, total
            pooled.update(op.writes)
        elif table.row(op.type).reduces and op.input("X") in batch and op.output("Out") not in batch:
            if op.type == "reduce_sum":
                total = op
            elif op.type not in _MEANS:
                return op, total
            pooled.update(op.writes)
    return None, total
