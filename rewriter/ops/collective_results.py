"""Collectives in numpy, for the simulator and for ranks on a CPU."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from ..ir.layout import Reduction
from ..ir.numbers import Array
from .collectives import Exchange, Pattern

_COMBINE = {Reduction.SUM: np.add, Reduction.MAX: np.maximum, Reduction.MIN: np.minimum, Reduction.PROD: np.multiply}


def collective_results(exchange: Exchange, values: Sequence[Array]) -> list[Array]:
    """What each member of a group receives. What Paddle leaves undefined is made to spoil whatever reads it."""
    if exchange.reduction is None:
        gathers = exchange.pattern is Pattern.ALL_GATHER
        return [np.concatenate(values) if gathers else values[exchange.root or 0]] * len(values)
    total = np.asarray(reduce(_COMBINE[exchange.reduction], values))
    if exchange.pattern is Pattern.REDUCE_SCATTER:
        return np.split(total, len(values))
    undefined = np.full_like(total, np.nan if total.dtype.kind == "f" else -1)
    return [total if exchange.root in (None, position) else undefined for position in range(len(values))]
