"""Where the forward pass is cut. A cut is the position, among the anchored ops, at which a stage starts."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

from ... import ops as table
from ...analysis.sizes import USUAL_SIZE, Sizes
from ...errors import MeshpassError
from ...ir import DType, Program, Var, VarKind
from ...ops import Trait
from .parts import StepParts

_PLACES = 32  # for each stage, the places that are tried
_SLACK = 0.1  # how much fuller than it need be the fullest stage may get, where that saves traffic


def can_send(var: Var) -> bool:
    return var.kind == VarKind.DENSE and not var.lod_level and var.dtype not in (DType.COMPLEX64, DType.COMPLEX128)


class Cuts:
    """An op's cost is the mean of its shares of the FLOPs and of the parameters, so that time and memory both count."""

    def __init__(self, program: Program, parts: StepParts) -> None:
        self._parts, self._ops, self._flow = parts, parts.anchored, parts.step.flow
        self._index = {op: index for index, op in enumerate(self._ops)}
        self._sized = Sizes(program, 1).follow(parts.forward).largest()
        flops, weights = [table.flops(op, self._sized, USUAL_SIZE) or 0 for op in self._ops], self._weights()
        totals = sum(flops) or 1, sum(weights) or 1
        self._before = [*accumulate((a / totals[0] + b / totals[1] for a, b in zip(flops, weights)), initial=0.0)]
        self._traffic, self._obstacles = self._crossing()

    def named(self, names: Sequence[str]) -> list[int]:
        starts = []
        for name in dict.fromkeys(names):
            writers = [op for op in self._ops if name in op.writes]
            if not writers:
                raise MeshpassError(f"no stage can end at {name}, since it is no activation of the forward pass")
            starts.append(self._index[writers[-1]] + 1)
            if starts[-1] in self._obstacles or starts[-1] in starts[:-1]:
                obstacle = self._obstacles.get(starts[-1], "another cut lies there")
                raise MeshpassError(f"no stage can end at {name}, because {obstacle}. Name another tensor")
        return sorted(starts)

    def balanced(self, stages: int) -> list[int]:
        """Among the cuts whose fullest stage is nearly as small as it can be, those with the least traffic."""
        places, before = [0, *self._places(stages), len(self._ops)], self._before
        costs = [before[place] for place in places]
        limit = _least_bottleneck(costs, stages) * (1 + min(_SLACK, 0.5 / stages))
        # For each place at which the stages so far can end: their traffic, their imbalance, and their cuts.
        best: dict[int, tuple[int, float, list[int]]] = {0: (0, 0.0, [])}
        for _ in range(stages):
            earlier, best = best, {}
            for start, (traffic, squares, cuts) in earlier.items():
                for end in range(start + 1, bisect_right(costs, costs[start] + limit)):
                    place, square = places[end], (costs[end] - costs[start]) ** 2
                    found = traffic + self._traffic[place], squares + square, [*cuts, place]
                    best[end] = min(best.get(end, found), found)
        return best[len(places) - 1][2][:-1]

    def end_of(self, start: int) -> str:
        """The tensor with which the stage before this cut ends."""
        written = table.values_written(self._ops[start - 1])
        return max(written, key=self._last_use, default=str(self._ops[start - 1]))

    def shares(self, starts: Sequence[int]) -> str:
        edges = [self._before[place] for place in (0, *starts, len(self._ops))]
        return ", ".join(f"{(end - start) / (edges[-1] or 1):.0%}" for start, end in pairwise(edges))

    def _places(self, stages: int) -> list[int]:
        """In each small stretch of the cost, the place with the least traffic."""
        legal = [place for place in range(1, len(self._ops)) if place not in self._obstacles]
        stretches: dict[int, int] = {}
        for place in sorted(legal, key=lambda place: (self._traffic[place], self._ops[place - 1].origin is not None)):
            stretches.setdefault(int(self._before[place] / (self._before[-1] or 1) * stages * _PLACES), place)
        if len(legal) < stages - 1:
            raise MeshpassError(f"the forward pass can be cut into at most {len(legal) + 1} stages. Use a smaller pp")
        return sorted(stretches.values()) if len(stretches) >= stages - 1 else legal

    def _weights(self) -> list[int]:
        """For each anchored op, the elements of the parameters that it is the first to use, or to use a copy of."""
        variables, counts = self._parts.step.vars, []
        sources = {name: {name} for name, var in variables.items() if var.is_parameter}
        seen: set[str] = set()
        for op in self._parts.forward:
            used = set[str]().union(*(sources.get(name, ()) for name in self._flow.reads[op]))
            if op in self._index:
                counts.append(sum(variables[name].elements() for name in used - seen))
                seen |= used
            else:
                sources |= dict.fromkeys(self._flow.writes[op], used)
        return counts

    def _last_use(self, name: str) -> int:
        return max((self._index.get(op, -1) for op in self._flow.readers(name)), default=-1)

    def _crossing(self) -> tuple[list[int], dict[int, str]]:
        """For each place, the bytes that would cross it, and why some places cannot be cut."""
        changes, obstacles, variables = [0] * (len(self._ops) + 1), dict[int, str](), self._parts.step.vars
        first: dict[str, int] = {}
        for index, op in enumerate(self._ops):
            for name in (*self._flow.writes[op], *filter(self._parts.moved.__contains__, self._flow.reads[op])):
                first.setdefault(name, index)
        for name in filter(variables.__contains__, first):
            var, start = variables[name], first[name] + 1
            last = max(self._last_use(name), *(self._index.get(op, -1) for op in self._flow.writers(name)))
            if last < start:
                continue
            changes[start] += self._sized[name].nbytes(USUAL_SIZE)
            changes[last + 1] -= self._sized[name].nbytes(USUAL_SIZE)
            is_unfinished = var.layout.partial or table.has(self._ops[start - 1], Trait.DRAWS_SEED)
            if var.persistable or is_unfinished or not can_send(var):
                obstacles |= dict.fromkeys(
                    range(start, last + 1), f"both stages would need {name}, which cannot be sent"
                )
        after_loss = range(first.get(self._parts.step.loss or "", 0) + 1, len(self._ops) + 1)
        return [*accumulate(changes)], obstacles | dict.fromkeys(after_loss, "the last stage must compute the loss")


def _least_bottleneck(costs: Sequence[float], stages: int) -> float:
    """`costs` has the cost before each place. Gives the least that the fullest stage can have, to a thousandth."""

    def fits(thousandths: int) -> bool:
        place = 0
        for _ in range(stages):
            place = bisect_right(costs, costs[place] + thousandths * unit) - 1
        return place == len(costs) - 1

    unit = costs[-1] / stages / 1000 or 1
    return bisect_left(range(1000 * stages + 2), True, key=fits) * unit
