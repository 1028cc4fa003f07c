"""A diff as rows of code, for any format: `+` inserted, `-` removed, `~` changed, `>` moved."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from meshpass.diffing import Change, Diff, VariableChange, op_text, role_name
from meshpass.diffing.comparison import PROGRAMS
from meshpass.diffing.folding import repeats, variable_groups
from meshpass.diffing.op_text import arrow_pieces, op_pieces
from meshpass.diffing.variable_text import facts, variable_text
from meshpass.ir import Role
from meshpass.text import counted, elided, printable

from .lines import Piece

MARKS = {"inserted": "+", "removed": "-", "changed": "~", "moved": ">", "same": " ", "folded": " "}


class DiffRow(NamedTuple):
    kind: str  # a key of MARKS, or "heading"
    pieces: Sequence[Piece]
    depth: int = 0
    note: str = ""
    times: int = 1  # how many changes it stands for


def rows(diff: Diff, *, full: bool, context: int = 3) -> Iterator[DiffRow]:
    """Unless `full`, a change that repeats has one row, where it first occurs."""
    for program in PROGRAMS:
        yield from _op_rows([change for change in diff.ops if change.program == program], full, context)
        if variables := [change for change in diff.variables if change.program == program]:
            yield _heading(f"{program}: variables")
            yield from map(_variable_row, ([change] for change in variables) if full else variable_groups(variables))


def _op_rows(ops: list[Change], full: bool, context: int) -> Iterator[DiffRow]:
    changed = [at for at, change in enumerate(ops) if change.is_change]
    firsts = None if full else repeats(ops[at] for at in changed)
    counts = {at: 1 if firsts is None else len(firsts.get(ops[at].op, ())) for at in changed}
    shown = {at for at in changed if counts[at]}
    for at in list(shown):
        for near in (range(at - 1, max(at - context, 0) - 1, -1), range(at + 1, min(at + context + 1, len(ops)))):
            shown.update(takewhile(lambda other: ops[other].kind == "same", near))
    last = -1
    for at in sorted(shown):
        if last < 0 or at > last + 1:
            folded = sum(between in counts for between in range(last + 1, at))
            if folded:
                yield _folded(folded, ops[at].depth)
            if not folded or last < 0 or (ops[at].op.role ^ ops[last].op.role) & ~Role.LOSS:
                change = next(ops[later] for later in range(at, len(ops)) if later in counts)
                role = role_name(change.op.role)
                yield _heading(f"{change.program}: block {change.block}, op {change.position}, {role}")
        yield _op_row(ops[at], counts.get(at, 1))
        last = at
    if folded := sum(at > last for at in changed):
        yield _folded(folded, 0)


def _heading(text: str) -> DiffRow:
    return DiffRow("heading", [("heading", f"@@ {text} @@")])


def _folded(count: int, depth: int) -> DiffRow:
    return DiffRow("folded", [("faint", f"... {counted(count, 'repeat')}")], depth)


def _op_row(change: Change, count: int) -> DiffRow:
    pieces: Sequence[Piece]
    if change.kind in ("changed", "moved"):
        pieces = op_pieces(change.op, change.before, change.edits)
    else:
        pieces = [(change.kind, op_text(change.op))]
    note = "; ".join(": ".join(filter(None, origin)) for origin in change.origins)
    return DiffRow(change.kind, pieces, change.depth, printable(note), count)


def _variable_row(group: list[VariableChange]) -> DiffRow:
    change, alike = group[0], len(group) > 1
    names = printable(elided([each.var.name for each in group]) if alike else change.var.name)
    if change.before is None:
        lifetime = "persistable" if change.var.persistable else "temporary"
        text = f"{names}: {lifetime}" if alike else variable_text(change.var)
        return DiffRow(change.kind, [(change.kind, text)], times=len(group))
    pieces: list[Piece] = [("plain", f"{names}:")]
    was = facts(change.before)._asdict()
    for name, now in facts(change.var)._asdict().items():
        if name == "mapping" and name in change.edits and not was[name]:
            pieces += [("plain", " annotated "), ("new", now)]
        elif name in change.edits:
            absent = "temporary" if name == "persistable" else ""
            pieces += [("plain", " "), *arrow_pieces(was[name] or absent, now or absent)]
        elif now and name != "mesh" and not alike:
            pieces.append(("plain", f" {now}"))
    return DiffRow(change.kind, pieces, times=len(group))
