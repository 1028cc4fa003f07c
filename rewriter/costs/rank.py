"""One rank's memory, arithmetic and traffic."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress, repeat
from typing import Any, NamedTuple

from .. import ops as table
from ..analysis.dataflow import ORDERING
from ..analysis.memory import Timeline
from ..analysis.shapes import ops_in_order
from ..diffing import op_text
from ..emit.spmd import SpmdProgram
from ..ir import Op, RankMask, Role
from ..ir.manifest import Manifest, group_of
from ..ir.schedule import in_flight
from ..ops import Pattern, Trait, exchange_of
from .cluster import Cluster
from .time import Clock, Phases

CURVE_POINTS = 400


@dataclass
class Traffic:
    """Over one ring, in one update."""

    collectives: int = 0
    payload_bytes: int = 0  # the tensors' sizes
    sent_bytes: int = 0  # by this rank, if collectives go round the ring


class PeakOp(NamedTuple):
    """The op at a rank's memory peak. It is described and not held, so that the rank's program can be freed."""

    type: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    text: str

    def is_like(self, op: Op) -> bool:
        return (op.type, op.reads, op.writes) == (self.type, self.reads, self.writes)


@dataclass(frozen=True)
class RankCosts:
    """Each kind of memory is at its own most, so the kinds add up to more than the peak."""

    rank: int
    parameters: int  # elements
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    bucket_bytes: int
    peak_bytes: int
    startup_peak_bytes: int | None  # None if there is no startup program, or it was not asked for
    flops: int  # of one update
    rings: dict[str, Traffic]
    curve: Sequence[float]  # the most bytes in each of up to CURVE_POINTS equal stretches of the step's ops
    backward: tuple[float, float] | None  # where in the curve the backward pass begins and ends, from 0 to 1
    stage: int | None  # of a pipeline
    in_flight: int  # the most micro-batches whose activations it holds
    phases: Phases  # their times, if a cluster was given
    peak_op: PeakOp | None = None  # None if the rank has no ops

    def to_json(self) -> dict[str, Any]:
        unlisted = ("curve", "backward", "phases", "peak_op", *(("stage", "in_flight") if self.stage is None else ()))
        return {name: value for name, value in asdict(self).items() if name not in unlisted}


class _Held:
    """The total of some variables' sizes, on a rank that has only its own of the optional ones."""

    def __init__(self, sizes: dict[str, int], optional: Container[str]) -> None:
        self.sizes = sizes
        self._everywhere = sum([size for name, size in sizes.items() if name not in optional])

    def of(self, own: Iterable[str]) -> int:
        return self._everywhere + sum(map(self.sizes.get, own, repeat(0)))


