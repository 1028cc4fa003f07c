"""How many ops each program has before and after, and what each pass did to them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from meshpass.diffing import CHANGE_KINDS, Diff, Kind, Tally
from meshpass.diffing.comparison import PROGRAMS
from meshpass.text import printable

from .tables import INDENT, Table

_COMMONEST = 3


class Totals(NamedTuple):
    """Of one program, with each op counted once, and whether or not a filter hides it."""

    program: str
    kinds: Counter[Kind]
    hidden: Counter[Kind]

    @property
    def before(self) -> int:
        return self.kinds.total() - self.kinds["inserted"]

    @property
    def after(self) -> int:
        return self.kinds.total() - self.kinds["removed"]

    def __str__(self) -> str:
        inserted, removed = self.kinds["inserted"], self.kinds["removed"]
        return f"{self.program} {self.before:,} + {inserted:,} inserted - {removed:,} removed = {self.after:,}"


def totals(diff: Diff) -> list[Totals]:
    """A startup program is left out if neither side has an op in it."""
    found = {program: Totals(program, Counter(), Counter()) for program in PROGRAMS}
    for change in diff.ops:
        kind = change.causes[0].kind if change.kind == "hidden" else change.kind
        found[change.program].kinds[kind] += 1
        found[change.program].hidden[kind] += change.kind == "hidden"
    return [each for each in found.values() if each.kinds or each.program == "main"]


def count_table(diff: Diff, passes: Sequence[str], title: str = "ops", unexplained: str = "no known pass") -> Table:
    """Each program's row is the sum of the rows under it. Those of `passes` come first, in their order."""
    rows = []
    for whole in totals(diff):
        tallies = diff.by_pass(whole.program)
        listed = [name for name in passes if name in tallies or whole.program == "main"]
        names = dict.fromkeys([*listed, *sorted(tallies, key=lambda name: name is None)])
        parts = [(f"({unexplained})" if name is None else name, tallies.get(name, Tally())) for name in names]
        if whole.hidden.total():
            parts.append(("(filtered out)", Tally(whole.hidden)))
        # Several passes may change one op, or move it as well.
        excess = {kind: whole.kinds[kind] - sum(tally.kinds[kind] for _, tally in parts) for kind in CHANGE_KINDS}
        if any(excess.values()):
            parts.append(("(counted twice)", Tally(Counter(excess))))
        rows.append([f"{whole.program}: {whole.before:,} to {whole.after:,}", *_cells(Tally(whole.kinds))])
        rows += [[INDENT + printable(name), *_cells(tally)] for name, tally in parts]
    return Table([title, *CHANGE_KINDS, "most inserted"], rows, range(1, 1 + len(CHANGE_KINDS)))


def _cells(tally: Tally) -> list[str]:
    types = ", ".join(f"{count:,} {op_type}" for op_type, count in tally.inserted_types.most_common(_COMMONEST))
    return [*(f"{tally.kinds[kind]:,}" for kind in CHANGE_KINDS), printable(types)]
