"""How a value is spread over the mesh."""

import math
import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from .mesh import ProcessGroup, RankMask

Groups = frozenset[ProcessGroup]
Sections = tuple[int, ...]  # their sizes, in lowest terms
CONTIGUOUS: Sections = (1,)
MOST_SECTIONS = 64


class Sectioned(NamedTuple):
    """Shards a fused dimension, such as that of query, key and value: each rank has its part of every section."""

    axis: str
    sections: Sections

    def __str__(self) -> str:
        equal = set(self.sections) == {1}
        return f"{self.axis}:{len(self.sections) if equal else '+'.join(map(str, self.sections))}"


Split = str | Sectioned  # a mesh axis by itself gives contiguous shards
Mapping = tuple[Split | None, ...]  # for each dimension


def split_along(axis: str, sizes: Sequence[int]) -> Split:
    """For a dimension whose sections have sizes in these proportions."""
    unit = math.gcd(*sizes)
    return Sectioned(axis, tuple(size // unit for size in sizes)) if len(sizes) > 1 else axis


def axis_of(split: Split) -> str:
    return split.axis if isinstance(split, Sectioned) else split


def sections_of(split: Split | None) -> Sections:
    return split.sections if isinstance(split, Sectioned) else CONTIGUOUS


def all_sections(mapping: Mapping) -> tuple[Sections, ...]:
    """For each dimension, unless all shards are contiguous."""
    return tuple(map(sections_of, mapping)) if any(isinstance(split, Sectioned) for split in mapping) else ()


def axes_of(mapping: Iterable[Split | None]) -> list[str | None]:
    return [axis_of(split) if split else None for split in mapping]


def format_sections(sections: Iterable[Iterable[int]]) -> str:
    """Those of each dimension, as a variable's attribute gives them."""
    return ",".join("+".join(map(str, sizes)) for sizes in sections)


def parse_sections(text: str) -> Sections | None:
    """Sizes above 0 that are joined by +. None for any other text."""
    sizes = [size.strip() for size in text.split("+")]
    valid = len(sizes) <= MOST_SECTIONS and all(re.fullmatch(r"[1-9][0-9]{0,9}", size) for size in sizes)
    return tuple(map(int, sizes)) if valid else None


def format_mapping(mapping: Mapping) -> str:
    """As `--shard` takes it."""
    return ",".join(str(split or "-") for split in mapping)


class Reduction(IntEnum):
    """How the values of a group's ranks combine. The numbers are Paddle's reduce_type."""

    SUM = 0
    MAX = 1
    MIN = 2
    PROD = 3


class Layout(NamedTuple):
    """Along each mesh axis a value is sharded, a partial sum, or owned. Along any other it is replicated."""

    dims: Mapping = ()  # empty if the variable is not annotated
    partial: Groups = frozenset()  # the value is the sum of what the ranks of these groups hold
    owner: RankMask | None = None  # only these ranks hold it
    per_replica: bool = False  # sharded over dp, though along no dimension that the file shows

    def owned_by(self, owner: RankMask | None) -> "Layout":
        return Layout(self.dims, self.partial, owner, self.per_replica)


REPLICATED = Layout()
