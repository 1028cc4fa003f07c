"""Each rank's plain programs, and the manifest that goes with them."""

from collections.abc import Callable
from functools import cached_property, partial

from ..analysis.step import step_of
from ..ir import Mesh, Op, Origin, Program
from ..ir.job import Job
from ..ir.manifest import Manifest, Target
from ..ir.tracing import observed
from ..partition.stages import partition_replicas
from .annotations import write_annotations
from .blocks import unfold
from .manifest import manifest_of
from .rings import bind_rings, ring_ids
from .spmd import SpmdProgram


class Lowered:
    """A job that is ready to write. Ranks share their ops, and so the ops' bytes.

    The stages here work on the program for all ranks. `SpmdProgram.of` has those that make one rank's.
    """

    def __init__(self, job: Job, target: Target = "current") -> None:
        self._unpartitioned, self._target = job.main, target
        self.job = job = partition_replicas(job) if job.lifted else job
        self.mesh = job.mesh if job.plan.split and job.mesh.ranks > 1 else Mesh()
        self._rings = ring_ids(job)
        self.notes = [*job.notes, *self._notes_on_rings()]
        self._spmd: dict[str, SpmdProgram] = {}
        self._first: tuple[int, dict[str, Program]] | None = None  # the rank that a report shows is asked for again
        if job.lifted:
            stages: dict[str, Callable[[Job], Job]] = {
                "bind_rings": partial(bind_rings, self._rings, target),
                "write_annotations": write_annotations,
            }
            for name, stage in stages.items():
                job = observed(name, stage(job))
            self._spmd = {title: SpmdProgram(program) for title, program in job.programs.items()}

    @property
    def ranks(self) -> int:
        return self.mesh.ranks

    @cached_property
    def manifest(self) -> Manifest:
        return manifest_of(self.job, step_of(self._unpartitioned), self.mesh, self._rings, self._target)

    def spmd(self, title: str = "main") -> SpmdProgram:
        """The main or the startup program for all ranks."""
        return self._spmd.get(title) or SpmdProgram(unfold(self.job.programs[title]))

    def programs(self, rank: int) -> dict[str, Program]:
        if not self._spmd:
            return self.job.programs
        if self._first is not None and self._first[0] == rank:
            return self._first[1]
        programs = {title: spmd.of(rank) for title, spmd in self._spmd.items()}
        self._first = self._first or (rank, programs)
        return programs

    def explain_removed(self, op: Op) -> Origin | None:
        """Why an op of the input is missing from a rank."""
        if op in self.job.removed:
            return self.job.removed[op]
        zero = self.job.plan.zero
        return None if zero is None else Origin(zero.pass_name, "another rank owns this parameter")

    def _notes_on_rings(self) -> list[str]:
        if self._target == "legacy" and not self._rings:
            return ["--target legacy has no effect, since no pass inserted a collective"]
        sync, channels = self.job.plan.gradient_sync, len({ring.channel for ring in self._rings})
        if sync is not None and 0 < channels < sync.rings:
            return [f"{sync.pass_name}: there are buckets for only {channels} of the rings; lower bucket_mb"]
        return []
