"""Which changes repeat. Two are alike when they differ only in the numbers within their variables' names."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import lru_cache

from ..ir import Op, Role, Slots
from ..ir.attrs import PASS
from .attributes import counts
from .result import Change, VariableChange
from .variable_text import facts

_NUMBER = re.compile(r"\d+")
_PER_TENSOR = frozenset({"seed", "root", "root_id"})  # attributes that differ from layer to layer, as names do


def repeats(changes: Iterable[Change]) -> dict[Op, list[Change]]:
    """For the first change of each kind, by its op: all those like it, itself included."""
    groups: defaultdict[Hashable, list[Change]] = defaultdict(list)
    for change in changes:
        groups[_likeness(change)].append(change)
    return {group[0].op: group for group in groups.values()}


def variable_groups(changes: Iterable[VariableChange]) -> list[list[VariableChange]]:
    """Grouped by what happened to them."""
    groups: defaultdict[Hashable, list[VariableChange]] = defaultdict(list)
    for change in changes:
        var, now = change.var, facts(change.var)._asdict()
        was = now if change.before is None else facts(change.before)._asdict()
        edits = tuple((name, was[name], now[name]) for name in change.edits)
        groups[change.program, change.kind, edits, not edits and (var.persistable, var.attr(PASS))].append(change)
    return list(groups.values())


@lru_cache(maxsize=2**16)
def pattern(text: str) -> str:
    return _NUMBER.sub("#", text)


def _likeness(change: Change) -> Hashable:
    """Of an op that both sides have, only what changed counts."""
    op, before = change.op, change.before
    causes = tuple((kind, origin and (origin.pass_name, pattern(origin.reason))) for kind, origin in change.causes)
    where = change.kind, change.program, change.depth, op.type, op.role, causes
    if change.origins and (change.program == "startup" or op.role & Role.OPTIMIZE):
        return where  # what a pass does for each parameter in turn
    if before is None:
        settings = (attr for name, attr in op.attrs.items() if counts(attr) and name not in _PER_TENSOR)
        return where, _operands(op.inputs), _operands(op.outputs), frozenset((a.name, repr(a.value)) for a in settings)
    return where, tuple(
        (part, name, _edited(before, part, name), _edited(op, part, name)) for part, name, _ in change.edits
    )


def _edited(op: Op, part: str, name: str) -> Hashable:
    if part == "attribute":
        return repr(op.attr(name))
    return op.type if part == "type" else _names((op.inputs if part == "input" else op.outputs).get(name, ()))


def _operands(slots: Slots) -> Hashable:
    return tuple([(slot, _names(names)) for slot, names in slots.items()])


def _names(names: tuple[str, ...]) -> Hashable:
    """A list grows with the layers, and its members depend on where a bucket or a segment happens to end."""
    return pattern(names[0]) if len(names) == 1 else bool(names)
