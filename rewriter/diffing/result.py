"""The outcome of a comparison."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..ir import Op, Origin, Var
from ..text import printable
from .attributes import role_name
from .op_text import FieldChange, op_text
from .variable_text import variable_text

Kind = Literal["inserted", "removed", "changed", "moved", "same", "hidden"]  # hidden: by a filter
CHANGE_KINDS: tuple[Kind, ...] = ("inserted", "removed", "changed", "moved")


class Cause(NamedTuple):
    """One thing that happened to an op, and the pass that did it, where that is known."""

    kind: Kind
    origin: Origin | None


class Change(NamedTuple):
    """What became of one op. A removed op is described as it was; any other as it is now."""

    kind: Kind  # an op that is both moved and changed is "moved", and has edits
    program: str
    block: int
    position: int  # within the block
    depth: int  # how many ops enclose it
    op: Op
    before: Op | None = None  # for an op that both programs have
    edits: tuple[FieldChange, ...] = ()
    causes: tuple[Cause, ...] = ()

    @property
    def is_change(self) -> bool:
        return self.kind in CHANGE_KINDS

    @property
    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(cause.origin for cause in self.causes if cause.origin))

    def to_json(self) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "kind": self.kind,
            "type": printable(self.op.type),
            "program": self.program,
            "block": self.block,
            "role": role_name(self.op.role),
            "op": op_text(self.op),
        }
        if self.edits and self.before is not None:
            entry["before"] = op_text(self.before)
            entry["edits"] = [{"part": edit.part, "name": printable(edit.name)} for edit in self.edits]
        if origins := self.origins:
            entry["pass"], entry["reason"] = map(printable, origins[0])
        return entry


class VariableChange(NamedTuple):
    kind: Kind
    program: str
    var: Var
    before: Var | None = None  # for a changed variable
    edits: tuple[str, ...] = ()  # the fields of its `Facts` that differ

    def to_json(self) -> dict[str, Any]:
        name, text = printable(self.var.name), variable_text(self.var)
        return {"kind": self.kind, "name": name, "program": self.program, "variable": text}


@dataclass
class Tally:
    """What one pass did."""

    kinds: Counter[Kind] = field(default_factory=Counter)
    inserted_types: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Diff:
    ops: tuple[Change, ...]  # every op of both sides once, in reading order: a sub-block follows the op that runs it
    find_variables: Callable[[], Iterable[VariableChange]]  # put off, since a summary does not need them

    @cached_property
    def variables(self) -> tuple[VariableChange, ...]:
        return tuple(self.find_variables())

    @property
    def changes(self) -> list[Change]:
        return [change for change in self.ops if change.is_change]

    def __bool__(self) -> bool:
        return any(change.is_change for change in self.ops) or bool(self.variables)

    def by_pass(self, program: str | None = None) -> dict[str | None, Tally]:
        """An op counts for each pass that touched it. Under None is what no pass answers for.

        It counts the main and the startup program together, unless one is named.
        """
        tallies: dict[str | None, Tally] = defaultdict(Tally)
        alike = Counter(
            [(c.causes, c.op.type) for c in self.ops if c.kind in CHANGE_KINDS and program in (None, c.program)]
        )
        for (causes, op_type), count in alike.items():
            for kind, name in dict.fromkeys((kind, origin and origin.pass_name) for kind, origin in causes):
                tallies[name].kinds[kind] += count
                if kind == "inserted":
                    tallies[name].inserted_types[op_type] += count
        return dict(tallies)

    def to_json(self) -> dict[str, Any]:
        return {
            "changes": [change.to_json() for change in self.changes],
            "variables": [change.to_json() for change in self.variables],
        }
