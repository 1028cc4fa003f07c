"""Which ops draw numbers that the file does not fix."""

from .. import ops as table
from ..ir import Op
from ..ops import Trait
from .dataflow import Flow


def shared_seed(op: Op) -> str | None:
    """The variable from which a dropout takes its seed."""
    return op.input("Seed") if table.has(op, Trait.TAKES_SEED) else None


def has_fixed_seed(op: Op, flow: Flow | None = None) -> bool:
    """Whether the op draws the same numbers in every process. Paddle takes a seed of 0 to mean a new draw."""
    if table.has(op, Trait.DROPS_INSIDE):
        return table.seed_input(op) is not None
    if (seed := shared_seed(op)) is not None:
        source = flow.producer(seed, op) if flow is not None else None
        return flow is not None and (source is None or not draws_anew(source, flow))
    return bool(op.attr("seed")) and bool(op.attr("fix_seed", True))


def is_switched_off(op: Op) -> bool:
    """Whether a random op is in test mode, or drops nothing."""
    return bool(op.attr("is_test")) or op.attr(table.dropout_attr(op)) == 0


def draws_anew(op: Op, flow: Flow | None = None) -> bool:
    """Whether the op may give other values in another process. An unknown op may if it has a seed."""
    if table.is_gradient(op.type) or is_switched_off(op) or table.effect(op) is table.Effect.PURE:
        return False
    random = table.row(op.type).is_random or (not table.is_known(op.type) and "seed" in op.attrs)
    return random and not has_fixed_seed(op, flow)


def may_draw(op: Op) -> bool:
    """Whether the op is unknown, and nothing shows that equal operands give it equal results in every process."""
    if table.is_known(op.type) or table.is_gradient(op.type):
        return False
    return not (table.has(op, Trait.INPUT) or "ring_id" in op.attrs or has_fixed_seed(op))


def may_differ(op: Op) -> bool:
    """Whether an op of startup is not known to give the same values everywhere, whatever its seed."""
    return table.row(op.type).effect is table.Effect.RANDOM or not table.is_known(op.type)


def drawn_values(flow: Flow) -> dict[str, None]:
    """What startup makes from such ops, or in a sub-block that may hold one, in order.

    A seed that a pass draws is left out, since it is meant to differ between replicas.
    """
    drawn: dict[str, None] = {}
    for op in flow.ops:
        draws = may_differ(op) and not (table.has(op, Trait.DRAWS_SEED) and op.origin)
        if draws or op.blocks or not drawn.keys().isdisjoint(flow.reads[op]):
            drawn.update(dict.fromkeys(flow.writes[op]))
    return drawn
