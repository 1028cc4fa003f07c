"""Compares two jobs' programs, op by op."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

from ..ir import Op, Origin, Program
from .align import align
from .edits import find_edits
from .outline import Node, Outline
from .result import Cause, Change, Diff, Kind
from .variables import new_names, variable_changes

PROGRAMS = ("main", "startup")


def compare(
    before: Mapping[str, Program],
    after: Mapping[str, Program],
    explain_removed: Callable[[Op], Origin | None] = lambda op: None,
    *,
    derived: bool = False,
) -> Diff:
    """The programs are keyed "main" and "startup"; one that is missing counts as empty."""
    ops: list[Change] = []
    sides = []
    for program in PROGRAMS:
        old, new = (Outline(side.get(program) or Program.empty()) for side in (before, after))
        alignment = align(old, new, derived)
        partners = alignment.partners
        names = new_names(old, new, alignment)
        steady = _steady(new, partners)
        for node, is_new in _reading_order(old, new, partners, steady):
            op, was = node.op, partners[node].op if node in partners else None
            edits = () if was is None or (was is op and not alignment.renumbered) else find_edits(was, op, names)
            if was is None:
                causes = _blame("inserted", op.origin) if is_new else _blame("removed", explain_removed(op))
            else:
                causes = _causes(node, partners, moved=node not in steady, changed=bool(edits))
            kind = causes[0].kind if causes else "same"
            ops.append(Change(kind, program, node.block, node.position, node.depth, op, was, edits, causes))
        sides.append((program, old, new, names))
    return Diff(tuple(ops), lambda: (change for each in sides for change in variable_changes(*each)))


def _steady(new: Outline, partners: dict[Node, Node]) -> set[Node]:
    """The new ops that did not move: in each block, the most that kept both their block and their order."""
    stayed: dict[int, list[Node]] = defaultdict(list)
    for node in new.nodes:
        was = partners.get(node)
        if was and was.branch == node.branch and (was.owner and partners.get(was.owner, was)) is node.owner:
            stayed[node.block].append(node)
    return {nodes[at] for nodes in stayed.values() for at in _longest_rise([partners[node].position for node in nodes])}


def _longest_rise(values: list[int]) -> Iterator[int]:
    """The indices of a longest increasing subsequence, last first."""
    ends: list[int] = []  # for each length, the least value that ends a rise so long
    lengths = []
    for value in values:
        length = bisect_left(ends, value)
        ends[length : length + 1] = [value]
        lengths.append(length)
    wanted = len(ends) - 1
    for index in reversed(range(len(values))):
        if lengths[index] == wanted:
            yield index
            wanted -= 1


def _reading_order(
    old: Outline, new: Outline, partners: dict[Node, Node], steady: set[Node]
) -> Iterator[tuple[Node, bool]]:
    """The new ops (True), with each removed op (False) after the op that it followed."""
    removed: dict[Node | None, list[Node]] = defaultdict(list)
    anchor = None
    for node in old.nodes:
        if node not in partners:
            removed[anchor].append(node)
        elif partners[node] in steady:
            anchor = partners[node]
    waiting = removed[None][::-1]
    for node in new.nodes:
        while waiting and waiting[-1].depth >= node.depth:  # an outer op waits for the end of a sub-block
            yield waiting.pop(), False
        yield node, True
        if node in removed:
            waiting += reversed(removed[node])
    yield from ((node, False) for node in reversed(waiting))


def _causes(node: Node, partners: dict[Node, Node], moved: bool, changed: bool) -> tuple[Cause, ...]:
    if not (moved or changed):
        return ()
    earlier, now = partners[node].op.changes, node.op.changes
    editors = now[len(earlier) :] if now[: len(earlier)] == earlier else now
    causes = _blame("moved", *(_wrappers(node, partners) or editors)) if moved else ()
    return causes + _blame("changed", *editors) if changed else causes


def _wrappers(node: Node, partners: dict[Node, Node]) -> list[Origin]:
    """The origins of the inserted ops around this one, nearest first."""
    origins = []
    owner = node.owner
    while owner and owner not in partners and (origin := owner.op.origin):
        origins.append(origin)
        owner = owner.owner
    return origins


@lru_cache(maxsize=1024)
def _blame(kind: Kind, *origins: Origin | None) -> tuple[Cause, ...]:
    return tuple(Cause(kind, origin) for origin in origins) or (Cause(kind, None),)
