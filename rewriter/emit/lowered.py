"""Each rank's plain programs, and the manifest that goes with them."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial

from ..analysis.step import step_of
from ..ir import Mesh, Op, Origin, Program
from ..ir.job import Job
from ..ir.manifest import Manifest, Target
from ..ir.schedule import PIPELINE_AXIS
from ..ir.tracing import observed
from ..partition.stages import partition_replicas
from .annotations import write_annotations
from .blocks import unfold
from .manifest import manifest_of
from .rings import bind_rings, ring_ids
from .spmd import SpmdProgram


class Lowered:
    """A job that is ready to write. Ranks share their ops, and so the ops' bytes.

    The stages here work on the program for all ranks, or for all those of one pipeline stage. `SpmdProgram.of` has
    those that make one rank's.
    """

    def __init__(self, job: Job, target: Target = "current") -> None:
        self._unpartitioned, self._target = job.main, target
        self._stages = partition_replicas(job) if job.lifted else [job]
        notes = tuple(dict.fromkeys(note for stage in self._stages for note in stage.notes))
        warnings = tuple(dict.fromkeys(warning for stage in self._stages for warning in stage.warnings))
        self.job = replace(self._stages[0], notes=notes, warnings=warnings)
        self.mesh = job.mesh if job.plan.split and job.mesh.ranks > 1 else Mesh()
        self._rings = ring_ids(self._stages)
        self.notes = [*notes, *self._notes_on_rings()]
        self._spmd = [self._emitted(stage) for stage in self._stages if job.lifted]
        self._first: tuple[int, dict[str, Program]] | None = None  # the rank that a report shows is asked for again

    @property
    def ranks(self) -> int:
        return self.mesh.ranks

    @cached_property
    def manifest(self) -> Manifest:
        stages = [self.job, *self._stages[1:]]
        return manifest_of(stages, step_of(self._unpartitioned), self.mesh, self._rings, self._target)

    def stage_of(self, rank: int) -> int:
        return self.mesh.group(PIPELINE_AXIS).position(rank) if self._stages[1:] else 0

    def spmd(self, title: str = "main", stage: int = 0) -> SpmdProgram:
        """The main or the startup program for all the ranks of a pipeline stage."""
        return self._spmd[stage][title] if self._spmd else SpmdProgram(unfold(self.job.programs[title]))

    def programs(self, rank: int) -> dict[str, Program]:
        if not self._spmd:
            return self.job.programs
        if self._first is not None and self._first[0] == rank:
            return self._first[1]
        programs = {title: spmd.of(rank) for title, spmd in self._spmd[self.stage_of(rank)].items()}
        self._first = self._first or (rank, programs)
        return programs

    def fingerprint(self, rank: int) -> Hashable:
        stage = self.stage_of(rank)
        return bool(self._spmd) and (stage, *[spmd.fingerprint(rank) for spmd in self._spmd[stage].values()])

    def explain_removed(self, op: Op, rank: int = 0) -> Origin | None:
        """Why an op of the input is missing from a rank."""
        for stage in (stage for stage in self._stages if op in stage.removed):
            return stage.removed[op]
        plan, stages = self.job.plan, self._stages_running.get(op, [])
        if plan.pipelining is not None and self.stage_of(rank) not in stages:
            return Origin(plan.pipelining.pass_name, f"stage {stages[0]} runs it" if stages else "no stage needs it")
        return None if plan.zero is None else Origin(plan.zero.pass_name, "another rank owns this parameter")

    @cached_property
    def _stages_running(self) -> dict[Op, list[int]]:
        found: dict[Op, list[int]] = {}
        for number, stage in enumerate(self._stages if self.job.plan.pipelining else []):
            for op in (*stage.main.all_ops(), *stage.startup.all_ops()):
                found.setdefault(op.source or op, []).append(number)
        return found

    def _emitted(self, job: Job) -> dict[str, SpmdProgram]:
        stages: dict[str, Callable[[Job], Job]] = {
            "bind_rings": partial(bind_rings, self._rings, self._target),
            "write_annotations": write_annotations,
        }
        for name, stage in stages.items():
            job = observed(name, stage(job))
        return {title: SpmdProgram(program) for title, program in job.programs.items()}

    def _notes_on_rings(self) -> list[str]:
        if self._target == "legacy" and not self._rings:
            return ["--target legacy has no effect, since no pass inserted a collective"]
        sync, channels = self.job.plan.gradient_sync, len({ring.channel for ring in self._rings})
        if sync is not None and 0 < channels < sync.rings:
            return [f"{sync.pass_name}: there are buckets for only {channels} of the rings; lower bucket_mb"]
        return []
