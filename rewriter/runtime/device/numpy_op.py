"""An op that Paddle can run only on a GPU, run on the CPU by its numpy kernel."""

import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ... import ops as table
from ...errors import MeshpassError
from ...ir import Op, Shape, Var
from ...ir.numbers import NUMPY_TYPES
from ...simulate.call import Call, UnsupportedError
from ...simulate.kernels import FUNCTIONS
from ..backend import Array, core, paddle


class NumpyOp:
    """A callback that takes the tensors of `op.reads`, and returns those of `results`."""

    def __init__(self, op: Op, variables: Mapping[str, Var], errors: list[MeshpassError]) -> None:
        self.op, self.errors, self.results = op, errors, table.values_written(op)
        self.variables = {name: variables[name] for name in op.reads + op.writes if name in variables}

    def __call__(self, *tensors: Any) -> tuple[Any, ...]:
        op = self.op
        values = {name: np.array(tensor) for name, tensor in zip(op.reads, tensors) if tensor is not None}
        inputs = {slot: [values[name] for name in names if name in values] for slot, names in op.inputs.items()}
        try:
            with np.errstate(all="ignore"):  # an overflow is for the job to find
                by_slot = FUNCTIONS[op.type](Call(op, inputs, self.variables, partial(self._uniform, values)))
        except UnsupportedError as form:
            self.errors.append(MeshpassError(f"{op} has {form}, which meshpass cannot run on a CPU. Use a GPU"))
            raise self.errors[-1] from None
        made = {name: by_slot.get(slot) for slot, names in op.outputs.items() for name in names}
        return tuple(self._tensor(name, made[name]) for name in self.results)

    def _tensor(self, name: str, value: Any) -> Any:
        tensor = core.LoDTensor()
        if value is not None:
            tensor.set(np.array(value, NUMPY_TYPES[self.variables[name].dtype], order="C"), paddle.CPUPlace())
        return tensor

    def _uniform(self, values: Mapping[str, Array], shape: Shape) -> Array:
        """The trainer seeds Paddle's generator anew for each run. The order in which ops then run does not matter."""
        if given := table.seed_input(self.op):
            key = [zlib.crc32(values[given].tobytes())]
        else:
            key = [core.default_cpu_generator().initial_seed(), zlib.crc32(ascii(self.results[0]).encode())]
        return np.random.default_rng(key).random(shape)
