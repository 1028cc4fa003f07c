"""The bytes that a rank holds through a step, with its ops run in the file's order."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import accumulate, chain, compress
from operator import sub

from meshpass import ops as table
from meshpass.analysis.open_sizes import shapes_at
from meshpass.ir import Guard, Op, Program, VarKind
from meshpass.ir.attrs import GATE

Guards = Collection[Guard | None]
Lifetime = tuple[int, int]  # the positions of the first op that holds a value and of the last; 0 is before all ops
_READ, _WRITE = 0, 1


class Timeline:
    """Paddle allocates a value when it is written, and lets go of it after the last op that reads more than its shape.

    The program may be one for all ranks. What they share is worked out once, and each rank's guards adjust it.
    """

    def __init__(self, program: Program, batch: int) -> None:
        self.variables = {name: var for block in reversed(program.blocks) for name, var in block.vars.items()}
        for name, shape in shapes_at(program, batch).items():
            self.variables[name] = self.variables[name].replace(shape=shape)
        dense = [var for var in self.variables.values() if var.kind == VarKind.DENSE]
        self.state = {var.name: var.nbytes() for var in dense if var.persistable}
        self.temporaries = {var.name: var.nbytes(batch) for var in dense if not var.persistable}
        self.ops: list[Op] = []  # a sub-block's ops follow the op that runs it
        self.guards: list[Guard | None] = []  # for each of them
        self._first: defaultdict[Guard | None, dict[str, tuple[int, int]]] = defaultdict(dict)
        self._last: defaultdict[Guard | None, dict[str, int]] = defaultdict(dict)
        self._shared: dict[frozenset[str] | None, tuple[list[int], list[int]]] = {}
        self._walk(program)

    def peak(self, guards: Guards = (None,), absent: Collection[str] = ()) -> int:
        """`absent` names the variables that the rank lacks."""
        state = sum(self.state.values()) - sum(self.state.get(name, 0) for name in absent)
        return state + max(self.alive(guards), default=0)

    def alive(self, guards: Guards = (None,), among: frozenset[str] | None = None) -> list[int]:
        """The bytes of the temporaries, or of those `among` them, while each of a rank's ops runs."""
        sizes = self.temporaries
        if among not in self._shared:
            self._shared[among] = taken, freed = [0] * (len(self.ops) + 1), [0] * (len(self.ops) + 1)
            last = self._last[None]
            for name, (start, how) in self._first[None].items():
                if name in sizes and (among is None or name in among):
                    taken[start * how] += sizes[name]
                    freed[last[name]] += sizes[name]
        taken, freed = map(list, self._shared[among])
        for name in {name for guard in guards if guard is not None for name in self._last[guard]} & sizes.keys():
            if among is None or name in among:
                for sign, lifetime in ((-1, self._lifetime(name, [None])), (1, self._lifetime(name, guards))):
                    if lifetime is not None:
                        taken[lifetime[0]] += sign * sizes[name]
                        freed[lifetime[1]] += sign * sizes[name]
        runs = [True, *map(guards.__contains__, self.guards)]
        # Another thread frees a value, so it is still there when the op after its last reader allocates its outputs.
        return list(accumulate(map(sub, compress(taken, runs), chain((0, 0), compress(freed, runs)))))[1:]

    def _lifetime(self, name: str, guards: Guards) -> Lifetime | None:
        using = [guard for guard in guards if name in self._last[guard]]
        if not using:
            return None
        start, how = min([self._first[guard][name] for guard in using])
        return start * how, max([self._last[guard][name] for guard in using])

    def _walk(self, program: Program) -> None:
        buckets = []
        for position, (op, guard) in enumerate(_in_order(program, 0, None), 1):
            self.ops.append(op)
            self.guards.append(guard)
            if op.blocks:
                continue
            first, last, unread = self._first[guard], self._last[guard], table.shape_only(op)
            reads = _names(op.inputs, unread) if unread else op.reads
            writes = () if op.type == "nop" else _names(op.outputs, ["XShape"]) if "XShape" in op.outputs else op.writes
            for how, names in ((_READ, reads), (_WRITE, writes)):
                for name in names:
                    if name not in first:
                        first[name] = position, how
                    last[name] = position
            if "FusedOutput" in op.outputs:
                buckets += [(name, position) for name in op.outputs["FusedOutput"]]
        # The parts of a bucket are views of it, so it costs nothing once they have been copied in.
        for last in self._last.values():
            last.update((name, position) for name, position in buckets if name in last)


def _names(slots: dict[str, tuple[str, ...]], but: Collection[str]) -> list[str]:
    return [name for slot, names in slots.items() if slot not in but for name in names]


def _in_order(program: Program, index: int, outer: Guard | None) -> Iterator[tuple[Op, Guard | None]]:
    """The blocks that gates become are left out, so that a job measures the same before and after it is written."""
    for op in program.blocks[index].ops:
        guard = outer or op.place.guard
        if GATE not in op.attrs:
            yield op, guard
        for inner in op.blocks:
            yield from _in_order(program, inner, guard)
