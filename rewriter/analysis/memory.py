"""The bytes that a rank holds through a step, with its ops run in the file's order."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import accumulate, chain, compress, count
from operator import sub

from meshpass import ops as table
from meshpass.analysis.open_sizes import shapes_at
from meshpass.ir import Guard, Op, Program, VarKind
from meshpass.ir.attrs import GATE
from meshpass.ir.mesh import Guards

UNGUARDED: Guards = frozenset([None])
Lifetime = tuple[int, int]  # the positions of the first op that holds a value and of the last; 0 is before all ops
_Share = tuple[list[bool], dict[str, list[tuple[int, Lifetime]]]]  # the ops that a rank runs, and its own bytes


class Timeline:
    """Paddle allocates a value when it is written, and lets go of it after the last op that reads more than its shape.

    The program may be one for all ranks. What they share is worked out once, and each rank's guards adjust it.
    """

    def __init__(self, program: Program, batch: int) -> None:
        self.variables = program.declared()
        for name, shape in shapes_at(program, batch).items():
            self.variables[name] = self.variables[name].replace(shape=shape)
        kind = VarKind.DENSE
        dense = [var for var in self.variables.values() if var.kind == kind]
        self.state = {var.name: var.nbytes() for var in dense if var.persistable}
        self.temporaries = {var.name: var.nbytes(batch) for var in dense if not var.persistable}
        self.ops = ops_in_order(program)
        self.guards = [op.place.guard for op in self.ops]
        for at, op in enumerate(self.ops) if len(program.blocks) > 1 else ():
            if op.blocks and op.place.guard:
                inner = len(ops_in_order(program, [op]))
                self.guards[at : at + inner] = [op.place.guard] * inner
        # The op at position n, counted from 1, reads at the moment 2n and writes at 2n + 1.
        self._moments: defaultdict[Guard | None, dict[str, list[int]]] = defaultdict(dict)  # the first and the last
        self._shared: dict[frozenset[str] | None, tuple[list[int], list[int]]] = {}
        self._latest: tuple[Guards, _Share] | None = None
        self._walk()

    def peak(self, guards: Guards = UNGUARDED, absent: Collection[str] = ()) -> int:
        """`absent` names the variables that the rank lacks."""
        state = sum(self.state.values()) - sum(self.state.get(name, 0) for name in absent)
        return state + max(self.alive(guards), default=0)

    def alive(self, guards: Guards = UNGUARDED, among: frozenset[str] | None = None) -> list[int]:
        """The bytes of the temporaries, or of those `among` them, while each of a rank's ops runs."""
        sizes = self.temporaries
        if among not in self._shared:
            self._shared[among] = taken, freed = [0] * (len(self.ops) + 1), [0] * (len(self.ops) + 1)
            for name, (first, last) in self._moments[None].items():
                if among is None or name in among:
                    size = sizes[name]
                    taken[first // 2 if first % 2 else 0] += size  # what is read first was fed
                    freed[last // 2] += size
        taken, freed = map(list, self._shared[among])
        runs, own = self._rank(guards)
        for name in own if among is None else filter(among.__contains__, own):
            for size, (start, end) in own[name]:
                taken[start] += size
                freed[end] += size
        # Another thread frees a value, so it is still there when the op after its last reader allocates its outputs.
        return list(accumulate(map(sub, compress(taken, runs), chain((0, 0), compress(freed, runs)))))[1:]

    def runs(self, guards: Guards) -> list[bool]:
        """For each op, whether the rank runs it."""
        return self._rank(guards)[0][1:]

    def _rank(self, guards: Guards) -> _Share:
        if self._latest is None or self._latest[0] != guards:
            own = {}
            shared, tables = [self._moments[None]], [self._moments[guard] for guard in guards if guard]
            for name in chain.from_iterable(tables):
                size = self.temporaries[name]
                changes = (-size, _lifetime(name, shared)), (size, _lifetime(name, shared + tables))
                own[name] = [(change, lifetime) for change, lifetime in changes if lifetime is not None]
            self._latest = guards, ([True, *map(guards.__contains__, self.guards)], own)
        return self._latest[1]

    def _walk(self) -> None:
        buckets, temporaries = [], self.temporaries
        for reading, op, guard in zip(count(2, 2), self.ops, self.guards):
            if op.blocks:
                continue
            unread, outputs, moments = table.shape_only(op), op.outputs, self._moments[guard]
            reads = _names(op.inputs, unread) if unread else op.reads
            writes = () if op.type == "nop" else _names(outputs, ["XShape"]) if "XShape" in outputs else op.writes
            for names, moment in (reads, reading), (writes, reading + 1):
                for name in names:
                    if name in moments:
                        moments[name][1] = moment
                    elif name in temporaries:
                        moments[name] = [moment, moment]
            if "FusedOutput" in outputs:
                buckets += [(name, reading) for name in outputs["FusedOutput"]]
        # The parts of a bucket are views of it, so it costs nothing once they have been copied in.
        for moments in self._moments.values():
            for name, moment in buckets:
                if name in moments:
                    moments[name][1] = moment


def _lifetime(name: str, tables: list[dict[str, list[int]]]) -> Lifetime | None:
    uses = [moments[name] for moments in tables if name in moments]
    if not uses:
        return None
    firsts, lasts = zip(*uses)
    position, is_written = divmod(min(firsts), 2)
    return position * is_written, max(lasts) // 2


def _names(slots: dict[str, tuple[str, ...]], but: Collection[str]) -> list[str]:
    return [name for slot, names in slots.items() if slot not in but for name in names]


def ops_in_order(program: Program, ops: Iterable[Op] | None = None) -> list[Op]:
    """A sub-block's ops follow the op that runs it.

    The blocks that gates become are left out, so that a job measures the same before and after it is written.
    """
    found = []
    for op in program.ops if ops is None else ops:
        if not op.blocks or GATE not in op.attrs:
            found.append(op)
        for inner in op.blocks:
            found += ops_in_order(program, program.blocks[inner].ops)
    return found
