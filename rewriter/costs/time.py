"""How long an update takes on a cluster, estimated from the job's own ops."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from .. import ops as table
from ..ir import HALF, Op, RankMask, Role, Var
from ..ir.manifest import Manifest, group_of
from ..ir.mesh import RankMasks
from ..ir.schedule import BACKWARD, FORWARD, UPDATE, end_times
from ..ops import Pattern, Precision, Trait, exchange_of
from .cluster import Cluster

ONCE = "once"  # the phase that runs once in an update. The others are the ranges of a micro-step


class Seconds(NamedTuple):
    compute: float = 0
    memory: float = 0
    launch: float = 0  # for which the device waits
    collectives: float = 0


Phases = Mapping[str, Seconds]


@dataclass(frozen=True)
class StepTime:
    cluster: str
    parts: dict[str, float]  # on the busiest rank
    utilisation: float

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    def to_json(self) -> dict[str, Any]:
        figures = {"step_seconds": self.seconds, "step_parts": self.parts, "flop_utilisation": self.utilisation}
        return {"cluster": self.cluster, **figures}


def added(times: Iterable[Seconds]) -> Seconds:
    return Seconds(*map(sum, zip(*times)))


def exchange_seconds(cluster: Cluster, pattern: Pattern, group: Sequence[int], size: float, count: float = 1) -> float:
    """For `count` collectives round a ring, on tensors that have `size` bytes in all when they are whole."""
    hops = (len(group) - 1) * (2 if pattern is Pattern.ALL_REDUCE else 1)
    is_rooted = pattern in (Pattern.BROADCAST, Pattern.REDUCE)  # then every link carries the whole tensor
    carried = size * (min(hops, 1) if is_rooted else hops / len(group))
    return carried / cluster.bandwidth(group) + count * hops * cluster.latency_us * 1e-6


class Clock:
    """Times the ranks of one program, once it has been shown each op."""

    def __init__(self, cluster: Cluster, manifest: Manifest, variables: Mapping[str, Var]) -> None:
        self._cluster, self._manifest, self._variables = cluster, manifest, variables
        self.kernels: defaultdict[tuple[RankMask | None, str], list[Seconds]] = defaultdict(list)
        self._exchanges: defaultdict[tuple[RankMask | None, str, int, Pattern], list[int]] = defaultdict(list)

    def add(self, op: Op, mask: RankMask | None, flops: int, *, is_once: bool) -> None:
        if op.blocks or any(table.has(op, trait) for trait in (Trait.ORDERING, Trait.INPUT, Trait.FETCH)):
            return
        cluster, phase = self._cluster, ONCE if is_once else op.place.op_range or _range_by_role(op)
        read, written = self._operands(table.values_read(op)), self._operands(table.values_written(op))
        moved = sum([var.nbytes() for var in read + written])
        if (exchange := exchange_of(op)) is not None:
            whole = max((var.nbytes() for var in read + written), default=0)
            self._exchanges[mask, phase, op.attr("ring_id", 0), exchange.pattern].append(whole)
            moved = 0
        on_tensor_cores = table.row(op.type).precision is Precision.HALF and any(var.dtype in HALF for var in read)
        rate = 1e12 * (cluster.half_tflops if on_tensor_cores else cluster.float_tflops)
        compute, memory = flops / rate, moved / (1e9 * cluster.memory_gb_per_s)
        # The host launches the next op while this one runs, so a kernel hides as much of that as it lasts.
        self.kernels[mask, phase].append(Seconds(compute, memory, max(cluster.launch_us * 1e-6 - compute - memory, 0)))

    @cached_property
    def _totals(self) -> dict[tuple[RankMask | None, str], Seconds]:
        return {key: added(each) for key, each in self.kernels.items()}

    def phases(self, rank: int, masks: RankMasks) -> Phases:
        times = defaultdict[str, list[Seconds]](list)
        for (mask, phase), seconds in self._totals.items():
            if mask in masks:
                times[phase].append(seconds)
        for (mask, phase, ring, pattern), sizes in self._exchanges.items():
            if mask in masks and (group := group_of(self._manifest.rings, ring, rank)):
                spent = exchange_seconds(self._cluster, pattern, group, sum(sizes), len(sizes))
                times[phase].append(Seconds(collectives=spent))
        return {phase: added(each) for phase, each in times.items()}

    def _operands(self, names: Iterable[str]) -> list[Var]:
        return [self._variables[name] for name in names if name in self._variables]


def _range_by_role(op: Op) -> str:
    return UPDATE if op.role & (Role.OPTIMIZE | Role.SCHEDULE) else BACKWARD if op.role & Role.BACKWARD else FORWARD


def step_time(cluster: Cluster, manifest: Manifest, ranks: Sequence[Phases], flops: int) -> StepTime:
    """`ranks` has every rank's phases, and `flops` counts those of all. A stage keeps the pace of its slowest rank."""

    def parts(phases: Phases) -> dict[str, float]:
        steps = added(each for phase, each in phases.items() if phase != ONCE)
        return added([Seconds(*(part * manifest.micro_steps for part in steps)), phases.get(ONCE, Seconds())])._asdict()

    def busy(phases: Phases) -> float:
        return sum(parts(phases).values())

    by_stage = defaultdict[int, list[Phases]](list)
    for rank, phases in enumerate(ranks):
        by_stage[manifest.stage_of(rank)].append(phases)
    slowest = [max(by_stage[stage], key=busy) for stage in sorted(by_stage)]
    busiest, bubble = max(slowest, key=busy), 0.0
    if manifest.stages is not None:
        ends = end_times(manifest.stages.schedule, lambda stage, name: sum(slowest[stage].get(name, ())))
        end = max(max(own, default=0) + sum(phases.get(ONCE, ())) for own, phases in zip(ends, slowest))
        bubble = max(end - busy(busiest), 0)
    available = (busy(busiest) + bubble) * len(ranks) * cluster.peak_tflops * 1e12
    return StepTime(cluster.name, {**parts(busiest), "bubble": bubble}, flops / available if available else 0)
