"""Remove what has no effect."""

from dataclasses import dataclass

from ..analysis.interface import feed_names, fetch_names, is_training
from ..errors import MeshpassError
from ..ir.edit import Edit
from ..ir.job import Job
from ..syntax import matching
from .base import Pass, option
from .pruning import dead_ops, prune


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
        dead = dead_ops(program, wanted | state)
        if dead and not fetch_names(program):
            edit.note("the file has no fetch ops. If your script fetches a removed value, such as a metric, add keep=")
        # A parameter that training never touches is still loaded and saved.
        prune(edit, dead, "nothing uses its result", wanted | {*feed_names(program)} | (state if trains else set()))
        return edit
