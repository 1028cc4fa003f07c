"""Recompute: choose segments of the forward pass, drop what they make, and replay them in the backward pass."""

from dataclasses import dataclass

from meshpass.analysis.demands import demand_backward
from meshpass.analysis.step import step_of
from meshpass.errors import MeshpassError
from meshpass.ir.attrs import RECOMPUTED
from meshpass.ir.edit import Edit
from meshpass.ir.job import Job
from meshpass.passes.base import Pass, option
from meshpass.passes.options import Size
from meshpass.passes.recompute import segments
from meshpass.passes.recompute.budget import fit
from meshpass.passes.recompute.forward import Forward
from meshpass.passes.recompute.replay import Replay
from meshpass.spellings import matching

_USUAL_BATCH = 64  # the best cuts hardly depend on it


@dataclass(frozen=True)
class Recompute(Pass):
    """Drop activations after the forward pass, and replay their ops when the backward pass needs them.

    With no option it takes Paddle's segment marks if the file has them, and otherwise the cuts that give the lowest
    peak. Dropout draws the same mask in both runs, and running statistics move once.
    """

    name = "recompute"

    checkpoints: tuple[str, ...] = option((), "Globs of the activations to keep; the ops between them are replayed")
    no_recompute_segments: tuple[int, ...] = option((), "Segments, counted from 0, that are not replayed")
    budget: Size | None = option(None, "Replay as little as lets the finished job's fullest rank fit", least=1)
    batch: int | None = option(None, "The micro-batch size, for each size that the file leaves open", least=1)

    def run(self, job: Job) -> Edit:
        step = step_of(job.main)
        demand_backward(step)
        for op in step.backward:
            if RECOMPUTED in op.attrs:
                raise MeshpassError(f"{op} is a replay already. Give the pass once")
        forward = Forward(step, self.batch or _USUAL_BATCH)
        droppable = self._droppable(forward)
        if self.budget is None:
            edit = Replay(Edit(job, self.name), forward, droppable).insert()
        else:
            if self.batch is None and any(var.is_feed and -1 in var.shape for var in step.vars.values()):
                raise MeshpassError("the file leaves the batch size open, so a budget needs batch=N")
            edit = fit(job, self.name, forward, droppable, self.budget)
        if not edit.main:
            edit.note(
                "nothing needs to be replayed" if self.budget else "these segments hold nothing that can be replayed"
            )
        return edit

    def _droppable(self, forward: Forward) -> set[str]:
        candidates = forward.activations() if self.checkpoints else []
        kept = set(matching(self.checkpoints, candidates, "activation of the forward pass"))
        found = segments.between(forward, kept) if kept else segments.marked(forward) or segments.best(forward)
        for index in self.no_recompute_segments:
            if not 0 <= index < len(found):
                raise MeshpassError(f"no_recompute_segments names segment {index}, but there are {len(found)}, from 0")
        chosen = [segment for index, segment in enumerate(found) if index not in self.no_recompute_segments]
        return forward.dropped(chosen) - kept - segments.excluded(forward)
