"""The ops that compute the next value of stored state, such as a moving average of the weights.

A step may move such state by less than half precision can show, so rounding would add up or stop it altogether.
"""

from ... import ops as table
from ...analysis.liveness import with_inner_ops
from ...analysis.step import Step
from ...ir import DType, Op, Program
from ...ops import Precision


def state_ops(program: Program, step: Step) -> set[Op]:
    """From each write of state, back to the matmuls and convolutions on the batch, whose results are activations."""
    state = {var.name for var in program.all_vars() if var.persistable and var.dtype == DType.FLOAT32}
    serves: dict[str, set[str]] = {}  # for each value on the way, the state that it goes into
    found: set[Op] = set()
    for op in reversed([op for op in with_inner_ops(program, program.ops) if not op.blocks]):
        if state.isdisjoint(op.writes) and serves.keys().isdisjoint(op.writes):
            continue
        row = table.row(op.type)
        if table.is_gradient(op.type) or row.updates_parameter:
            continue
        # Batch norm moves its statistics in fp32 whatever its input, and a pass sees to the state that it adds.
        results = [name for slot, names in op.outputs.items() if slot not in row.full_slots for name in names]
        targets = state.intersection(results) if op.origin is None else set()
        targets.update(*[serves.get(name, ()) for name in results])
        on_batch = op not in step.phase or not step.from_batch.isdisjoint(op.reads)
        if not targets or (row.precision is Precision.HALF and on_batch and targets.isdisjoint(op.reads)):
            continue
        found.add(op)
        for name in table.operands_read(op):
            serves.setdefault(name, set()).update(targets)
    return found
