"""Which sizes that are unknown in the file must be equal at run time."""

from collections import defaultdict
from collections.abc import Iterable

from meshpass import ops as table
from meshpass.ir import Op, Var

# A size is a number, or the broadcast of some (variable, dimension) pairs about which nothing more is known.
Size = int | frozenset[tuple[str, int]]


class Sizes:
    def __init__(self, ops: Iterable[Op], variables: dict[str, Var]) -> None:
        self._vars = variables
        self._known: dict[str, tuple[Size, ...]] = {}
        for op in ops:
            if any(name in variables and -1 in variables[name].shape for name in op.writes):
                self._follow(op)

    def of(self, name: str) -> tuple[Size, ...]:
        if name not in self._known:
            shape = enumerate(self._vars[name].shape)
            self._known[name] = tuple(size if size >= 0 else frozenset({(name, dim)}) for dim, size in shape)
        return self._known[name]

    def _follow(self, op: Op) -> None:
        factors = table.factors(op, self._vars)
        if factors is None:
            return
        unknown: defaultdict[int | None, frozenset[tuple[str, int]]] = defaultdict(frozenset)
        for slot, names in op.inputs.items():
            for name, dims in zip(names, factors.slots.get(slot, ())):
                for factor, size in zip(dims, self.of(name)):
                    if factor is not None and factor not in factors.uneven and not isinstance(size, int):
                        unknown[factor] |= size
        for slot, names in op.outputs.items():
            for name, dims in zip(names, factors.slots.get(slot, ())):
                own = self.of(name)
                self._known[name] = tuple(
                    size if isinstance(size, int) else unknown.get(factor, size) for factor, size in zip(dims, own)
                )
