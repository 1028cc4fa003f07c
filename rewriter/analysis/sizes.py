"""Which sizes that are unknown in the file must be equal at run time."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from meshpass import ops as table
from meshpass.ir import Op, Var

# A size is a number, or the broadcast of some symbols: sizes about which nothing more is known.
Size = int | frozenset[object]


class Sizes:
    def __init__(self, ops: Sequence[Op], variables: dict[str, Var]) -> None:
        self._vars = variables
        self._known: dict[str, tuple[Size, ...]] = {}
        # A variable that holds several values in turn may change its size, so nothing is remembered of it.
        writes = Counter(name for op in ops for name in op.writes)
        self._reused = {name for name, count in writes.items() if count > 1}
        for op in ops:
            self._reused.update(name for name in op.writes if name in self._known or name in op.reads)
            if any(name in variables and -1 in variables[name].shape for name in op.writes):
                self._follow(op)

    def equal(self, first: str, second: str) -> bool:
        """Whether the two have one shape at every run."""
        return self._of(first) == self._of(second)

    def _of(self, name: str) -> tuple[Size, ...]:
        if name not in self._known or name in self._reused:
            self._known[name] = tuple(size if size >= 0 else frozenset({object()}) for size in self._vars[name].shape)
        return self._known[name]

    def _follow(self, op: Op) -> None:
        factors = table.factors(op, self._vars)
        if factors is None:
            return
        joined: defaultdict[int | None, frozenset[object]] = defaultdict(frozenset)
        for slot, names in op.inputs.items():
            for name, dims in zip(names, factors.slots.get(slot, ())):
                for factor, size in zip(dims, self._of(name)):
                    if factor is not None and factor not in factors.uneven:
                        joined[factor] |= {size} if isinstance(size, int) else size
        for slot, names in op.outputs.items():
            for name, dims in zip(names, factors.slots.get(slot, ())):
                self._known[name] = tuple(
                    size if isinstance(size, int) else joined.get(factor, size)
                    for factor, size in zip(dims, self._of(name))
                )
