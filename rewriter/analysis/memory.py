"""The bytes that a rank holds through a step, with its ops run in the file's order."""

from collections import defaultdict
from collections.abc import Collection
from itertools import accumulate, chain, compress, count
from operator import sub

from .. import ops as table
from ..ir import Program, RankMask, VarKind
from ..ir.mesh import RankMasks
from ..ir.schedule import BACKWARD, FORWARD, RECEIVE
from ..ops import Trait
from .shapes import ops_in_order
from .sizes import Sizes, UnknownSize

UNMASKED: RankMasks = frozenset([None])
Lifetime = tuple[int, int]  # the positions of the first op that holds a value and of the last; 0 is before all ops
_Share = tuple[list[bool], dict[str, list[tuple[int, Lifetime]]]]  # the ops that a rank runs, and its own bytes


class Timeline:
    """Paddle allocates a value when it is written, and lets go of it after the last op that reads more than its shape.

    The program may be one for all ranks. What they share is worked out once, and each rank's masks adjust it.
    A size that cannot be known counts as 1. In a startup program, state too is allocated when it is written.
    A pipeline stage holds what a forward pass saves until its backward pass has ended, for each micro-batch in flight.
    """

    def __init__(self, program: Program, batch: int, *, is_startup: bool = False, in_flight: int = 1) -> None:
        self.sizes = Sizes(program, batch).follow(program.ops)
        self.variables = self.sizes.largest()
        kind = VarKind.DENSE
        dense = [var for var in self.variables.values() if var.kind == kind]
        self.state = {var.name: var.nbytes() for var in dense if var.persistable}
        self.temporaries = {var.name: var.nbytes() for var in dense if not var.persistable}
        self.ops = ops_in_order(program)
        self.masks = [op.place.mask for op in self.ops]
        for at, op in enumerate(self.ops):
            if op.blocks and op.place.mask:
                inner = len(ops_in_order(program, [op]))
                self.masks[at : at + inner] = [op.place.mask] * inner
        # The op at position n, counted from 1, reads at the moment 2n and writes at 2n + 1.
        self._moments: defaultdict[RankMask | None, dict[str, list[int]]] = defaultdict(dict)  # the first and the last
        self._shared: dict[frozenset[str] | None, tuple[list[int], list[int]]] = {}
        self._latest: tuple[RankMasks, _Share] | None = None
        made = self.state if is_startup else {}
        if is_startup:
            self.state, self.temporaries = {}, self.temporaries | made
        self._walk()
        for moments in self._moments.values():
            for name in made.keys() & moments.keys():
                moments[name][1] = 2 * len(self.ops)
        if in_flight > 1:
            self._hold_saved(in_flight)

    def _hold_saved(self, in_flight: int) -> None:
        later = [op for op in self.ops if op.place.op_range == BACKWARD]
        end = 2 * (self.ops.index(later[-1]) + 1) if later else 0
        earlier = (op for op in self.ops if op.place.op_range in (RECEIVE, FORWARD))
        made = {name for op in earlier for name in table.values_written(op)}
        for name in made.intersection(self._moments[None], [name for op in later for name in table.values_read(op)]):
            self.temporaries[name] *= in_flight
            self._moments[None][name] = [1, max(end, self._moments[None][name][1])]

    def unknown_sizes(self) -> list[UnknownSize]:
        return self.sizes.unknown(chain(*self._moments.values(), self.state))

    def peak(self, masks: RankMasks = UNMASKED, absent: Collection[str] = ()) -> int:
        """`absent` names the variables that the rank lacks."""
        state = sum(self.state.values()) - sum(self.state.get(name, 0) for name in absent)
        return state + max(self.alive(masks), default=0)

    def alive(self, masks: RankMasks = UNMASKED, among: frozenset[str] | None = None) -> list[int]:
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
        runs, own = self._rank(masks)
        for name in own if among is None else filter(among.__contains__, own):
            for size, (start, end) in own[name]:
                taken[start] += size
                freed[end] += size
        # Another thread frees a value, so it is still there when the op after its last reader allocates its outputs.
        return list(accumulate(map(sub, compress(taken, runs), chain((0, 0), compress(freed, runs)))))[1:]

    def runs(self, masks: RankMasks) -> list[bool]:
        """For each op, whether the rank runs it."""
        return self._rank(masks)[0][1:]

    def _rank(self, masks: RankMasks) -> _Share:
        if self._latest is None or self._latest[0] != masks:
            own = {}
            shared, tables = [self._moments[None]], [self._moments[mask] for mask in masks if mask]
            for name in chain.from_iterable(tables):
                size = self.temporaries[name]
                changes = (-size, _lifetime(name, shared)), (size, _lifetime(name, shared + tables))
                own[name] = [(change, lifetime) for change, lifetime in changes if lifetime is not None]
            self._latest = masks, ([True, *map(masks.__contains__, self.masks)], own)
        return self._latest[1]

    def _walk(self) -> None:
        buckets, temporaries, fusing = [], self.temporaries, table.types_with(Trait.FUSES)
        for reading, op, mask in zip(count(2, 2), self.ops, self.masks):
            if op.blocks:
                continue
            moments = self._moments[mask]
            for names, moment in (table.values_read(op), reading), (table.values_written(op), reading + 1):
                for name in names:
                    if name in moments:
                        moments[name][1] = moment
                    elif name in temporaries:
                        moments[name] = [moment, moment]
            if op.type in fusing:
                buckets += [(name, reading) for name in table.fused_buffers([op])]
        # The tensors in a bucket are views of it, so it costs nothing once they have been copied in.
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
