"""The part of a rank's main program that evaluates the model."""

from collections.abc import Sequence

from .. import ops as table
from ..analysis.liveness import live_ops
from ..analysis.phases import Phase
from ..analysis.step import step_of
from ..errors import MeshpassError
from ..ir import Program
from ..ir.blocks import without_unused_blocks
from ..ir.schedule import FORWARD, RECEIVE, SEND, ops_by_range
from ..ops import Trait


def forward_program(main: Program, wanted: Sequence[str]) -> Program:
    """The ops that compute the wanted variables, in test mode. The ranks of a group keep the same collectives."""
    if main.ops and main.ops[0].place.op_range is not None:  # a pipeline's stage also passes its values on
        ranges = ops_by_range(main)
        main = main.with_ops(ranges[RECEIVE] + ranges[FORWARD] + ranges[SEND])
        wanted = [*wanted, *(name for op in ranges[RECEIVE] + ranges[SEND] for name in op.writes)]
    step = step_of(main)
    flow = step.flow
    # A loss may hold gradients, as a gradient penalty does. Those ops come before the backward pass proper.
    start = flow.position[step.seeds[0]] if step.seeds else 0
    forward = {op for op in flow.ops if step.phase[op] is Phase.FORWARD or flow.position[op] < start}
    for name in wanted:
        if flow.writers(name) and forward.isdisjoint(flow.writers(name)) and not main.vars[name].persistable:
            raise MeshpassError(f"the forward pass does not compute {name}. To fetch it in training, use run")
    kept = live_ops(main, forward, wanted)
    made = {name for op in kept for name in op.writes}
    kept.update(op for op in flow.ops if table.has(op, Trait.ORDERING) and made.issuperset(op.reads + op.writes))
    ops = [op for op in flow.ops if op in kept and not table.has(op, Trait.INPUT)]
    return without_unused_blocks(main.with_ops(ops)).map_ops(table.in_test_mode)
