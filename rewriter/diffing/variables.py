"""Finds which variable of one program is which of the other, and how they differ."""

from collections import defaultdict
from collections.abc import Iterator

from ..ir import NO_VARIABLE, Var
from .align import Alignment
from .outline import Outline
from .result import VariableChange
from .variable_text import Facts, facts


def new_names(old: Outline, new: Outline, alignment: Alignment) -> dict[str, str]:
    """For each old name that lives on, its new name. No two share one."""
    common = old.names & new.names
    kept = common & (old.fixed | new.fixed) if alignment.renumbered else common
    taken, lost = kept | {NO_VARIABLE}, old.names - kept
    names = dict(zip(taken, taken))
    if not lost:
        return names

    def offer(was: str, now: str) -> None:
        if was in names or now in taken:
            return
        if was == now or not (was in old.fixed or now in new.fixed or (was in old.inserted) != (now in new.inserted)):
            names[was] = now
            taken.add(now)

    pairs = [(node.op, alignment.partners[node].op) for node in old.nodes if node in alignment.partners]
    pairs = [(a, b) for a, b in pairs if not lost.isdisjoint(a.reads + a.writes)]
    # A temporary is known by its writer, and failing that by its readers.
    for ours, theirs in [(a.outputs, b.outputs) for a, b in pairs] + [(a.inputs, b.inputs) for a, b in pairs]:
        for slot, arguments in ours.items():
            for was, now in zip(arguments, theirs.get(slot, ())):
                offer(was, now)

    # Variables that no op uses can be told apart only by their types, and then by their names.
    unused: dict[Facts, dict[str, None]] = defaultdict(dict)
    for var in new.vars:
        if var.name not in new.used and var.name not in taken and var.name not in new.fixed:
            unused[facts(var)][var.name] = None
    idle = [(var.name, unused[facts(var)]) for var in old.vars if var.name not in old.used and var.name not in names]
    for name, alike in idle:
        if name in alike:
            del alike[name]
            offer(name, name)
    for name, alike in idle:
        if alike and name not in names and name not in old.fixed:
            offer(name, alike.popitem()[0])
    for name in common & lost:
        offer(name, name)
    return names


def variable_changes(program: str, old: Outline, new: Outline, names: dict[str, str]) -> Iterator[VariableChange]:
    declared: dict[str | None, list[Var]] = defaultdict(list)  # several blocks may declare one name
    for var in reversed(old.vars):
        declared[names.get(var.name)].append(var)
    for var in new.vars:
        if not declared.get(var.name):
            yield VariableChange("inserted", program, var)
        elif edits := _edits(before := declared[var.name].pop(), var):
            yield VariableChange("changed", program, var, before, edits)
    left = {var for group in declared.values() for var in group}
    yield from (VariableChange("removed", program, var) for var in old.vars if var in left)


def _edits(before: Var, after: Var) -> tuple[str, ...]:
    if _stored(before) == _stored(after):
        return ()
    was, now = facts(before), facts(after)
    edits = [name for name, a, b in zip(Facts._fields, was, now) if a != b]
    # A new mapping brings its mesh with it.
    return tuple(name for name in edits if name != "mesh" or "mapping" not in edits)


def _stored(var: Var) -> tuple[object, ...]:
    return var.kind, var.dtype, var.shape, var.persistable, var.layout, var.attrs
