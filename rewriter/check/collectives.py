"""The members of a group make the same collectives, in an order in which none waits for ever."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import ops as table
from ..ir import Op, Program, dtype_name
from ..ir.manifest import Rings, group_of
from ..ops import Trait, exchange_of
from ..text import elided


class CollectiveCall(NamedTuple):
    """A collective. All but its last field must be the same on every member."""

    ring: int
    operation: str
    root: int | None
    dtype: str
    shape: list[int]
    tensors: tuple[str, ...]
    conditions: tuple[str, ...]
    micro_batch: int | None  # in a pipeline's schedule
    op: Op


Divergence = tuple[int, Op, str]  # a rank, its op, and what is wrong with it


def calls_of(program: Program, block: int = 0, conditions: tuple[str, ...] = ()) -> Iterator[CollectiveCall]:
    """Those that passes inserted. The rings of any other are not known."""
    variables = program.visible(block)
    views: dict[str | None, tuple[str, ...]] = {}
    for op in program.blocks[block].ops:
        if table.has(op, Trait.FUSES):
            views[op.output("FusedOutput")] = op.reads
        elif table.row(op.type).collective and op.origin is not None:
            exchange, name = exchange_of(op), next(iter(op.reads + op.writes), "")
            operation = str(exchange or op.type)
            dtype, shape = (variables[name].dtype, variables[name].shape) if name in variables else (None, ())
            root, tensors = exchange and exchange.root, views.get(name, (name,))
            alone = Op(op.type, op.inputs, op.outputs, op.attrs)  # the op's bytes would keep its whole file in memory
            yield CollectiveCall(
                op.attr("ring_id"), operation, root, dtype_name(dtype), list(shape), tensors, conditions, None, alone
            )
        for inner in op.blocks:
            yield from calls_of(program, inner, (*conditions, op.input("Cond") or op.input("Condition") or op.type))


def first_divergence(calls: list[Sequence[CollectiveCall]], rings: Rings) -> Divergence | None:
    """The first place at which the ranks go apart. All that follows would be out of step."""
    done = [0] * len(calls)

    def waiting(rank: int) -> CollectiveCall | None:
        return calls[rank][done[rank]] if done[rank] < len(calls[rank]) else None

    groups = {(ring, rank): group for ring, listed in rings.items() for group in listed for rank in group}
    arrived: Counter[tuple[int, int]] = Counter()  # by ring and first member, how many of a group wait on that ring
    ready = list(reversed(range(len(calls))))
    while ready:
        if (call := waiting(rank := ready.pop())) is None:
            continue
        group = groups.get((call.ring, rank))
        if group is None:
            return rank, call.op, f"uses ring {call.ring}, where the manifest has no group for this rank"
        arrived[call.ring, group[0]] += 1
        if arrived[call.ring, group[0]] < len(group):
            continue
        del arrived[call.ring, group[0]]
        if call.root is not None and not 0 <= call.root < len(group):
            return rank, call.op, f"has the root {call.root}, outside its group of {len(group)}"
        if (odd := _odd_one(group, [calls[member][done[member]] for member in group])) is not None:
            return odd
        for member in group:
            done[member] += 1
        ready += group
    for rank in range(len(calls)):
        if (call := waiting(rank)) is not None:
            for member in group_of(rings, call.ring, rank) or ():
                if (other := waiting(member)) is None or other.ring != call.ring:
                    there = f"waits on ring {other.ring} at {other.op}" if other else "makes no further collective"
                    return rank, call.op, f"would hang on ring {call.ring}: rank {member} {there}"
    return None


def _odd_one(group: Sequence[int], calls: list[CollectiveCall]) -> Divergence | None:
    """The member that differs from most of the others."""
    keys = [call[:-1] for call in calls]
    if keys.count(keys[0]) == len(keys):
        return None
    usual = keys.index(max(keys, key=keys.count))
    odd = next(index for index, key in enumerate(keys) if key != keys[usual])
    differences = [
        f"{field} {_shown(here)} against {_shown(there)}"
        for field, here, there in zip(CollectiveCall._fields, keys[odd], keys[usual])
        if here != there
    ]
    return group[odd], calls[odd].op, f"meets another collective on rank {group[usual]}: {'; '.join(differences)}"


def _shown(value: object) -> str:
    return f"({elided(value)})" if isinstance(value, tuple) else str(value)
