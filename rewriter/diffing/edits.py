"""How two ops that were paired differ."""

from collections.abc import Mapping, Sequence
from itertools import compress, count
from operator import ne
from typing import Any

from ..ir import Op, Slots
from .attributes import counts
from .op_text import FieldChange, Part


def find_edits(before: Op, after: Op, names: Mapping[str, str]) -> tuple[FieldChange, ...]:
    """`names` gives the new name of each old variable."""
    edits = [FieldChange("type")] if before.type != after.type else []
    if before.outputs is not after.outputs or tuple(map(names.get, before.writes)) != after.writes:
        edits += _slot_edits("output", before.outputs, after.outputs, names)
    if before.inputs is not after.inputs or tuple(map(names.get, before.reads)) != after.reads:
        edits += _slot_edits("input", before.inputs, after.inputs, names)
    if before.attrs is after.attrs:
        return tuple(edits)
    old, new = before.attrs, after.attrs
    differing = [attr for name, attr in (old | new).items() if old.get(name) is not attr or name not in new]
    for attr in filter(counts, differing):
        name = attr.name
        was, now = old.get(name), new.get(name)
        if was is None or now is None:
            edits.append(FieldChange("attribute", name))
        elif not _same_value(was.value, now.value, names):
            lists = isinstance(was.value, Sequence) and isinstance(now.value, Sequence)
            edits.append(FieldChange("attribute", name, _first_difference(was.value, now.value) if lists else 0))
    return tuple(edits)


def _slot_edits(part: Part, before: Slots, after: Slots, names: Mapping[str, str]) -> list[FieldChange]:
    edits: list[FieldChange] = []
    for slot in before if before.keys() == after.keys() else before | after:
        expected, found = tuple(map(names.get, before.get(slot, ()))), after.get(slot, ())
        if expected != found:
            edits.append(FieldChange(part, slot, _first_difference(expected, found)))
    return edits


def _same_value(was: Any, now: Any, names: Mapping[str, str]) -> bool:
    if was == now:
        return True
    if isinstance(was, tuple) and isinstance(now, tuple):
        return len(was) == len(now) and all(_same_value(a, b, names) for a, b in zip(was, now))
    if isinstance(was, str):  # some attributes name variables
        return bool(names.get(was) == now)
    return repr(was) == repr(now)  # NaN


def _first_difference(a: Sequence[Any], b: Sequence[Any]) -> int:
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))
