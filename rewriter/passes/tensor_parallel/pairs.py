"""Find the weights that can be split by column and then by row, with no traffic in between.

Dimensions that share a factor in some op must be split together. A set of them is a pair if weights produce it,
weights consume it, and no op needs it whole. In attention that set is the heads.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

from ... import ops as table
from ...analysis.layouts import operands
from ...analysis.step import Step
from ...ir import Op
from ...ops import Trait

Dimension = tuple[str, int]  # of a variable


@dataclass
class Pair:
    columns: dict[str, int] = field(default_factory=dict)  # weight to the dimension that is split
    rows: dict[str, int] = field(default_factory=dict)


def find_pairs(step: Step, shards: int, fixed: Container[str]) -> list[Pair]:
    sets = _Sets(step)
    for op in step.forward:
        if not table.has(op, Trait.ORDERING):
            sets.join_along(op)
    members: defaultdict[Dimension, list[Dimension]] = defaultdict(list)
    for dimension in list(sets.parent):
        members[sets.root(dimension)].append(dimension)
    blocked = {sets.root(dimension) for dimension in sets.needed_whole}

    chosen: list[Pair] = []
    taken: set[str] = set()
    # A set that many matmuls consume is a residual stream, and would take the weights of the better pairs within.
    for root, pair in sorted(sets.candidates().items(), key=lambda entry: len(entry[1].rows) > 1):
        weights = {*pair.columns, *pair.rows}
        is_free = not any(weight in taken or weight in fixed for weight in weights)
        if pair.columns and pair.rows and is_free and root not in blocked and _can_shard(step, members[root], shards):
            chosen.append(pair)
            taken |= weights
    return chosen


def _can_shard(step: Step, dimensions: list[Dimension], shards: int) -> bool:
    """Each size divides, and no variable would use the axis twice."""
    sizes = [step.vars[name].shape[dim] for name, dim in dimensions]
    return len(dict(dimensions)) == len(dimensions) and all(size > 0 and size % shards == 0 for size in sizes)


class _Sets:
    """Dimensions that must be split together, as a union-find."""

    def __init__(self, step: Step) -> None:
        self.vars = step.vars
        self.parent: dict[Dimension, Dimension] = {}
        self.needed_whole: list[Dimension] = []
        self.products: list[tuple[Dimension, bool]] = []  # a weight's dimension in a matmul, and whether it is summed
        self.weights = {name: name for name, var in step.vars.items() if var.persistable}  # and copies, such as casts

    def root(self, dimension: Dimension) -> Dimension:
        while (parent := self.parent.setdefault(dimension, dimension)) != dimension:
            self.parent[dimension] = self.parent[parent]  # shortens the path
            dimension = self.parent[dimension]
        return dimension

    def candidates(self) -> dict[Dimension, Pair]:
        """For each set, the weights that produce and consume it."""
        pairs: defaultdict[Dimension, Pair] = defaultdict(Pair)
        for dimension, is_row in self.products:
            root, weight = self.root(dimension), self.weights[dimension[0]]
            for dim in range(len(self.vars[weight].shape)):
                if self.root((weight, dim)) == root:
                    (pairs[root].rows if is_row else pairs[root].columns)[weight] = dim
        return pairs

    def join_along(self, op: Op) -> None:
        factors = table.factors(op, self.vars)
        sources = {self.weights.get(name) for name in op.reads}
        if len(sources) == 1 and (source := sources.pop()) is not None:
            self.weights.update(dict.fromkeys(op.writes, source))
        carriers: defaultdict[int, list[Dimension]] = defaultdict(list)
        for slots in (op.inputs, op.outputs):
            for _, name, dims in operands(slots, factors):
                for dim in range(len(self.vars[name].shape) if name in self.vars else 0):
                    factor = dims[dim] if dims else None
                    (self.needed_whole if factor is None else carriers[factor]).append((name, dim))
        for dimensions in carriers.values():
            for other in dimensions:
                self.parent[self.root(other)] = self.root(dimensions[0])
            is_summed = not any(name in op.writes for name, _ in dimensions)
            of_weights = [(name, dim) for name, dim in dimensions if name in self.weights and name in op.reads]
            if of_weights and table.row(op.type).precision is table.Precision.HALF:
                self.products += [(dimension, is_summed) for dimension in of_weights]
            elif is_summed:
                self.needed_whole += dimensions
