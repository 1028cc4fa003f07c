"""One rank's memory, arithmetic and traffic."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from meshpass import ops as table
from meshpass.analysis.collectives import exchange_of, group_of
from meshpass.analysis.memory import timeline
from meshpass.analysis.step import forward_name
from meshpass.ir import Op, Program, Role, Shape, Var, VarKind
from meshpass.ir.attrs import GATE, MASTER_OF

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


class Meter:
    def __init__(self, manifest: dict[str, Any], batch: int, shapes: Mapping[str, Shape]) -> None:
        self.manifest, self.batch, self.shapes = manifest, batch, shapes
        self.micro_steps: int = manifest.get("micro_steps", 1)
        self.uncosted: Counter[str] = Counter()

    def measure(self, rank: int, program: Program) -> RankCosts:
        variables = {name: var for block in reversed(program.blocks) for name, var in block.vars.items()}
        variables |= {n: variables[n].replace(shape=shape) for n, shape in self.shapes.items() if n in variables}
        flops, rings = 0, defaultdict[str, Traffic](Traffic)
        for op, runs in _runs(program, 0, self.micro_steps):
            if table.row(op.type).collective:
                self._count(op, runs, rank, variables, rings[str(op.attr("ring_id", 0))])
            elif (cost := table.flops(op, variables, self.batch)) is None or op.type in ("while", "recurrent"):
                self.uncosted[op.type] += 1
            else:
                flops += cost * runs

        state = {name: var for name, var in variables.items() if var.persistable and var.kind == VarKind.DENSE}
        accumulators, optimizer = _roles_of_state(program, state)
        model = [var for name, var in state.items() if name not in optimizer and name not in accumulators]
        line = timeline(program, self.batch, self.shapes)
        trained = state.keys() | self.manifest.get("state", {}).keys()
        buckets = {name for op in line.ops for name in op.outputs.get("FusedOutput", ())}
        gradients = {name for name in line.lifetimes if table.GRAD in name and forward_name(name) in trained}
        total = line.temporaries or [0]
        stretch = -(-len(total) // CURVE_POINTS)
        return RankCosts(
            rank,
            sum(var.elements() for var in _parameters(model)),
            sum(var.nbytes() for var in model),
            sum(state[name].nbytes() for name in accumulators) + max(line.alive(gradients), default=0),
            sum(state[name].nbytes() for name in optimizer),
            max(line.alive(line.lifetimes.keys() - gradients - buckets), default=0),
            line.state + max(total),
            flops,
            dict(rings),
            array("d", [line.state + max(total[at : at + stretch]) for at in range(0, len(total), stretch)]),
            _backward(line.ops),
        )

    def _count(self, op: Op, runs: int, rank: int, variables: dict[str, Var], traffic: Traffic) -> None:
        size = sum(variables[name].nbytes(self.batch) for name in op.reads or op.writes if name in variables)
        group = group_of(self.manifest.get("rings", {}), op.attr("ring_id"), rank)
        exchange, sent = exchange_of(op), size
        if group is not None and exchange is not None:
            passes = {"all_reduce": 2, "all_gather": len(group)}.get(exchange.kind, 1)
            sent = size * passes * (len(group) - 1) // len(group)
        traffic.collectives += runs
        traffic.payload_bytes += size * runs
        traffic.sent_bytes += sent * runs


def _runs(program: Program, block: int, times: int) -> Iterator[tuple[Op, int]]:
    """Each op, and how often it runs in an update. Both branches of a condition count, and a loop's body once."""
    for op in program.blocks[block].ops:
        yield op, times
        for inner in op.blocks:
            yield from _runs(program, inner, 1 if GATE in op.attrs else times)


def _backward(ops: list[Op]) -> tuple[float, float] | None:
    found = [at for at, op in enumerate(ops) if op.role & Role.BACKWARD]
    return (found[0] / len(ops), (found[-1] + 1) / len(ops)) if found else None


def _roles_of_state(program: Program, state: dict[str, Var]) -> tuple[set[str], set[str]]:
    """The accumulators of gradients; and the state that only the update uses, or that a pass added."""
    accumulators = {name for name in state if forward_name(name) != name}
    of_model: set[str] = set()
    of_update: set[str] = set()
    for op in program.all_ops():
        if not op.blocks and op.type != "nop":
            (of_update if op.role & (Role.OPTIMIZE | Role.SCHEDULE) else of_model).update(op.reads)
    added = {name for name, var in state.items() if var.inserted or MASTER_OF in var.attrs}
    kept = {name for name in of_update - of_model if name in state and not state[name].is_parameter}
    return accumulators, (added | kept) - accumulators


def _parameters(model: list[Var]) -> list[Var]:
    """Files before Paddle 2 do not mark them."""
    return [var for var in model if var.is_parameter] or model
