"""One op, run by Paddle on the CPU, for the simulator."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..analysis.interface import named_in_attributes
from ..errors import MeshpassError
from ..ir import HALF, NO_VARIABLE, Block, DType, Op, Program, Var
from ..ops import with_float32_attrs
from .backend import Array, core, failures, loaded, paddle, static_mode


def run_op(op: Op, variables: Mapping[str, Var], values: Mapping[str, Array]) -> dict[str, list[Array | None]]:
    """The outputs by slot, with None where Paddle wrote no data. Half variables are given, and run, as float32."""
    reads = [*op.reads, *named_in_attributes(op)]
    declared = {name: _declared(name, variables, values) for name in (*reads, *op.writes)}
    program = Program((Block(0, -1, declared, (with_float32_attrs(op),)),))
    place, scope = paddle.CPUPlace(), core.Scope()
    with _without_draws(op), failures(f"run {op}"), static_mode():
        for name in filter(values.__contains__, reads):
            scope.var(name).get_tensor().set(np.array(values[name], order="C"), place)
        paddle.static.Executor(place).run(loaded(program), scope=scope)
        return {slot: [_written(scope, slot, name) for name in names] for slot, names in op.outputs.items()}


@contextmanager
def _without_draws(op: Op) -> Iterator[None]:
    """An op outside the table may be random. Then it moves Paddle's generator on."""
    generator = core.default_cpu_generator()
    state = generator.get_state()
    upcoming = generator.random()
    generator.set_state(state)
    yield
    if generator.random() != upcoming:
        raise MeshpassError(
            f"{op} draws random numbers and has no kernel here, so the two sides cannot be given the same ones. "
            "Nothing was verified; `check` still applies. Feed its result from outside the program to verify the rest"
        )
    generator.set_state(state)


def _declared(name: str, variables: Mapping[str, Var], values: Mapping[str, Array]) -> Var:
    """Persistable, so that the executor neither hides nor frees it."""
    var = variables[name]
    shape = values[name].shape if name in values else var.shape
    return Var(name, DType.FLOAT32 if var.dtype in HALF else var.dtype, shape, persistable=True)


def _written(scope: Any, slot: str, name: str) -> Array | None:
    found = None if name == NO_VARIABLE else scope.find_var(name)
    if found is None:
        return None
    tensor = found.get_tensor()
    if tensor._is_initialized():
        return np.array(tensor)
    # XShape has a shape and no data, and gradient ops read it. An empty result has no data either.
    shape = tensor.shape()  # [0] if nothing wrote it
    return np.zeros(shape, "float32") if slot == "XShape" or (len(shape) > 1 and 0 in shape) else None
