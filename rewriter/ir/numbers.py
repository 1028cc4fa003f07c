"""Paddle's dtypes in numpy. Half values are kept as float32 arrays that have been rounded for real."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .variable import DType

Array = NDArray[Any]

NUMPY_TYPES: dict[int | None, np.dtype[Any]] = {
    dtype: np.dtype("float32" if dtype in (DType.FLOAT16, DType.BFLOAT16) else dtype.name.lower()) for dtype in DType
}


def rounded(value: Array, dtype: int | None) -> Array:
    """The nearest value of a half type, ties to even. float16 overflows to infinity and has subnormals."""
    if dtype == DType.FLOAT16:
        return value.astype(np.float16).astype(np.float32)
    if dtype != DType.BFLOAT16:
        return value
    word = np.array(value, np.float32, ndmin=1).view(np.uint32)
    nearest = (word + 0x7FFF + ((word >> 16) & 1)) >> 16 << 16
    return np.where(np.isnan(value), value, nearest.view(np.float32).reshape(value.shape))
