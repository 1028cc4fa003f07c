"""The data of the passes, the ops and the variables. A line of code is a list of texts, each led by its style."""

import re
from collections import Counter, defaultdict
from itertools import chain, groupby
from typing import Any

from meshpass.analysis.source import source_line
from meshpass.diffing import Change, FieldChange, VariableChange, op_pieces, role_name
from meshpass.diffing.attributes import value_text, worth_showing
from meshpass.diffing.comparison import PROGRAMS
from meshpass.diffing.folding import repeats, variable_groups
from meshpass.diffing.variable_text import facts, variable_text
from meshpass.ir import Attr, Op, Origin, Role, Var
from meshpass.ir.attrs import PASS
from meshpass.text import LONGEST_LIST, printable

from ..report import Report
from .peaks import own_kind, peaks

_PLAIN, _TYPE, _EDITED = " ", "t", "e"
_STYLES = {"plain": _PLAIN, "type": _TYPE, "new": _EDITED}
_SERIAL_NUMBER = re.compile(r"(?<!float)(?<!int)(?<!\d)\d+")


def changes_data(report: Report) -> dict[str, Any]:
    diff = report.diff
    changes = diff.changes
    groups = {change.op: index for index, group in enumerate(repeats(changes).values()) for change in group}
    origins = {origin: at for at, origin in enumerate(dict.fromkeys(o for each in changes for o in each.origins))}
    sources: dict[str, int] = {}
    lists: dict[str, int] = {}
    at_peak = peaks(report)
    peak_rows = {peak.row for peak in at_peak.values()}

    def row(at: int, change: Change) -> dict[str, Any]:
        # An op that a pass made may have copied a call stack, but no line of the model made it.
        source = None if change.op.origin else source_line(change.op)
        entry: dict[str, Any] = {
            "kind": change.kind,
            "tab": change.program,
            "at": f"{change.block}:{change.position}" if change.block else str(change.position),
            "role": role_name(change.op.role & ~Role.LOSS),
            "depth": change.depth or None,
            "source": sources.setdefault(source, len(sources)) if source else None,
        }
        if change.kind != "hidden" or at in peak_rows:
            entry |= _sides(change)
            entry["lists"] = {
                side: [lists.setdefault(text, len(lists)) for text in texts]
                for side, op in _ops(change).items()
                if (texts := _long_lists(op, change.edits))
            } or None
        if change.is_change:
            entry |= {"group": groups[change.op], "why": [origins[origin] for origin in change.origins]}
            entry["unexplained"] = any(cause.origin is None for cause in change.causes) or None
        return {key: value for key, value in entry.items() if value is not None}

    ops = [row(at, change) for at, change in enumerate(diff.ops)]
    variables = [
        _variable(change, index) for index, group in enumerate(variable_groups(diff.variables)) for change in group
    ]
    return {
        "rows": ops + variables,
        "sources": [printable(source) for source in sources],
        "lists": [printable(text) for text in lists],
        "peaks": [
            {"side": side, "type": printable(op.type), "text": op.text, "rank": rank, "listed": listed, "row": at}
            for side, (op, rank, listed, at) in at_peak.items()
        ],
        "origins": [{"pass": printable(name), "reason": printable(reason)} for name, reason in origins],
        "steps": _steps(report, origins),
    }


def _ops(change: Change) -> dict[str, Op]:
    if change.before is None:
        return {"left" if own_kind(change) == "removed" else "right": change.op}
    return {"left": change.before, "right": change.op}


def _long_lists(op: Op, edits: tuple[FieldChange, ...]) -> list[str]:
    """In full, the lists that the op's line cuts short. Fields with the same list share it."""
    slots = chain(op.inputs.items(), op.outputs.items())
    fields = [(slot, ", ".join(names)) for slot, names in slots if len(names) > LONGEST_LIST]
    edited = {edit.name for edit in edits if edit.part == "attribute"}
    for name, attr in op.attrs.items():
        is_long = isinstance(attr.value, tuple) and len(attr.value) > LONGEST_LIST
        if is_long and (name in edited or worth_showing(attr, op)):
            items = (value_text(Attr(name, attr.kind, (item,)))[1:-1] for item in attr.value)
            fields.append((name, ", ".join(items)))
    names_of = defaultdict[str, list[str]](list)
    for name, text in fields:
        names_of[text].append(name)
    return [f"{', '.join(names)}: {text}" for text, names in names_of.items()]


