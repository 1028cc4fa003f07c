"""Ring ids for the process groups."""

from dataclasses import replace

from .. import ops as table
from ..ir import Op, ProcessGroup, Program
from ..ir.job import Job
from ..ir.manifest import Target


def ring_ids(stages: list[Job]) -> dict[ProcessGroup, int]:
    """In mesh order, above 0 (Paddle's ring of all ranks) and above any that the file came with."""
    ops = [op for job in stages for program in (job.main, job.startup) for op in program.all_ops()]
    taken = [op.attr("ring_id") for op in ops if "ring_id" in op.attrs]
    first = max([0, *(ring for ring in taken if isinstance(ring, int))]) + 1
    rings = {op.place.ring for op in ops if op.place.ring is not None}
    # Groups of the same ranks may have different names.
    keys = {ring: (-ring.stride, -ring.size, ring.channel, ring.among) for ring in rings}
    ids = {key: first + index for index, key in enumerate(sorted(set(keys.values())))}
    return {ring: ids[keys[ring]] for ring in sorted(rings, key=keys.__getitem__)}


def bind_rings(rings: dict[ProcessGroup, int], target: Target, job: Job) -> Job:
    """Give each collective its ring's id, and the target's op type."""

    def bound(program: Program) -> Program:
        def bind(op: Op) -> Op:
            if op.place.ring is None:
                return op
            op = op.with_attrs({"ring_id": rings[op.place.ring]})
            return op if target == "current" else table.legacy_form(op, program.vars[op.reads[0]].dtype)

        return program.map_ops(bind)

    return replace(job, main=bound(job.main), startup=bound(job.startup))
