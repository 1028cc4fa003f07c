"""Each gradient is summed exactly once before the update uses it: over the replicas, and over stages that share it."""

import math
from collections.abc import Callable, Container, Hashable, Iterator
from functools import cache
from typing import NamedTuple

from .. import ops as table
from ..analysis.dataflow import ORDERING, flow_of
from ..analysis.phases import Phase, phases
from ..analysis.step import LOSS_SCALING
from ..ir import BATCH_AXIS, Op, Program, Var
from ..ir.identity import gradients_in
from ..ir.layout import Reduction
from ..ops import Trait, exchange_of
from .finding import Diagnostic


class Sum(NamedTuple):
    """One reduction, as a rank sees it."""

    among: Hashable  # the same for two reductions that add up the same replicas
    replicas: int
    received: bool  # False where the result went to another rank


_FUSING = table.types_with(Trait.FUSES)
History = tuple[Sum, ...]
Expected = Callable[[str], int | None] | None  # by parameter, how many ranks have a summand, if a manifest says


def gradient_diagnostics(
    program: Program, sum_of: Callable[[Op], Sum | None], axis: str, expected: Expected, local: Container[str]
) -> Iterator[Diagnostic]:
    """`program` is unfolded. `local` is not to be summed."""
    flow, values = flow_of(program), gradients_in(program)
    phase, _ = phases(program, flow)
    carried: dict[str, set[History]] = {}
    views: dict[str, tuple[str, ...]] = {}
    uses: dict[str, tuple[Op, History]] = {}
    for op in flow.ops:
        if op.type in _FUSING:
            views[op.output("FusedOutput") or ""] = op.outputs.get("Output", ())
            _pass_on(carried, op.inputs.get("Input", ()), op.outputs.get("Output", ()))
        elif not carried and phase[op] is Phase.FORWARD:
            continue
        elif op.type in LOSS_SCALING:
            _pass_on(carried, op.inputs.get("X", ()), op.outputs.get("Out", ()))
        elif (exchange := exchange_of(op)) is not None and op.reads and op.writes:
            targets = views.get(op.writes[0], op.writes)
            _pass_on(carried, views.get(op.reads[0], op.reads), targets)
            added = sum_of(op) if exchange.reduction is Reduction.SUM else None
            for name in targets:
                if added is not None and name in carried:
                    if any(added.among == earlier.among for history in carried[name] for earlier in history):
                        yield Diagnostic("gradient", op, f"sums {name} over the {_members(axis)} a second time")
                    else:
                        carried[name] = {(*history, added) for history in carried[name]}
        elif op.type not in ORDERING:
            read = [name for name in flow.reads[op] if name in carried]
            if phase[op] is Phase.UPDATE and (op.origin is None or not _carries(op.type)):
                for name in read:
                    uses.setdefault(values.get(name, name), (op, min(carried[name], key=len)))
            histories = {history for name in read for history in carried[name]} if _carries(op.type) else set()
            is_new = not histories and phase[op] is Phase.BACKWARD
            if is_new and (table.is_gradient(op.type) or op.origin is None):
                histories = {()}
            for name in flow.writes[op]:
                if histories:
                    carried[name] = histories
                else:
                    carried.pop(name, None)
    yield from _unsummed({name: use for name, use in uses.items() if name not in local}, axis, expected)
    for name in carried:
        var = program.vars.get(name)
        if var is not None and _may_accumulate(var) and (writers := flow.writers(name)):
            yield Diagnostic("gradient", writers[0], f"adds gradients to {name}, which is not cleared after the update")


def _may_accumulate(var: Var) -> bool:
    """State that a pass added, other than a master, which an update by hand adds gradients to for good."""
    is_master = var.identity.stands_for is not None and var.identity.gradient_of is None
    return var.persistable and var.inserted and not is_master


@cache
def _carries(op_type: str) -> bool:
    """Whether the op's result is still the gradient in its slot X, or the sum of those there."""
    row = table.row(op_type)
    keeps = {Trait.LINEAR, Trait.MULTIPLIES, Trait.CLAMPS, Trait.CLIPS_BY_NORM}
    return not (table.is_gradient(op_type) or row.reduces or keeps.isdisjoint(row.traits))


def _pass_on(carried: dict[str, set[History]], sources: tuple[str, ...], targets: tuple[str, ...]) -> None:
    for source, target in zip(sources, targets):
        if source in carried:
            carried[target] = carried[source]
        else:
            carried.pop(target, None)


def _members(axis: str) -> str:
    return "replicas" if axis == BATCH_AXIS else "stages"


def _unsummed(uses: dict[str, tuple[Op, History]], axis: str, expected: Expected) -> Iterator[Diagnostic]:
    some_are_summed = any(history for _, history in uses.values())
    for name, (op, history) in uses.items():
        count, uses_it = math.prod(each.replicas for each in history), f"uses the gradient of {name}"
        if not all(each.received for each in history):
            yield Diagnostic("gradient", op, f"{uses_it}, which was reduced to another rank")
        elif expected is None:
            if some_are_summed and not history:
                yield Diagnostic("gradient", op, f"{uses_it}, which unlike others is never reduced", "warning")
        elif expected(name) not in (None, count):
            how = (
                f"is summed over {count} {_members(axis)}, not {expected(name)}"
                if history
                else f"is never summed over {axis}"
            )
            yield Diagnostic("gradient", op, f"{uses_it}, which {how}")
