"""An op as a line of code: `out = matmul_v2(X=a, Y=w)`."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from ..ir import Op
from ..text import elided, printable
from .attributes import value_text, worth_showing

Part = Literal["type", "input", "output", "attribute"]
Piece = tuple[Literal["plain", "type", "old", "new"], str]
ABSENT = "none"
_COMMA: Piece = ("plain", ", ")


class FieldChange(NamedTuple):
    """A part of an op that differs."""

    part: Part
    name: str = ""  # the slot or attribute
    first: int = 0  # in a list, the first position that differs


def op_text(op: Op) -> str:
    return "".join([text for _, text in op_pieces(op)])


def op_pieces(op: Op, before: Op | None = None, edits: Sequence[FieldChange] = ()) -> list[Piece]:
    """The line in pieces to style. What the edits name reads `old -> new`."""
    outputs: dict[str, list[Piece]] = {
        slot: [("plain", elided(names))] for slot, names in op.outputs.items() if names and slot != "XShape"
    }
    inputs: dict[str, list[Piece]] = {
        slot: [("plain", f"{slot}={_arguments(names)}")] for slot, names in op.inputs.items() if names
    }
    attrs: dict[str, list[Piece]] = {
        name: [("plain", f"{name}={value_text(attr)}")] for name, attr in op.attrs.items() if worth_showing(attr, op)
    }
    called: list[Piece] = [("type", op.type)]
    for edit in edits:
        arrow = arrow_pieces(_edited_text(before or op, edit), _edited_text(op, edit))
        if edit.part == "type":
            called = arrow
        elif edit.part == "output":
            outputs[edit.name] = arrow
        else:
            (inputs if edit.part == "input" else attrs)[edit.name] = [("plain", f"{edit.name}="), *arrow]

    pieces = _listed(outputs.values())
    if pieces:
        pieces.append(("plain", " = "))
    arguments = _listed([*inputs.values(), *(attrs[name] for name in sorted(attrs))])
    pieces += [*called, ("plain", "("), *arguments, ("plain", ")")]
    return [(style, printable(text)) for style, text in pieces]


def arrow_pieces(old: str, new: str) -> list[Piece]:
    return [("old", old or ABSENT), ("plain", " -> "), ("new", new or ABSENT)]


def _edited_text(op: Op, edit: FieldChange) -> str:
    if edit.part == "type":
        return op.type
    if edit.part == "attribute":
        return value_text(op.attrs[edit.name], edit.first) if edit.name in op.attrs else ""
    names = (op.inputs if edit.part == "input" else op.outputs).get(edit.name)
    return _arguments(names, edit.first) if names else ""


def _arguments(names: Sequence[str], first: int = 0) -> str:
    return names[0] if len(names) == 1 else f"[{elided(names, first=first)}]"


def _listed(items: Iterable[list[Piece]]) -> list[Piece]:
    return [piece for item in items for piece in (_COMMA, *item)][1:]
