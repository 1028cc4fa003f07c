"""What many kernels need to know of their operands."""

from typing import Any

import numpy as np

from ...ir import DType, Shape
from ...ir.numbers import NUMPY_TYPES, Array
from ..call import Call, UnsupportedError


def number(call: Call, attr: str, default: Any = None, slot: str = "") -> Any:
    """An attribute, unless the input `slot` stands in for it."""
    given = call.get(slot)
    if given is not None:
        return given.item()
    value = call.attr(attr, default)
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value


def integers(call: Call, attr: str, *slots: str, default: Any = ()) -> tuple[int, ...]:
    """A list attribute, unless one of the inputs `slots` stands in for it. The first that is given wins."""
    for slot in slots:
        if given := call.all(slot):
            return tuple(int(item) for value in given for item in value.ravel().tolist())
    value = call.attr(attr, default)
    return value if isinstance(value, tuple) else (value,)


def numpy_type(call: Call, attr: str = "dtype", default: int = DType.FLOAT32) -> np.dtype[Any]:
    dtype = call.attr(attr, default)
    if dtype not in NUMPY_TYPES:
        raise UnsupportedError(attr)
    return NUMPY_TYPES[dtype]


def summed_to(gradient: Array, shape: Shape) -> Array:
    """The gradient of an operand that numpy has broadcast from `shape`."""
    if gradient.shape == shape:
        return gradient
    added = gradient.ndim - len(shape)
    axes = (*range(added), *(added + i for i, size in enumerate(shape) if size == 1))
    return np.asarray(gradient.sum(axes)).reshape(shape)
