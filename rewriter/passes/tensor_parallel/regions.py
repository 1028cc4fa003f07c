"""The dimensions of the forward pass that must be split together, because they share a factor in some op.

In attention, one such region is the heads, from the columns of query, key and value to the rows of the output layer.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from ... import ops as table
from ...analysis.layouts import operands, takes_sections
from ...analysis.step import Step
from ...ir import Op, ProcessGroup
from ...ir.layout import Sectioned, Split, sections_of, split_along
from ...ops import Factors, Trait

Dimension = tuple[str, int]  # of a variable


class Product(NamedTuple):
    """A weight's dimension in a matmul or a convolution."""

    op: Op
    dimension: Dimension
    is_row: bool  # the op sums over it


class Obstacle(NamedTuple):
    op: Op
    problem: str

    def __str__(self) -> str:
        return f"{self.op} {self.problem}"


@dataclass(eq=False)
class Region:
    splits: dict[Dimension, Split] = field(default_factory=dict)
    columns: dict[str, int] = field(default_factory=dict)  # by weight, the dimension that is split
    rows: dict[str, int] = field(default_factory=dict)
    is_linear: bool = True  # nothing but sums and reshapes lies between its weights
    obstacle: Obstacle | None = None  # the first reason why it cannot be split without traffic

    def stop(self, op: Op, problem: str) -> None:
        self.obstacle = self.obstacle or Obstacle(op, problem)


class _Links(NamedTuple):
    factors: Factors | None
    carriers: dict[int | None, list[Dimension]]  # by factor. Those under None must be whole


