"""Each rank's plain programs, and the manifest that goes with them."""

from dataclasses import replace
from typing import Any

from meshpass.ir import Mesh, Op, Origin, Program
from meshpass.ir.job import Job
from meshpass.lower.annotations import write_annotations
from meshpass.lower.collectives import Target, ring_ids, spelled
from meshpass.lower.gates import unfold
from meshpass.lower.manifest import manifest
from meshpass.lower.place import Placed, place_collectives
from meshpass.lower.spread import Spread


class Lowered:
    """A job that is ready to write. Ranks share their ops, and so the ops' bytes."""

    def __init__(self, job: Job, target: Target = "current") -> None:
        self._unplaced = job
        self._target = target
        self._manifest: dict[str, Any] | None = None
        self._placed = place_collectives(job) if job.lifted else Placed(job)
        self.job = job = self._placed.job
        self.mesh = job.mesh if job.split and job.mesh.ranks > 1 else Mesh()
        self._rings = ring_ids(job)
        self.notes = list(job.notes)
        if target == "legacy" and not self._rings:
            self.notes.append("--target legacy has no effect, since no pass inserted a collective")
        lanes = len({ring.lane for ring in self._rings})
        if job.replicas is not None and 0 < lanes < job.replicas.rings:
            self.notes.append(
                f"{job.replicas.pass_name}: there are buckets for only {lanes} of the rings; lower bucket_mb"
            )
        self._spreads: dict[str, Spread] = {}
        self._first: tuple[int, dict[str, Program]] | None = None  # the rank that a report shows is asked for again
        if job.lifted:
            main, startup = (self._spelled(program) for program in (job.main, job.startup))
            final = write_annotations(replace(job, main=main, startup=startup))
            self._spreads = {title: Spread(each, self._placed.holders) for title, each in final.programs.items()}

    @property
    def ranks(self) -> int:
        return self.mesh.ranks

    def spread(self) -> Spread:
        """The main program for all ranks."""
        return self._spreads.get("main") or Spread(unfold(self.job.main))

    def programs(self, rank: int) -> dict[str, Program]:
        if not self._spreads:
            return self.job.programs
        if self._first is not None and self._first[0] == rank:
            return self._first[1]
        programs = {title: spread.of(rank) for title, spread in self._spreads.items()}
        self._first = self._first or (rank, programs)
        return programs

    def manifest(self) -> dict[str, Any]:
        if self._manifest is None:
            self._manifest = manifest(self._unplaced, self._placed, self.mesh, self._rings, self._target)
        return self._manifest

    def explain_removed(self, op: Op) -> Origin | None:
        """Why an op of the input is missing from a rank."""
        if op in self.job.removed:
            return self.job.removed[op]
        ownership = self.job.ownership
        return None if ownership is None else Origin(ownership.pass_name, "another rank owns this parameter")

    def _spelled(self, program: Program) -> Program:
        ops = [
            spelled(op, self._rings, self._target, program.vars[op.reads[0]].dtype) if op.place.ring else op
            for op in program.ops
        ]
        top = replace(program.blocks[0], ops=tuple(ops))
        return Program((top, *program.blocks[1:]), program.extra)
