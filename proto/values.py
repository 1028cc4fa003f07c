"""The values of a tensor, as a weights file holds them."""

import numpy as np

from meshpass.ir.numbers import NUMPY_TYPES, Array, rounded
from meshpass.ir.variable import DType


def decode_values(data: bytes, dtype: int) -> Array:
    if dtype == DType.BFLOAT16:  # the upper half of a float32
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, _stored_type(dtype)).astype(NUMPY_TYPES[dtype], copy=False)


def encode_values(values: Array, dtype: int) -> bytes:
    """Half types get the nearest value."""
    if dtype == DType.BFLOAT16:
        return (rounded(values, dtype).view(np.uint32) >> 16).astype("<u2").tobytes()
    return values.astype(_stored_type(dtype), copy=False).tobytes()


def _stored_type(dtype: int) -> str:
    return np.dtype(DType(dtype).name.lower()).newbyteorder("<").str
