"""How far two values are apart, and how far they may be."""

import math

import numpy as np

from ...ir import DType
from ...ir.numbers import Array
from ..tolerance import describe, distance, finite_norm

LIMITS = {DType.FLOAT32: 1e-4, DType.FLOAT16: 2e-2, DType.BFLOAT16: 1e-1}
CEILINGS = {DType.FLOAT32: 1e-2, DType.FLOAT16: 5e-2, DType.BFLOAT16: 2.5e-1}  # for a model that amplifies rounding
_ONE_ELEMENT = 5  # may be off by this many times the limit, measured against the largest element


def _same_shape(found: Array, expected: Array) -> bool:
    """Paddle before 2.5 gave a scalar the shape [1]."""
    return (found.shape or (1,)) == (expected.shape or (1,))


def error_of(found: Array, expected: Array, least: float = 0.0) -> float:
    """Relative to the expected value's size, or to `least` if that is more. For integers, the share that differs."""
    if not _same_shape(found, expected) and (found.size or expected.size):
        return math.inf
    found, expected = found.ravel(), expected.ravel()
    if expected.dtype.kind in "iub":
        return np.count_nonzero(found != expected) / max(found.size, 1)
    if expected.dtype.kind == "c":
        found, expected = (np.concatenate([value.real, value.imag]) for value in (found, expected))
    apart = distance(found, expected)
    if apart in (0, math.inf):
        return apart
    finite = np.isfinite(expected)
    largest = max(float(np.abs(expected[finite]).max()), least)
    if not largest:
        return math.inf
    worst = float(np.abs(found[finite].astype(np.float64) - expected[finite]).max())
    return max(apart / max(finite_norm(expected), least), worst / largest / _ONE_ELEMENT)


def difference(found: Array, expected: Array, dtype: int | None) -> str:
    """In words. `dtype` is that of the variable in which it was found."""
    if not _same_shape(found, expected):
        return f"its shape is {list(found.shape)}, not {list(expected.shape)}"
    if expected.dtype.kind != "f" and found.size > 1:
        return f"{np.count_nonzero(found != expected)} of its {found.size} elements differ"
    if dtype == DType.FLOAT16 and (overflowed := np.isinf(found) & np.isfinite(expected)).any():
        return f"it overflows float16: it should reach {np.abs(expected.reshape(found.shape)[overflowed]).max():.3g}"
    if dtype == DType.FLOAT16 and 0 < (largest := np.abs(expected).max(initial=0)) < np.finfo(np.float16).tiny:
        return f"it underflows float16: its largest element should be {largest:.3g}"
    if np.isfinite(found).all() and not np.isfinite(expected).all():
        return "it is finite, where the other model's holds NaN or infinity"
    return describe(found, expected)
