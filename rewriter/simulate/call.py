"""What a kernel is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..ir import Op, Shape, Var
from ..ir.numbers import Array

# By output slot. Slots that the op does not have are ignored, and each value is converted to its variable's dtype.
Results = Mapping[str, Array | Sequence[Array | None] | None]


class UnsupportedError(Exception):
    """The kernel does not cover this form of its op, so the op is treated as one with no kernel."""


class Call:
    """One run of one op. Kernels never change the arrays that they are given."""

    def __init__(
        self, op: Op, inputs: Mapping[str, list[Array]], variables: Mapping[str, Var], draw: Callable[[Shape], Array]
    ) -> None:
        self.op = op
        self.variables = variables
        self.uniform = draw  # float64 in (0, 1) of a given shape; the interpreter takes care of seeds. Call it once.
        self._inputs = inputs

    def __getitem__(self, slot: str) -> Array:
        return self._inputs[slot][0]

    def get(self, slot: str) -> Array | None:
        """None where the slot is absent, or is a gradient that nothing wrote."""
        found = self._inputs.get(slot)
        return found[0] if found else None

    def all(self, slot: str) -> list[Array]:
        return self._inputs.get(slot, [])

    def wants(self, slot: str) -> bool:
        return bool(self.op.outputs.get(slot))

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute that names variables (kinds VAR and VARS) gives their values, as a number or a tuple."""
        found = self._inputs.get(f"attr:{name}")
        if found is None:
            return self.op.attr(name, default)
        values = tuple(item for value in found for item in value.ravel().tolist())
        return values[0] if len(found) == 1 and found[0].ndim == 0 else values


Function = Callable[[Call], Results]


class Kernel(NamedTuple):
    forward: Function
    gradient: Function | None = None  # for the op type with _grad
