"""Each stage's startup makes only the state that the stage keeps."""

from ...analysis.dataflow import flow_of
from ...analysis.liveness import live_ops
from ...analysis.randomness import drawn_values, draws_anew
from ...ir import Layout, Op, ProcessGroup, Program, RankMask, Role
from ...ir.edit import Edit
from ...ir.op import Placement
from ..reshard import Resharder
from .programs import part_of


def stage_startups(edit: Edit, group: ProcessGroup, mains: list[Program]) -> list[Program]:
    startup, flow = edit.job.startup, flow_of(edit.job.startup)
    state = [name for name, var in startup.vars.items() if var.persistable]
    holders = {name: [stage for stage, main in enumerate(mains) if name in main.vars] or [0] for name in state}
    drawn, resharder = drawn_values(flow), Resharder(edit.startup, edit.job.mesh, Role.FORWARD)
    programs = []
    for stage in range(group.size):
        own = [name for name in state if stage in holders[name]]
        needed = live_ops(startup, flow.ops, own)
        last = max(map(flow.position.__getitem__, needed), default=-1)
        ops: list[Op] = []
        for op in flow.ops[: last + 1]:
            if op in needed:
                ops.append(op)
            elif not op.reads and draws_anew(op):
                ops += _advancing_rng(edit, op)
        for name in (name for name in own if name in drawn and len(holders[name]) > 1):
            equal = resharder.in_place(name, Layout(owner=RankMask(group.of_positions(holders[name]), 0)))
            ops += edit.startup.signed(equal, "the stages that keep it start equal", Placement())
        programs.append(part_of(edit.startup, ops, own))
    return programs


def _advancing_rng(edit: Edit, op: Op) -> list[Op]:
    """Stages that call paddle.seed alike and skipped the earlier draws would give their layers the same values."""
    unused = {name: edit.startup.temporary(f"{name}.unused", edit.startup.vars[name]).name for name in op.writes}
    return edit.startup.signed([op.renamed({}, unused)], "advance the RNG to match the other stages", Placement())
