"""The part of a diff that a reader asks for."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..ir.attrs import PASS
from .attributes import role_name
from .result import Change, Diff, VariableChange

Globs = tuple[str, ...]
_FLAGS = "pass", "type", "role", "var"


@dataclass(frozen=True)
class Selection:
    """A change is kept if, for each field that has globs, it matches one of them."""

    passes: Globs = ()
    types: Globs = ()
    roles: Globs = ()
    variables: Globs = ()

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        return " ".join(f"--{flag} {glob}" for flag, globs in self.by_flag().items() for glob in globs)

    def by_flag(self) -> dict[str, Globs]:
        return {flag: globs for flag, globs in zip(_FLAGS, vars(self).values()) if globs}

    def of(self, diff: Diff) -> Diff:
        """Changes that are left out take their context with them."""
        if not self:
            return diff
        ops = [
            change if change.kind == "same" or self._keeps(change) else change._replace(kind="hidden")
            for change in diff.ops
        ]
        return Diff(tuple(ops), lambda: filter(self._keeps_variable, diff.variables))

    def unmatched(self, diff: Diff) -> list[str]:
        """The globs that fit no op of either side, changed or not: likely slips of the pen."""
        traits = [_traits(change) for change in diff.ops]
        known = [{word for each in traits for word in each[index]} for index in range(len(vars(self)))]
        known[-1].update(change.var.name for change in diff.variables)
        return [glob for globs, words in zip(vars(self).values(), known) for glob in globs if not _fits((glob,), words)]

    def _keeps(self, change: Change) -> bool:
        return all(map(_fits, vars(self).values(), _traits(change)))

    def _keeps_variable(self, change: VariableChange) -> bool:
        maker = [str(change.var.attr(PASS))] if change.kind == "inserted" else []
        return all(map(_fits, vars(self).values(), (maker, (), (), [change.var.name])))


def _traits(change: Change) -> tuple[Iterable[str], ...]:
    op, before = change.op, change.before or change.op
    makers = [origin.pass_name for origin in (*change.origins, *filter(None, [op.origin]), *op.changes)]
    passes = makers if change.kind == "same" else [origin.pass_name for origin in change.origins]
    names = op.reads + op.writes + before.reads + before.writes
    return passes, (op.type, before.type), role_name(op.role).split("+"), names


def _fits(globs: Globs, words: Iterable[str]) -> bool:
    return not globs or any(word == glob or fnmatchcase(word, glob) for word in words for glob in globs)
