"""The members of a group make the same collectives, in an order in which none waits for ever."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshpass import ops as table
from meshpass.analysis.collectives import Rings, exchange_of, group_of
from meshpass.check.finding import Flaw
from meshpass.diffing.text import elided
from meshpass.ir import Op, Program
from meshpass.ir.variable import dtype_name


class Call(NamedTuple):
    """A collective. All but its last field must be the same on every member."""

    ring: object
    operation: str
    root: int | None
    dtype: str
    shape: list[int]
    tensors: tuple[str, ...]
    conditions: tuple[str, ...]
    op: Op


def calls_of(program: Program, block: int = 0, conditions: tuple[str, ...] = ()) -> Iterator[Call]:
    """Those that passes inserted. The rings of any other are not known."""
    variables = program.visible(block)
    parts: dict[str | None, tuple[str, ...]] = {}
    for op in program.blocks[block].ops:
        if op.type == "coalesce_tensor":
            parts[op.output("FusedOutput")] = op.reads
        elif table.row(op.type).collective and op.origin is not None:
            exchange, name = exchange_of(op), next(iter(op.reads + op.writes), "")
            operation = f"{exchange.kind} {exchange.how}".strip() if exchange else op.type
            dtype, shape = (variables[name].dtype, variables[name].shape) if name in variables else (None, ())
            root, tensors = exchange and exchange.root, parts.get(name, (name,))
            alone = Op(op.type, op.inputs, op.outputs, op.attrs)  # the op's bytes would keep its whole file in memory
            yield Call(op.attr("ring_id"), operation, root, dtype_name(dtype), list(shape), tensors, conditions, alone)
        for inner in op.blocks:
            yield from calls_of(program, inner, (*conditions, op.input("Cond") or op.input("Condition") or op.type))


def collective_flaws(calls: list[list[Call]], rings: Rings) -> Iterator[tuple[int, Flaw]]:
    """With its rank, the first place at which the ranks go apart. All that follows would be out of step."""
    done = [0] * len(calls)

    def waiting(rank: int) -> Call | None:
        return calls[rank][done[rank]] if done[rank] < len(calls[rank]) else None

    groups: dict[tuple[str, int], Sequence[int]] = {
        (ring, rank): group for ring, listed in rings.items() for group in listed for rank in group
    }
    ready = list(reversed(range(len(calls))))
    while ready:
        if (call := waiting(rank := ready.pop())) is None:
            continue
        group = groups.get((str(call.ring), rank))
        if group is None:
            yield (
                rank,
                Flaw("collective", call.op, f"uses ring {call.ring}, where the manifest has no group for this rank"),
            )
            return
        others = [waiting(member) for member in group]
        if any(other is None or other.ring != call.ring for other in others):
            continue
        if call.root is not None and not 0 <= call.root < len(group):
            yield rank, Flaw("collective", call.op, f"has the root {call.root}, outside its group of {len(group)}")
            return
        if (odd := _odd_one(group, [other for other in others if other])) is not None:
            yield odd
            return
        for member in group:
            done[member] += 1
        ready += group
    for rank in range(len(calls)):
        if (call := waiting(rank)) is not None:
            for member in group_of(rings, call.ring, rank) or ():
                if (other := waiting(member)) is None or other.ring != call.ring:
                    there = f"waits on ring {other.ring} at {other.op}" if other else "makes no further collective"
                    yield rank, Flaw("collective", call.op, f"would hang on ring {call.ring}: rank {member} {there}")
                    return


def _odd_one(group: Sequence[int], calls: list[Call]) -> tuple[int, Flaw] | None:
    """The member that differs from most of the others."""
    keys = [call[:-1] for call in calls]
    if keys.count(keys[0]) == len(keys):
        return None
    usual = keys.index(max(keys, key=keys.count))
    odd = next(index for index, key in enumerate(keys) if key != keys[usual])
    differences = [
        f"{field} {_shown(here)} against {_shown(there)}"
        for field, here, there in zip(Call._fields, keys[odd], keys[usual])
        if here != there
    ]
    message = f"meets another collective on rank {group[usual]}: {'; '.join(differences)}"
    return group[odd], Flaw("collective", calls[odd].op, message)


def _shown(value: object) -> str:
    return f"({elided(value)})" if isinstance(value, tuple) else str(value)
