"""Which tensors of two models stand for each other."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ...ir import FLOATS, dtype_name
from ...ops import Trait
from ...text import elided
from ..result import Mismatch
from .model import Model


class Pair(NamedTuple):
    a: str
    b: str


def by_name(a: Model, b: Model, name: str) -> str | None:
    """The tensor of `a` for one of `b`. A renamed tensor may have another's name, so its past comes first."""
    earlier = b.earlier_name(name)
    if a.has(name) and a.earlier_name(name) == earlier:
        return name
    renamed = (other for other in (*a.fetches, *a.feeds) if a.earlier_name(other) == earlier)
    return next(filter(a.has, (earlier, *renamed, name)), None)


class Pairing:
    """An input or an output of one model may be an inner tensor of the other, as after a cut."""

    def __init__(self, a: Model, b: Model) -> None:
        self.a, self.b = a, b
        self.notes: list[str] = []
        self.inputs = self._paired(a.feeds, b.feeds, "input")
        self.outputs = self._paired(a.fetches, b.fetches, "output")
        for model, paired in ((a, {pair.a for pair in self.outputs}), (b, {pair.b for pair in self.outputs})):
            if self.outputs and (alone := [name for name in model.fetches if name not in paired]):
                self.notes.append(f"only {model.title} has {elided(alone)}, so that was not compared")

    def _paired(self, of_a: list[str], of_b: list[str], kind: str) -> list[Pair]:
        pairs = [Pair(found, name) for name in of_b if (found := by_name(self.a, self.b, name))]
        taken = {pair.a for pair in pairs}
        pairs += [Pair(name, found) for name in of_a if name not in taken and (found := by_name(self.b, self.a, name))]
        named_a, named_b = {pair.a for pair in pairs}, {pair.b for pair in pairs}
        if len(of_a) == len(of_b):
            placed = [Pair(*names) for names in zip(of_a, of_b) if names[0] not in named_a and names[1] not in named_b]
            if placed:
                shown = elided([f"{pair.a} with {pair.b}" for pair in placed])
                self.notes.append(f"the {kind}s have other names, so they were paired by position: {shown}")
            pairs += placed
        return list(dict.fromkeys(pairs))

    def faults(self) -> Iterator[Mismatch]:
        """What a caller would trip over, whatever the values."""
        a, b = self.a, self.b
        ends = (self.inputs, a.feeds, b.feeds, "input"), (self.outputs, a.fetches, b.fetches, "output")
        for (pairs, of_a, of_b, kind), trait in zip(ends, (Trait.FEED, Trait.FETCH)):
            for pair in pairs:
                dtypes = a.vars[pair.a].dtype, b.vars[pair.b].dtype
                problem = f"it is {dtype_name(dtypes[1])} in {b.title}, and {dtype_name(dtypes[0])} in {a.title}"
                if dtypes[0] != dtypes[1] and not FLOATS.issuperset(dtypes):
                    yield _fault(problem, pair.b, kind)
                elif dtypes[0] != dtypes[1]:
                    self.notes.append(f"the {kind} {pair.b} has another dtype: {problem}")
            places = [(of_a.index(x), of_b.index(y)) for x, y in pairs if x in of_a and y in of_b]
            swaps = [(first, here) for (first, there), (_, here) in pairwise(sorted(places)) if there > here]
            is_meant = b.is_arranged(trait) if b.source else a.is_arranged(trait) != b.is_arranged(trait)
            if swaps and is_meant:
                self.notes.append(f"a pass gave the {kind}s another order, so they were paired by name")
            elif swaps:
                first, here = swaps[0]
                problem = f"it comes before {of_a[first]} in {b.title}, and after it in {a.title}"
                yield _fault(f"the {kind}s are swapped: {problem}", of_b[here], kind)
        if a.has_two_orders != b.has_two_orders:
            odd = a if a.has_two_orders else b
            problem = f"the outputs are swapped: the fetch ops of {odd.title} are not in the order of their columns"
            yield _fault(problem, odd.fetches[0], "output")


def _fault(problem: str, name: str, kind: str) -> Mismatch:
    return Mismatch(problem, name, when=f"the {kind}s")
