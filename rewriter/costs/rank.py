"""One rank's memory, arithmetic and traffic."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import compress, repeat
from typing import Any

from meshpass import ops as table
from meshpass.analysis.collectives import exchange_of, group_of
from meshpass.analysis.memory import Timeline, ops_in_order
from meshpass.analysis.step import forward_name
from meshpass.ir import Guard, Op, Role, Var
from meshpass.lower.spread import Spread

CURVE_POINTS = 400


@dataclass
class Traffic:
    """Over one ring, in one update."""

    collectives: int = 0
    payload_bytes: int = 0  # the tensors' sizes
    sent_bytes: int = 0  # by this rank, if collectives go round the ring


@dataclass(frozen=True)
class RankCosts:
    """Each kind of memory is at its own most, so the kinds add up to more than the peak."""

    rank: int
    parameters: int  # elements
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    peak_bytes: int
    flops: int  # of one update
    rings: dict[str, Traffic]
    curve: Sequence[float]  # the most bytes in each of up to CURVE_POINTS equal stretches of the step's ops
    backward: tuple[float, float] | None  # where in the curve the backward pass begins and ends, from 0 to 1

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in ("curve", "backward")}


class _Held:
    """The total of some variables' sizes, on a rank that has only its own of the optional ones."""

    def __init__(self, sizes: dict[str, int], optional: Container[str]) -> None:
        self.sizes = sizes
        self._everywhere = sum([size for name, size in sizes.items() if name not in optional])

    def of(self, own: Iterable[str]) -> int:
        return self._everywhere + sum(map(self.sizes.get, own, repeat(0)))


class Meter:
    """Measures the ranks of one program. What they share is worked out once."""

    def __init__(self, spread: Spread, manifest: dict[str, Any], batch: int) -> None:
        self.spread, self.manifest, self.batch = spread, manifest, batch
        self.timeline = line = Timeline(spread.program, batch)
        self.flops: defaultdict[Guard | None, int] = defaultdict(int)
        self.collectives: list[tuple[Op, Guard | None, int]] = []  # and how often each runs in an update
        self.uncosted: Counter[str] = Counter()
        micro_steps = manifest.get("micro_steps", 1)
        once = set(ops_in_order(spread.program, [op for op in spread.program.ops if op.place.gates]))
        collectives = {op_type for op_type in {op.type for op in line.ops} if table.row(op_type).collective}
        for op, guard in zip(line.ops, line.guards):
            runs = 1 if op in once else micro_steps  # both branches of a condition count, and a loop's body once
            if op.type in collectives:
                self.collectives.append((op, guard, runs))
            elif (cost := table.flops(op, line.variables, batch)) is None or op.type in ("while", "recurrent"):
                self.uncosted[op.type] += 1
            else:
                self.flops[guard] += cost * runs

        trained = line.state.keys() | manifest.get("state", {}).keys()
        buckets = {name for op in line.ops if "FusedOutput" in op.outputs for name in op.outputs["FusedOutput"]}
        self.gradients = frozenset(
            name for name in line.temporaries if table.GRAD in name and forward_name(name) in trained
        )
        self.activations = frozenset(line.temporaries).difference(self.gradients, buckets)
        self.model, self.accumulators, self.optimizer = (
            _Held({name: line.state[name] for name in names}, spread.optional) for names in _roles_of_state(line)
        )
        self.is_backward = [bool(op.role & Role.BACKWARD) for op in line.ops]
        parameters = _parameters([line.variables[name] for name in self.model.sizes])
        self.elements = _Held({var.name: var.elements() for var in parameters}, spread.optional)

    def measure(self, rank: int) -> RankCosts:
        line, guards = self.timeline, self.spread.guards(rank)
        own = self.spread.own(guards)
        rings = defaultdict[str, Traffic](Traffic)
        for op, guard, runs in self.collectives:
            if guard in guards:
                self._count(op, runs, rank, rings[str(op.attr("ring_id", 0))])
        model, accumulators, optimizer = self.model.of(own), self.accumulators.of(own), self.optimizer.of(own)
        state, total = model + accumulators + optimizer, line.alive(guards) or [0]
        stretch = -(-len(total) // CURVE_POINTS)
        return RankCosts(
            rank,
            self.elements.of(own),
            model,
            accumulators + max(line.alive(guards, self.gradients), default=0),
            optimizer,
            max(line.alive(guards, self.activations), default=0),
            state + max(total),
            sum(self.flops[guard] for guard in guards),
            dict(rings),
            array("d", [state + max(total[at : at + stretch]) for at in range(0, len(total), stretch)]),
            _extent(list(compress(self.is_backward, line.runs(guards)))),
        )

    def _count(self, op: Op, runs: int, rank: int, traffic: Traffic) -> None:
        variables = self.timeline.variables
        size = sum(variables[name].nbytes(self.batch) for name in op.reads or op.writes if name in variables)
        group = group_of(self.manifest.get("rings", {}), op.attr("ring_id"), rank)
        exchange, sent = exchange_of(op), size
        if group is not None and exchange is not None:
            passes = {"all_reduce": 2, "all_gather": len(group)}.get(exchange.kind, 1)
            sent = size * passes * (len(group) - 1) // len(group)
        traffic.collectives += runs
        traffic.payload_bytes += size * runs
        traffic.sent_bytes += sent * runs


def _extent(flags: list[bool]) -> tuple[float, float] | None:
    return (flags.index(True) / len(flags), 1 - flags[::-1].index(True) / len(flags)) if any(flags) else None


def _roles_of_state(line: Timeline) -> tuple[list[str], list[str], list[str]]:
    """The model's; the accumulators of gradients; and the state that only the update uses, or that a pass added."""
    ops, later = [op for op in line.ops if not op.blocks and op.type != "nop"], Role.OPTIMIZE | Role.SCHEDULE
    of_model = set[str]().union(*[op.reads for op in ops if not op.role & later])
    of_update = set[str]().union(*[op.reads for op in ops if op.role & later])
    state = [line.variables[name] for name in line.state]
    by_mark = bool(of_update) and any(var.is_parameter for var in state)  # no file before Paddle 2 marks them
    model, accumulators, optimizer = roles = list[str](), list[str](), list[str]()
    for var in state:
        name = var.name
        if table.GRAD in name:
            accumulators.append(name)
        elif var.inserted or (name not in of_model and (not var.is_parameter if by_mark else name in of_update)):
            optimizer.append(name)
        else:
            model.append(name)
    return roles


def _parameters(model: list[Var]) -> list[Var]:
    """Files before Paddle 2 do not mark them."""
    return [var for var in model if var.is_parameter] or model
