"""Values on which numpy, Paddle's versions and its devices may disagree. `fold` leaves them alone."""

from collections.abc import Callable, Iterable

import numpy as np

from ...ir.numbers import Array
from ...ops.table import by_type
from ..call import Call

_LARGEST_EXACT = 2**53  # Paddle takes some integers through a double


def _sorts_equal_values(call: Call) -> bool:
    x = call["X"]
    return bool(x.ndim and (np.diff(np.sort(x, call.attr("axis", -1)), axis=call.attr("axis", -1)) == 0).any())


_HAS_TIES: dict[str, Callable[[Call], bool]] = by_type(
    {
        "argsort top_k top_k_v2": _sorts_equal_values,
        "hard_shrink": lambda call: bool((abs(call["X"]) == call.attr("threshold", 0.5)).any()),
        "round": lambda call: bool((abs(call["X"]) % 1 == 0.5).any()),
    }
)


def has_ties(call: Call) -> bool:
    return call.op.type in _HAS_TIES and _HAS_TIES[call.op.type](call)


def are_ordinary(values: Iterable[Array]) -> bool:
    """Whether they hold no NaN, which a maximum may keep or drop, and no integer that a double would round."""
    return not any(
        np.isnan(value).any() if value.dtype.kind in "fc" else value.size and _magnitude(value) > _LARGEST_EXACT
        for value in values
    )


def _magnitude(integers: Array) -> int:
    return max(int(integers.max()), -int(integers.min()))
