"""Remove what has no effect."""

from collections import defaultdict
from dataclasses import dataclass

from meshpass import ops as table
from meshpass.analysis.interface import feed_names, fetch_names, is_training
from meshpass.analysis.step import role_pairs
from meshpass.errors import MeshpassError
from meshpass.ir import Op, Program, Role
from meshpass.ir.edit import Edit
from meshpass.ir.job import Job
from meshpass.passes.base import Pass, option
from meshpass.passes.pruning import frozen_statistics, names_read, prune
from meshpass.spellings import matching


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
    """By name across all blocks, so that a loop's reads of its earlier iterations count."""
    reads = {op: names_read(op).union(op.writes if op.blocks else ()) for op in program.all_ops()}
    writes = {op: set(op.writes) - frozen_statistics(op) for op in reads}
    writers: defaultdict[str, list[Op]] = defaultdict(list)
    for op in reads:
        for name in writes[op]:
            writers[name].append(op)
    # A gradient block hands its results over by name alone.
    wanted = wanted | {
        name for block in program.blocks[1:] for op in block.ops for name in op.writes if table.GRAD in name
    }
    pending = [op for op in reads if _acts(op) or not wanted.isdisjoint(writes[op])]
    live = set(pending)
    while pending:
        for name in reads[pending.pop()]:
            pending += (op for op in writers.get(name, ()) if op not in live)
            live.update(writers.pop(name, ()))
    return [op for op in reads if op not in live]


def _acts(op: Op) -> bool:
    row = table.row(op.type)
    return bool(row.effect is table.Effect.STATEFUL or row.collective or op.role & Role.LOSS or role_pairs(op))