def _sides(change: Change) -> dict[str, list[str]]:
    op, before = change.op, change.before
    if before is None:
        return {side: _code(op) for side in _ops(change)}
    left, right = _code(before, op, change.edits), _code(op, before, change.edits)
    return {"both": left} if left == right else {"left": left, "right": right}


def _code(op: Op, other: Op | None = None, edits: tuple[FieldChange, ...] = ()) -> list[str]:
    """One side's line: of each `old -> new`, only this op's value."""
    own = []
    pieces = iter(op_pieces(op, other, edits))
    for style, text in pieces:
        if style == "old":
            next(pieces)  # the arrow
        else:
            own.append((_STYLES[style], text))
    return [style + "".join([text for _, text in run]) for style, run in groupby(own, lambda piece: piece[0])]


def _variable(change: VariableChange, group: int) -> dict[str, Any]:
    def code(var: Var) -> list[str]:
        known = [(name, text) for name, text in facts(var)._asdict().items() if text]
        line = [f"{_PLAIN}{printable(var.name)}:"]
        for name, text in known:
            if name in change.edits or name != "mesh":
                space = [] if name == "shape" else [f"{_PLAIN} "]
                line += [*space, (_EDITED if name in change.edits else _PLAIN) + text]
        return line

    entry: dict[str, Any] = {"kind": change.kind, "tab": "variables", "role": change.program, "group": group, "why": []}
    if change.before is not None:
        return entry | {"left": code(change.before), "right": code(change.var)}
    if change.kind == "inserted" and change.var.inserted:
        entry["maker"] = printable(str(change.var.attr(PASS)))
    return entry | {"left" if change.kind == "removed" else "right": [_PLAIN + variable_text(change.var)]}


def _common_text(reasons: list[str]) -> str:
    """Of reasons that differ only in their numbers. Each number that differs is written N."""
    numbers = iter(zip(*map(_SERIAL_NUMBER.findall, reasons)))
    return _SERIAL_NUMBER.sub(lambda match: match[0] if len(set(next(numbers))) == 1 else "N", reasons[0])


def _steps(report: Report, origins: dict[Origin, int]) -> list[dict[str, Any]]:
    """The pipeline's passes, then any other that the diff names, then what no pass answers for."""
    tallies = report.diff.by_pass()
    by_program = {program: report.diff.by_pass(program) for program in PROGRAMS}
    options = defaultdict[str | None, list[str]](list)
    for spec in report.pipeline:
        name, _, given = spec.partition(":")
        options[name] += [printable(given)] if given else []

    # Reasons that differ only in a layer's or a rank's number are one.
    alike = {origin: Origin(origin.pass_name, _SERIAL_NUMBER.sub("0", origin.reason)) for origin in origins}
    members = defaultdict[Origin, list[Origin]](list)
    for origin, like in alike.items():
        members[like].append(origin)
    counts = Counter(like for each in report.diff.changes for like in dict.fromkeys(map(alike.get, each.origins)))
    reasons = defaultdict[str | None, list[dict[str, Any]]](list)
    for like, own in sorted(members.items(), key=lambda item: -counts[item[0]]):
        text = printable(_common_text([origin.reason for origin in own]))
        reasons[like.pass_name].append({"text": text, "count": counts[like], "origins": [origins[o] for o in own]})

    return [
        {
            "pass": None if name is None else printable(name),
            "place": report.passes.index(name) + 1 if name in report.passes else None,
            "options": options[name],
            "counts": {program: own[name].kinds for program, own in by_program.items() if name in own},
            "reasons": reasons[name],
        }
        for name in dict.fromkeys([*report.passes, *sorted(tallies, key=lambda name: name is None)])
    ]
