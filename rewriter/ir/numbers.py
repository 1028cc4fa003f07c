"""Paddle's dtypes in numpy. Half values are kept as float32 arrays that have been rounded for real."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshpass.ir.variable import DType

Array = NDArray[Any]

NUMPY_TYPES: dict[int | None, np.dtype[Any]] = {
    dtype: np.dtype("float32" if dtype in (DType.FLOAT16, DType.BFLOAT16) else dtype.name.lower()) for dtype in DType
}
_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


def rounded(value: Array, dtype: int | None) -> Array:
    """The nearest value of a half type, ties to even. float16 overflows to infinity and has subnormals."""
    if dtype == DType.FLOAT16:
        return value.astype(np.float16).astype(np.float32)
    if dtype != DType.BFLOAT16:
        return value
    word = np.array(value, np.float32, ndmin=1).view(np.uint32)
    nearest = (word + 0x7FFF + ((word >> 16) & 1)) >> 16 << 16
    return np.where(np.isnan(value), value, nearest.view(np.float32).reshape(value.shape))


def collective_results(kind: str, how: str, root: int | None, values: Sequence[Array]) -> list[Array]:
    """What each member of a group receives. What Paddle leaves undefined is made to spoil whatever reads it."""
    if kind == "broadcast":
        return [values[root or 0]] * len(values)
    if kind == "all_gather":
        return [np.concatenate(values)] * len(values)
    total = np.asarray(reduce(_COMBINE[how], values))
    undefined = np.full_like(total, np.nan if total.dtype.kind == "f" else -1)
    return [total if root in (None, position) else undefined for position in range(len(values))]