class Regions:
    def __init__(self, step: Step, group: ProcessGroup) -> None:
        self._vars, self._axis, self._shards = step.vars, group.name, group.size
        self._links = cache(self._find_links)
        self._found: dict[Dimension, Region] = {}
        self.weights = {name: name for name, var in step.vars.items() if var.persistable}  # and copies, such as casts
        self.products: list[Product] = []
        # Only of what is computed from state. Each rank can take its slice of anything else, such as a mask.
        self.users: dict[str, list[Op]] = {name: [] for name in self.weights}
        for op in step.forward:
            if not (table.has(op, Trait.ORDERING) or table.has(op, Trait.MEASURES)):
                self._add(op)
        self._numbers: defaultdict[Dimension, list[int]] = defaultdict(list)  # of the products
        for number, product in enumerate(self.products):
            self._numbers[product.dimension].append(number)

    def around(self, start: Dimension) -> Region:
        """The region in which this dimension has contiguous shards."""
        if start not in self._found:
            region, pending, crossed = Region({start: self._axis}), [start], set[tuple[Op, int]]()
            for dimension in pending:
                for op in self.users[dimension[0]]:
                    pending += self._cross(region, op, dimension, crossed)
            self._complete(region)
            self._found |= {dimension: region for dimension, split in region.splits.items() if split == self._axis}
        return self._found[start]

    def _add(self, op: Op) -> None:
        if self.users.keys().isdisjoint(op.reads):
            return
        for name in dict.fromkeys(filter(self.users.__contains__, op.reads)) | dict.fromkeys(op.writes):
            self.users.setdefault(name, []).append(op)
        sources = {self.weights.get(name) for name in op.reads}
        if len(sources) == 1 and (source := sources.pop()) is not None:
            self.weights.update(dict.fromkeys(op.writes, source))
        if table.row(op.type).precision is table.Precision.HALF:
            for factor, dimensions in self._links(op, False).carriers.items():
                of_weights = [each for each in dimensions if each[0] in self.weights and each[0] in op.reads]
                self.products += [Product(op, each, _sums(op, dimensions)) for each in of_weights if factor is not None]

    def _find_links(self, op: Op, fused: bool) -> _Links:
        factors = (table.fused_factors if fused else table.factors)(op, self._vars)
        carriers: dict[int | None, list[Dimension]] = {}
        for _, name, dims in (*operands(op.inputs, factors), *operands(op.outputs, factors)):
            for dim in range(len(self._vars[name].shape) if name in self._vars else 0):
                carriers.setdefault(dims[dim] if dims else None, []).append((name, dim))
        return _Links(factors, carriers)

    def _cross(self, region: Region, op: Op, dimension: Dimension, crossed: set[tuple[Op, int]]) -> list[Dimension]:
        """Adds the op's other dimensions that go with this one, and returns those that are new."""
        split, links = region.splits[dimension], self._links(op, False)
        wanted = {factor: split for factor, dimensions in links.carriers.items() if dimension in dimensions}
        if fused := self._across_sections(op, dimension, split):
            links, wanted = self._links(op, True), dict(fused.items())
        added = []
        for factor, split in wanted.items():
            dimensions = links.carriers[factor]
            if factor is None or not self._can_carry(op, links, factor, split):
                region.stop(op, f"needs dimension {dimension[1]} of {dimension[0]} whole")
            elif (op, factor) not in crossed:
                crossed.add((op, factor))
                region.is_linear &= table.has(op, Trait.LINEAR) or not self.weights.keys().isdisjoint(op.reads)
                for other in (each for each in dimensions if each[0] in self.users):
                    added += [] if other in region.splits else [other]
                    if region.splits.setdefault(other, split) != split:
                        region.stop(op, f"takes {other[0]} apart at other places than its other readers do")
        return added

    def _can_carry(self, op: Op, links: _Links, factor: int, split: Split) -> bool:
        factors, dimensions = links.factors, links.carriers[factor]
        if factors is None or (isinstance(split, Sectioned) and not takes_sections(op, factors, factor)):
            return False
        if factors.fusion is not None:
            return True
        is_product = table.row(op.type).precision is table.Precision.HALF
        return not _sums(op, dimensions) or (is_product and any(name in self.weights for name, _ in dimensions))

    def _across_sections(self, op: Op, dimension: Dimension, split: Split) -> dict[int, Split]:
        """The splits of the factors of an op that takes this dimension apart, or makes it a section of another."""
        factors, carriers = self._links(op, True)
        fusion = factors and factors.fusion
        if not fusion or not carriers.keys() >= {fusion.fused, fusion.part}:
            return {}
        if dimension in carriers[fusion.part] and split == self._axis:
            split = self._sections(carriers[fusion.fused][0])
        elif dimension not in carriers[fusion.fused]:
            return {}
        return {fusion.fused: split, fusion.part: self._axis} if fusion.fits(sections_of(split)) else {}

    def _sections(self, dimension: Dimension) -> Split:
        """A slice shows only one section, so every op that takes the dimension apart has a say."""
        edges = {Fraction(0), Fraction(1)}
        for factors, carriers in (self._links(op, True) for op in self.users.get(dimension[0], ())):
            if factors and factors.fusion and dimension in carriers.get(factors.fusion.fused, ()):
                edges = edges.union(*factors.fusion.spans)
        unit = math.lcm(*(edge.denominator for edge in edges))
        return split_along(self._axis, [int((end - start) * unit) for start, end in pairwise(sorted(edges))])

    def _complete(self, region: Region) -> None:
        dims = dict(list(region.splits))  # by variable
        for (name, dim), split in region.splits.items():
            size, user = self._vars[name].shape[dim], self.users[name][0]
            if dims[name] != dim:
                region.stop(user, f"would have two dimensions of {name} split along one axis")
            elif size < 0:
                region.stop(user, f"leaves the size of dimension {dim} of {name} open")
            elif size % (self._shards * sum(sections_of(split))):
                divisor = f"{self._axis}={self._shards}"
                region.stop(user, f"has {size} in dimension {dim} of {name}, which {divisor} does not divide")
        numbers = sorted(number for dimension in region.splits for number in self._numbers.get(dimension, ()))
        for product in map(self.products.__getitem__, numbers):
            if (weight := self.weights[product.dimension[0]]) in dims:
                (region.rows if product.is_row else region.columns)[weight] = dims[weight]


def _sums(op: Op, dimensions: list[Dimension]) -> bool:
    return not any(name in op.writes for name, _ in dimensions)
