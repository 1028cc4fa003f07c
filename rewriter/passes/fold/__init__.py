"""Simplify an inference model by doing ahead of time what does not depend on its inputs."""

from dataclasses import dataclass

from ...analysis.interface import feed_names, fetch_names, is_training, stored_variables
from ...errors import MeshpassError
from ...ir.edit import Edit
from ...ir.job import Job
from ..base import Pass
from ..pruning import dead_ops, prune


@dataclass(frozen=True)
class Fold(Pass):
    """Compute constants, merge batch norms into the layers before them, and remove ops that change nothing.

    It takes an inference model, and rewrites its weights. Quantised ops and shared weights stay as they are.
    """

    name = "fold"

    def run(self, job: Job) -> Edit:
        # They need numpy, which listing the passes should not load.
        from .batch_norms import merge_batch_norms
        from .constants import fold_constants
        from .identities import remove_identities
        from .values import Values

        if is_training(job.main):
            raise MeshpassError("this program trains, so its weights are not constant. Put -p cut before this pass")
        if not fetch_names(job.main):
            raise MeshpassError("the program has no fetch ops, so any tensor may be an output. Name them with -p cut")
        for step in (remove_identities, fold_constants):
            step(edit := Edit(job, self.name))
            job = self._pruned(edit.apply())
        while True:  # merging one batch norm may bring the next within reach
            edit = Edit(job, self.name)
            left = merge_batch_norms(edit)
            if not edit.main:
                break
            job = self._pruned(edit.apply())
        for reason, names in left.items():
            edit.note(f"{len(names)} batch norm{'s' * (len(names) > 1)} stayed, such as that of {names[0]}: {reason}")
        if not Values(job).has_weights:
            example = next(iter(stored_variables(job.main)))
            edit.note(f"what depends on a weight, such as {example}, is not folded. Put the weights beside the program")
        return edit

    def _pruned(self, job: Job) -> Job:
        edit, state = Edit(job, self.name), {var.name for var in job.main.all_vars() if var.persistable}
        prune(edit, dead_ops(job.main, state), "nothing uses its result", set(feed_names(job.main)))
        return edit.apply()
