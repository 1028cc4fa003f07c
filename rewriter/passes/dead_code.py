"""Remove what has no effect."""

from dataclasses import dataclass

from .. import ops as table
from ..analysis.interface import feed_names, fetch_names, is_training
from ..analysis.liveness import live_ops
from ..analysis.step import role_pairs
from ..errors import MeshpassError
from ..ir import Op, Program, Role
from ..ir.edit import Edit
from ..ir.identity import gradients_in
from ..ir.job import Job
from ..syntax import matching
from .base import Pass, option
from .pruning import prune


@dataclass(frozen=True)
class DeadCode(Pass):
    """Remove the ops whose results nothing uses, and the variables and weights that no op names.

    Fetched values, the loss and whatever changes state stay. So does any op that meshpass does not know.
    """

    name = "dead-code"

    keep: tuple[str, ...] = option(
        (), "Globs of variables that your script fetches, if the file has no fetch op for them"
    )

    def run(self, job: Job) -> Edit:
        program, edit, trains = job.main, Edit(job, self.name), is_training(job.main)
        wanted = set(matching(self.keep, program.vars, "variable"))
        if not (wanted or trains or fetch_names(program)):
            raise MeshpassError("the program fetches nothing and trains nothing. Name its outputs with keep=")
        state = {var.name for var in program.all_vars() if var.persistable}
        dead = _dead_ops(program, wanted | state)
        if dead and not fetch_names(program):
            edit.note("the file has no fetch ops. If your script fetches a removed value, such as a metric, add keep=")
        # A parameter that training never touches is still loaded and saved.
        prune(edit, dead, "nothing uses its result", wanted | {*feed_names(program)} | (state if trains else set()))
        return edit


def _dead_ops(program: Program, wanted: set[str]) -> list[Op]:
    # A gradient block hands its results over by name alone.
    nested = {name for block in program.blocks[1:] for op in block.ops for name in op.writes}
    handed_over = gradients_in(program).keys() & nested
    live = live_ops(program, program.all_ops(), wanted | handed_over, _acts)
    return [op for op in program.all_ops() if op not in live]


def _acts(op: Op) -> bool:
    row = table.row(op.type)
    return bool(row.effect is table.Effect.STATEFUL or row.collective or op.role & Role.LOSS or role_pairs(op))
