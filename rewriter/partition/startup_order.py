"""Startup holds one whole tensor at a time.

Paddle runs any op whose inputs are ready, and an initialiser has none. So it could make every whole tensor before it
takes a shard of the first.
"""

from .. import ops as table
from ..analysis.dataflow import flow_of
from ..ir import DType, Role, Var, build
from ..ir.attrs import PASS
from ..ir.edit import Edit
from ..ir.job import Job
from .slices import LARGE_BYTES


def one_tensor_at_a_time(job: Job) -> Job:
    """Each initialiser of a large temporary waits for the ops that have used the earlier ones."""
    large = {
        name: var
        for name, var in job.startup.vars.items()
        if var.inserted and not var.persistable and var.nbytes() > LARGE_BYTES
    }
    for name in table.fused_buffers(job.startup.ops):
        large.pop(name, None)
    flow = flow_of(job.startup)
    users = [op for op in flow.ops if not large.keys().isdisjoint(flow.reads[op] + flow.writes[op])] if large else []
    if sum(not op.reads for op in users) < 2:
        return job
    edit = Edit(job, next(iter(large.values())).attr(PASS))
    turn, reason = edit.startup.temporary("turn", Var("", DType.INT32, (1,))), "one whole tensor at a time"
    edit.startup.before(users[0], [build.fill(turn, 0, Role.FORWARD)], reason)
    for op in users:
        wait, done = build.hold_back(op.writes, [turn.name], op.role), build.hold_back([turn.name], op.writes, op.role)
        edit.startup.before(op, build.masked([] if op.reads else [wait], op.place.mask), reason)
        edit.startup.after(op, build.masked([done], op.place.mask), reason)
    return edit.apply()
