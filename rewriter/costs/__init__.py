"""What a program or a job costs: ops, arithmetic, and each rank's memory and traffic."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from ..analysis.sizes import UnknownSize
from ..diffing import role_name
from ..emit.blocks import unfold
from ..emit.lowered import Lowered
from ..emit.spmd import SpmdProgram
from ..errors import MeshpassError
from ..files.load import Ranks, alike_ranks
from ..ir import Mesh, Program, Role
from ..ir.manifest import Manifest
from ..ir.schedule import bubble, with_ranges
from ..text import printable
from .cluster import Cluster
from .rank import Meter, RankCosts
from .time import StepTime, step_time


@dataclass(frozen=True)
class Costs:
    batch: int
    takes_batch: bool  # whether a feed leaves its first size open. If none does, `batch` has no effect
    unknown: list[UnknownSize]  # these sizes count as 1, and so do those that follow from them
    mesh: Mesh
    micro_steps: int
    by_type: Counter[str]  # the ops of the first rank's main program
    by_role: Counter[str]
    ranks: list[RankCosts]
    uncosted: Counter[str]  # op types
    bubble: float | None = None  # the share of an update in which a pipeline's stage waits
    time: StepTime | None = None  # if a cluster was given

    @property
    def fullest(self) -> RankCosts:
        return max(self.ranks, key=lambda rank: rank.peak_bytes)

    @property
    def fullest_at_startup(self) -> RankCosts:
        return max(self.ranks, key=lambda rank: rank.startup_peak_bytes or 0)

    @property
    def needed_bytes(self) -> int:
        """On the fullest rank, in a step or in startup."""
        return max(self.fullest.peak_bytes, self.fullest_at_startup.startup_peak_bytes or 0)

    def to_json(self) -> dict[str, Any]:
        def counts(counter: Counter[str]) -> dict[str, int]:
            return {printable(name): count for name, count in counter.most_common()}

        return {
            "batch": self.batch if self.takes_batch else None,
            "mesh": self.mesh.sizes(),
            "micro_steps": self.micro_steps,
            **({} if self.bubble is None else {"bubble": self.bubble}),
            "ops": self.by_type.total(),
            "ops_by_type": counts(self.by_type),
            "ops_by_role": counts(self.by_role),
            "parameters": self.ranks[0].parameters,
            "flops": max(rank.flops for rank in self.ranks),
            "peak_bytes": self.fullest.peak_bytes,
            "startup_peak_bytes": self.fullest_at_startup.startup_peak_bytes,
            **(self.time.to_json() if self.time else {}),
            "ranks": [rank.to_json() for rank in self.ranks],
            "uncosted": counts(self.uncosted),
            "unknown_sizes": [printable(unknown.name) for unknown in self.unknown],
        }


def costs_of(
    job: Ranks, batch: int, only: int | None = None, *, with_startup: bool = True, cluster: Cluster | None = None
) -> Costs:
    """Of every rank, or of one. The step time is always that of the whole job."""
    if cluster is not None and job.mesh.ranks > cluster.devices:
        raise MeshpassError(f"the job has {job.mesh.ranks} ranks, and {cluster.name} has room for {cluster.devices}")
    if cluster is None:
        return _measured(job, batch, only, with_startup, None)
    whole = _measured(job, batch, None, with_startup, cluster)
    phases, flops = [rank.phases for rank in whole.ranks], sum(rank.flops for rank in whole.ranks)
    shown = whole if only is None else _measured(job, batch, only, with_startup, None)
    return replace(shown, time=step_time(cluster, job.manifest, phases, flops))


def _measured(job: Ranks, batch: int, only: int | None, with_startup: bool, cluster: Cluster | None) -> Costs:
    """Ranks on disk are held one at a time."""
    groups = alike_ranks(job, range(job.mesh.ranks) if only is None else [only])
    first = groups[0][0]
    programs, manifest = job.programs(first), job.manifest
    main = programs["main"]

    def meter_of(rank: int) -> Meter:
        stage, own = manifest.stage_of(rank), programs if rank == first else job.programs(rank)
        own = {title: each for title, each in own.items() if title == "main" or (with_startup and each.ops)}
        spmd = {
            title: job.spmd(title, stage) if isinstance(job, Lowered) else _as_spmd(each, manifest)
            for title, each in own.items()
        }
        return Meter(spmd["main"], spmd.get("startup"), manifest, batch, stage, cluster)

    meters: dict[int, Meter] = {}  # by pipeline stage
    measured: list[RankCosts] = []
    for ranks in groups:
        stage = manifest.stage_of(ranks[0])
        if stage not in meters or not isinstance(job, Lowered):
            meters[stage] = meter_of(ranks[0])
        measured += meters[stage].measure_alike(ranks)
    measured.sort(key=lambda costs: costs.rank)
    uncosted = sum((meter.uncosted for meter in meters.values()), Counter[str]())
    takes_batch = any(meter.timeline.sizes.takes_batch for meter in meters.values())
    unknown = [size for meter in meters.values() for size in meter.timeline.unknown_sizes()]
    by_role: Counter[str] = Counter()
    for role, count in Counter([op.role for op in main.all_ops()]).items():
        by_role[role_name(role & ~Role.LOSS)] += count
    by_type = Counter([op.type for op in main.all_ops()])
    idle = bubble(len(manifest.stages.schedule), manifest.micro_steps) if manifest.stages else None
    return Costs(
        batch, takes_batch, unknown, job.mesh, manifest.micro_steps, by_type, by_role, measured, uncosted, idle
    )


def _as_spmd(program: Program, manifest: Manifest) -> SpmdProgram:
    flat = unfold(program)
    return SpmdProgram(with_ranges(flat) if manifest.stages else flat)
