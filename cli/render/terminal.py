"""The diff as code: `+` inserted, `-` removed, `~` changed, `>` moved."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from meshpass.cli.render.lines import Page, Piece
from meshpass.diffing import Change, Diff, VariableChange, op_text, printable, variable_text
from meshpass.diffing.attributes import role_name
from meshpass.diffing.comparison import PROGRAMS
from meshpass.diffing.op_text import arrow_pieces, op_pieces
from meshpass.diffing.text import elided
from meshpass.diffing.variable_text import facts, mapping_text

_MARKS = {"inserted": "+", "removed": "-", "changed": "~", "moved": ">", "same": " "}


def print_diff(diff: Diff, context: int = 3) -> None:
    """Prints nothing when nothing differs."""
    page = Page()
    for program in PROGRAMS:
        ops = [change for change in diff.ops if change.program == program]
        for hunk in _hunks(ops, context):
            first = next(change for change in hunk if change.kind != "same")
            where = f"block {first.block}, op {first.position}, {role_name(first.op.role)}"
            page.line(f"@@ {program}: {where} @@", "heading")
            for change in hunk:
                _print_op(page, change)
        if variables := [change for change in diff.variables if change.program == program]:
            page.line(f"@@ {program}: variables @@", "heading")
            _print_variables(page, variables)


def _hunks(ops: list[Change], context: int) -> Iterator[list[Change]]:
    spans: list[list[int]] = []
    for index, change in enumerate(ops):
        if change.kind == "same":
            continue
        if spans and index - context <= spans[-1][1]:
            spans[-1][1] = index + context + 1
        else:
            spans.append([max(index - context, 0), index + context + 1])
    return (ops[start:end] for start, end in spans)


def _print_op(page: Page, change: Change) -> None:
    pieces: Sequence[Piece]
    if change.kind in ("changed", "moved"):
        pieces = op_pieces(change.op, change.before, change.edits)
    else:
        pieces = [(change.kind, op_text(change.op))]
    note = "; ".join(": ".join(filter(None, origin)) for origin in change.origins)
    page.code((change.kind, _MARKS[change.kind]), change.depth, pieces, printable(note))


def _print_variables(page: Page, changes: list[VariableChange]) -> None:
    # The first annotation touches nearly every variable, so those are listed by mapping.
    annotated: dict[str, list[str]] = defaultdict(list)
    for change in changes:
        if change.before and change.edits == ("mapping",) and not mapping_text(change.before):
            annotated[mapping_text(change.var)].append(printable(change.var.name))
        else:
            page.code((change.kind, _MARKS[change.kind]), 0, _variable_pieces(change))
    for mapping, names in annotated.items():
        page.code(("changed", _MARKS["changed"]), 0, [("plain", f"{elided(names)}: annotated "), ("new", mapping)])


def _variable_pieces(change: VariableChange) -> list[Piece]:
    if change.before is None:
        return [(change.kind, variable_text(change.var))]
    pieces: list[Piece] = [("plain", f"{printable(change.var.name)}:")]
    was = facts(change.before)._asdict()
    for name, now in facts(change.var)._asdict().items():
        if name in change.edits:
            absent = "temporary" if name == "persistable" else ""
            pieces += [("plain", " "), *arrow_pieces(was[name] or absent, now or absent)]
        elif now and name != "mesh":
            pieces.append(("plain", f" {now}"))
    return pieces