class Meter:
    """Measures the ranks of one program. What they share is worked out once."""

    def __init__(
        self,
        spmd: SpmdProgram,
        startup: SpmdProgram | None,
        manifest: Manifest,
        batch: int,
        stage: int,
        cluster: Cluster | None,
    ) -> None:
        self.spmd, self.manifest, self.stage = spmd, manifest, stage
        self.in_flight = in_flight(manifest.stages.schedule[stage]) if manifest.stages else 1
        self.startup = None if startup is None else (startup, Timeline(startup.program, batch, is_startup=True))
        self.timeline = line = Timeline(spmd.program, batch, in_flight=self.in_flight)
        self.flops: defaultdict[RankMask | None, int] = defaultdict(int)
        self.collectives: list[tuple[Op, RankMask | None, int]] = []  # and how often each runs in an update
        self.uncosted: Counter[str] = Counter()
        self.clock = None if cluster is None else Clock(cluster, manifest, line.variables)
        micro_steps = manifest.micro_steps
        once = set(ops_in_order(spmd.program, [op for op in spmd.program.ops if op.place.predicates]))
        collectives = {op_type for op_type in {op.type for op in line.ops} if table.row(op_type).collective}
        loops = table.types_with(Trait.LOOP)
        for op, mask in zip(line.ops, line.masks):
            runs = 1 if op in once else micro_steps  # both branches of a condition count, and a loop's body once
            cost: int | None = None
            if op.type in collectives:
                self.collectives.append((op, mask, runs))
            elif (cost := table.flops(op, line.variables, 1)) is None or op.type in loops:
                self.uncosted[op.type] += 1
            else:
                self.flops[mask] += cost * runs
            if self.clock:
                self.clock.add(op, mask, cost or 0, is_once=op in once)

        trained = line.state.keys() | manifest.state.keys()
        self.buckets = frozenset(table.fused_buffers(line.ops))
        self.gradients = frozenset(
            name for name in line.temporaries if line.variables[name].identity.gradient_of in trained
        )
        self.activations = frozenset(line.temporaries).difference(self.gradients, self.buckets)
        self.model, self.accumulators, self.optimizer = (
            _Held({name: line.state[name] for name in names}, spmd.optional) for names in _roles_of_state(line)
        )
        self.is_backward = [bool(op.role & Role.BACKWARD) for op in line.ops]
        model = [line.variables[name] for name in self.model.sizes]
        parameters = [var for var in model if var.is_parameter] or model  # files before Paddle 2 do not mark them
        self.elements = _Held({var.name: var.elements() for var in parameters}, spmd.optional)

    def measure_alike(self, ranks: Sequence[int]) -> list[RankCosts]:
        """Ranks with one program differ only in their times, which depend on where their groups lie in the cluster."""
        first, masks = self.measure(ranks[0]), self.spmd.masks(ranks[0])
        others = [(rank, self.clock.phases(rank, masks) if self.clock else {}) for rank in ranks[1:]]
        return [first, *[replace(first, rank=rank, phases=phases) for rank, phases in others]]

    def measure(self, rank: int) -> RankCosts:
        line, masks = self.timeline, self.spmd.masks(rank)
        own = self.spmd.own(masks)
        rings = defaultdict[str, Traffic](Traffic)
        for op, mask, runs in self.collectives:
            if mask in masks:
                self._count(op, runs, rank, rings[str(op.attr("ring_id", 0))])
        model, accumulators, optimizer = self.model.of(own), self.accumulators.of(own), self.optimizer.of(own)
        state, total = model + accumulators + optimizer, line.alive(masks) or [0]
        stretch = -(-len(total) // CURVE_POINTS)
        return RankCosts(
            rank,
            self.elements.of(own),
            model,
            accumulators + max(line.alive(masks, self.gradients), default=0),
            optimizer,
            max(line.alive(masks, self.activations), default=0),
            max(line.alive(masks, self.buckets), default=0) if self.buckets else 0,
            state + max(total),
            self._startup_peak(rank),
            sum(self.flops[mask] for mask in masks),
            dict(rings),
            array("d", [state + max(total[at : at + stretch]) for at in range(0, len(total), stretch)]),
            _extent(list(compress(self.is_backward, line.runs(masks)))),
            self.stage if self.manifest.stages else None,
            self.in_flight,
            self.clock.phases(rank, masks) if self.clock else {},
            _peak_op(list(compress(line.ops, line.runs(masks))), total),
        )

    def _startup_peak(self, rank: int) -> int | None:
        if self.startup is None:
            return None
        spmd, line = self.startup
        return line.peak(spmd.masks(rank))

    def _count(self, op: Op, runs: int, rank: int, traffic: Traffic) -> None:
        variables = self.timeline.variables
        size = sum(variables[name].nbytes() for name in op.reads or op.writes if name in variables)
        group = group_of(self.manifest.rings, op.attr("ring_id"), rank)
        exchange, sent = exchange_of(op), size
        if group is not None and exchange is not None:
            passes = {Pattern.ALL_REDUCE: 2, Pattern.ALL_GATHER: len(group)}.get(exchange.pattern, 1)
            sent = size * passes * (len(group) - 1) // len(group)
        traffic.collectives += runs
        traffic.payload_bytes += size * runs
        traffic.sent_bytes += sent * runs


def _peak_op(ops: list[Op], alive: list[int]) -> PeakOp | None:
    if not ops:
        return None
    op = ops[alive.index(max(alive))]
    return PeakOp(op.type, op.reads, op.writes, op_text(op))


def _extent(flags: list[bool]) -> tuple[float, float] | None:
    return (flags.index(True) / len(flags), 1 - flags[::-1].index(True) / len(flags)) if any(flags) else None


def _roles_of_state(line: Timeline) -> tuple[list[str], list[str], list[str]]:
    """The model's; the accumulators of gradients; and the state that only the update uses, or that a pass added."""
    ops = [op for op in line.ops if not op.blocks and op.type not in ORDERING]
    later = Role.OPTIMIZE | Role.SCHEDULE
    of_model = set[str]().union(*[op.reads for op in ops if not op.role & later])
    of_update = set[str]().union(*[op.reads for op in ops if op.role & later])
    state = [line.variables[name] for name in line.state]
    by_mark = bool(of_update) and any(var.is_parameter for var in state)  # no file before Paddle 2 marks them
    model, accumulators, optimizer = roles = list[str](), list[str](), list[str]()
    for var in state:
        name = var.name
        if var.identity.gradient_of is not None:
            accumulators.append(name)
        elif var.inserted or (name not in of_model and (not var.is_parameter if by_mark else name in of_update)):
            optimizer.append(name)
        else:
            model.append(name)
    return roles
