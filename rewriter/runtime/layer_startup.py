"""The startup of an exported layer. Weights are too large for a program file, and all else is stored in it."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import MeshpassError
from ..ir import FLOATS, DType, Op, Role, Var, build, dtype_name
from .backend import Array

_MOST_LISTED = 2**24  # values in all. Every rank's startup has a copy of them


class Initialisers:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.temporaries: list[Var] = []
        self._listed: dict[tuple[object, ...], Var] = {}  # by dtype, shape and digest

    def stand_in(self, var: Var, value: Array) -> None:
        """Random values of the same mean and spread, and within the same range, so that a variance stays positive."""
        mean, reach = float(value.mean()), math.sqrt(3) * float(value.std())
        if not math.isfinite(mean + reach):
            raise MeshpassError(f"{var.name} holds NaN or infinity. Export a layer whose weights are finite")
        low, high = max(mean - reach, float(value.min())), min(mean + reach, float(value.max()))
        is_uniform = np.float32(low) >= np.float32(high)
        self.ops.append(
            build.fill(var, mean, Role.FORWARD) if is_uniform else build.fill_uniform(var, low, high, Role.FORWARD)
        )

    def exact(self, var: Var, value: Array) -> None:
        """Each layer often has its own copy of one table, which is then stored once."""
        first = value.flat[0].item() if value.size else 0
        if (value == first).all() and abs(first) < 2**53:  # Paddle reads the number as a double
            self.ops.append(build.fill(var, first + 0, Role.FORWARD))
            return
        key = var.dtype, var.shape, hashlib.sha256(value.tobytes()).digest()
        if same := self._listed.get(key):
            self.ops.append(build.assign(same.name, var.name, Role.FORWARD))
            return
        self._listed[key] = var
        if sum(each.elements() for each in self._listed.values()) > _MOST_LISTED:
            largest = max(self._listed.values(), key=Var.elements)
            raise MeshpassError(
                f"buffers, constants and the moments of an optimizer that has stepped are stored in the program, and "
                f"have more than {_MOST_LISTED:,} values. The largest is {largest.name}. "
                "Make a large buffer a parameter with trainable=False, and give an optimizer that has not stepped"
            )
        values = (value if var.dtype in FLOATS else value.astype(np.int64)).ravel().tolist()
        if var.dtype in build.LISTED_DTYPES:
            self.ops.append(build.fill_listed(var, values, Role.FORWARD))
        else:  # a narrow integer
            self.temporaries.append(wide := Var(f"{var.name}.wide", DType.INT32, var.shape))
            self.ops += build.fill_listed(wide, values, Role.FORWARD), build.cast(wide, var, Role.FORWARD)


def dtype_of(name: str, tensor: Any) -> DType:
    given = str(tensor.dtype).rpartition(".")[2]
    usable = set(DType) - {DType.FLOAT16, DType.BFLOAT16, DType.COMPLEX64, DType.COMPLEX128}
    by_name: Mapping[str, DType] = {dtype_name(dtype): dtype for dtype in usable}
    if given not in by_name:
        raise MeshpassError(f"{name} is {given}. Export the layer in float32, and get half precision from `-p amp`")
    return by_name[given]
