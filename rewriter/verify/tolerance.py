"""How far two results may differ, given the precision in which they were computed."""

from typing import NamedTuple

import numpy as np

from ..ir import DType
from ..ir.numbers import Array


class Tolerance(NamedTuple):
    loss: float  # relative
    tensor: float  # of a gradient's norm, or of the distance that a statistic moved
    bits: int  # of mantissa, at which the serial program shows how much rounding it amplifies
    step: float  # between a stored half parameter and its master
    ceiling: float  # no noise excuses an error past this one


# fp32 is probed at fewer bits than it has, since sums in another order lose more than one rounding does.
TOLERANCES = {
    DType.FLOAT32: Tolerance(1e-4, 1e-3, 20, 0.0, 0.05),
    DType.FLOAT16: Tolerance(5e-3, 2e-2, 10, 2.0**-10, 0.25),
    DType.BFLOAT16: Tolerance(4e-2, 1e-1, 7, 2.0**-7, 0.45),
}
UPDATE = 1e-3  # of the distance moved. The update runs in fp32 on both sides, from the same gradients.
NOISE_MARGIN = 4.0  # times the difference that rounding makes to the serial program itself
NOISY_RUNS = 8
_STORAGE = 4 * float(np.finfo(np.float32).eps)


def norm(value: Array) -> float:
    return float(np.linalg.norm(np.ravel(value).astype(np.float64)))


def finite_norm(value: Array) -> float:
    """State such as a mask may hold infinities."""
    return norm(value[np.isfinite(value)])


def distance(first: Array, second: Array) -> float:
    """Infinite where the sizes differ, or where one has a NaN or an infinity that the other has not."""
    if first.size != second.size:
        return float("inf")
    first, second = (np.ravel(value).astype(np.float64) for value in (first, second))
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    found = norm(first[~same] - second[~same])
    return found if np.isfinite(found) else float("inf")


def moved(before: Array | None, after: Array) -> float:
    """State that main writes before it reads it has no earlier value, or one of another size."""
    return distance(after, before) if before is not None and before.size == after.size else finite_norm(after)


def storage_error(value: Array) -> float:
    return _STORAGE * finite_norm(value)


def gradient_scales(gradients: dict[str, Array]) -> dict[str, float]:
    """Each gradient's norm. One that is zero but for rounding is measured against the others instead."""
    typical = float(np.median([norm(value) / max(value.size, 1) ** 0.5 for value in gradients.values()]))
    return {name: max(norm(value), 0.1 * typical * value.size**0.5) for name, value in gradients.items()}


def describe(found: Array, expected: Array) -> str:
    if found.size != expected.size:
        return f"its shape is {list(found.shape)}, not {list(expected.shape)}"
    if found.size == 1:
        return f"it is {found.item():.6g}, not {expected.item():.6g}"
    if not np.isfinite(found).all():
        return "it holds NaN or infinity"
    error, size = distance(found, expected), norm(expected)
    ratio = float(np.vdot(found.astype(np.float64), expected)) / size**2 if size else 1.0
    if distance(found, expected * ratio) < 0.1 * error:
        return f"it is {ratio:.4g} times what it should be"
    return f"it is off by {error:.3g}, at a norm of {size:.3g}"
