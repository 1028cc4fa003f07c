"""Recompute: choose segments of the forward pass, drop what they make, and replay them in the backward pass."""

from dataclasses import dataclass

from ...analysis.requirements import require_backward
from ...analysis.sizes import USUAL_SIZE
from ...analysis.step import step_of
from ...errors import MeshpassError
from ...ir.attrs import RECOMPUTED
from ...ir.edit import Edit
from ...ir.job import Job
from ...syntax import matching
from ..base import Pass, option
from ..options import Size
from . import segments
from .forward import Forward
from .replay import Replay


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
    batch: int | None = option(None, "The micro-batch size. With a budget, it is --batch by default", least=1)

    def run(self, job: Job) -> Edit:
        """A budget depends on the passes after this one, so `meshpass.budget` searches for what to drop."""
        forward, droppable = self.choices(job)
        edit = Replay(Edit(job, self.name), forward, droppable).insert()
        if not edit.main:
            edit.note("these segments hold nothing that can be replayed")
        return edit

    def choices(self, job: Job) -> tuple[Forward, set[str]]:
        """The forward pass, and those of its values that may be dropped."""
        step = step_of(job.main)
        require_backward(step)
        for op in step.backward:
            if RECOMPUTED in op.attrs:
                raise MeshpassError(f"{op} is a replay already. Give the pass once")
        forward = Forward(job.main, self.batch or USUAL_SIZE)
        candidates = forward.activations() if self.checkpoints else []
        kept = set(matching(self.checkpoints, candidates, "activation of the forward pass"))
        found = segments.between(forward, kept) if kept else segments.marked(forward) or segments.best(forward)
        for index in self.no_recompute_segments:
            if not 0 <= index < len(found):
                raise MeshpassError(f"no_recompute_segments names segment {index}, but there are {len(found)}, from 0")
        chosen = [segment for index, segment in enumerate(found) if index not in self.no_recompute_segments]
        return forward, forward.dropped(chosen) - kept - segments.excluded(forward)
