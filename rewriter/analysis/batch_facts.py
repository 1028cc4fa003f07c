"""How a value on the whole batch follows from its values on the shares of that batch.

A share is one replica's micro-batch. A value that has none of these facts is the same on every share.
"""

from collections.abc import Hashable
from typing import NamedTuple

from ..ir import Op

SAMPLES = "samples"  # the order of the feeds' rows


class MaskedOrder(NamedTuple):
    """The order of the rows that a mask selects. Their number differs from share to share."""

    mask: Hashable  # equal for masks that are computed alike


class RowNumbers(NamedTuple):
    """Positions of rows within a share. They are other numbers in the whole batch, and so can only pick rows."""

    of: "Rows"
    column: int | None = None  # the entry of the last dimension that holds them, unless all entries do


class Rows(NamedTuple):
    """Each sample has entries of its own along one dimension, which no other sample affects."""

    dim: int
    order: Hashable = SAMPLES  # None where all rows are made alike, so that they fit any order
    outer: int = 1  # a reshape has merged this many positions from in front of the samples into the dimension
    each: int | None = 1  # entries for each sample, where that is known
    numbers: RowNumbers | None = None
    divided_by: Op | None = None  # the rows were divided by a reduction over the batch, and are linear since

    def moved(self, dim: int) -> "Rows":
        return self if dim == self.dim else self._replace(dim=dim)


class BatchSizes(NamedTuple):
    """A size or a shape. Each entry is proportional to the number of some rows, or is None and the same on all."""

    entries: tuple[Rows | None, ...]


class Pool(NamedTuple):
    """A sum or a mean over the rows."""

    op: Op
    rows: Rows
    summed: bool
    divisor: str | None = None  # the variable by which a mean divides, if the op has one


class Pooled(NamedTuple):
    """Computed from pools and sizes. `analysis.loss` works out how."""

    op: Op


class Mixed(NamedTuple):
    """Samples have met in a way that is not followed any further."""

    source: str  # the feed or the op


Fact = Rows | BatchSizes | Pool | Pooled | Mixed


class MixesSamplesError(Exception):
    """An op may give other results on a share than on the whole batch. The message completes "the op ..."."""
