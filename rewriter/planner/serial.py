"""What a plan needs of the program that it starts from."""

from .. import ops as table
from ..analysis.damage import require_slots
from ..analysis.memory import Timeline
from ..analysis.requirements import require_gradients
from ..analysis.samples import batched_feeds
from ..analysis.sizes import Sizes, require_known
from ..analysis.step import step_of
from ..emit.lift import lift
from ..errors import MeshpassError
from ..ir import Op
from ..ir.job import Job


def serial_job(job: Job) -> Job:
    """One run on one device must be one update. Otherwise an update would not have the global batch that is planned."""
    require_slots(job.main)
    job = lift(job)
    step = step_of(job.main)
    if not step.gradients and step.nested_optimizer is None:
        raise MeshpassError("a plan needs a training program, and this one has no gradients of parameters")
    require_gradients(step)
    for gradient in step.gradients:
        if gradient.accumulated:
            raise MeshpassError(
                f"{gradient.writer} already merges micro-batches, whose number a plan chooses. "
                "Give the program as it was before gradient-merge"
            )
    for op in job.main.all_ops():
        if table.exchange_of(op) is not None:
            raise MeshpassError(f"{op} is a collective, so the program already has a mesh. Give the serial program")
    return job


def fixed_batch(job: Job) -> int | None:
    """The number of samples in the feeds, unless the file leaves it open."""
    line = Timeline(job.main, 1)
    require_known(line.unknown_sizes(), "a plan")
    if line.sizes.takes_batch:
        return None
    feeds = [var for var in map(job.main.vars.__getitem__, batched_feeds(job.main)) if var.is_feed]
    if not feeds:
        raise MeshpassError("the file marks no feed, so its batch size is not known. Export it with an open batch size")
    return feeds[0].shape[0]


def obstacle(job: Job, batch: int) -> Op | None:
    """The first op that cannot run on this many samples. Feeds may leave the size open while a constant holds one."""
    sizes = Sizes(job.main, batch).follow(job.main.ops)
    for op in step_of(job.main).forward:
        try:
            table.output_shapes(op, sizes.vars, sizes.numbers)
        except ValueError:
            return op
    return None
