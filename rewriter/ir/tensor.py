"""The values of a stored tensor, read on demand so that no model has to fit in memory."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from .numbers import NUMPY_TYPES, Array
from .variable import Shape


class LazyTensor(NamedTuple):
    dtype: int  # a variable may be declared half while its tensor is still float32. Writing then rounds it
    shape: Shape
    pieces: Callable[[], Iterable[Array]]  # the elements in order, as flat arrays of the type in `NUMPY_TYPES`

    def whole(self) -> Array:
        values, at = np.empty(self.shape, NUMPY_TYPES[self.dtype]), 0
        for piece in self.pieces():
            values.reshape(-1)[at : at + piece.size] = piece
            at += piece.size
        return values


def in_memory(values: Array, dtype: int) -> LazyTensor:
    return LazyTensor(dtype, values.shape, lambda: [np.asarray(values, NUMPY_TYPES[dtype]).ravel()])
