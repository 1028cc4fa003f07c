"""`self.buffer = value` in a traced forward pass.

In dynamic mode it binds the name to another tensor, and the backward pass still sees the old one. Paddle's trace
overwrites the buffer in place, so that gradients would be computed from the wrong value.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from ..ir import Program, Role, Var, build
from .backend import framework, is_paddle3, paddle


class Rebinding:
    """The layer reads the value that it assigned, and the buffer is written once, when the forward pass ends."""

    def __init__(self) -> None:
        self._set = paddle.nn.Layer.__setattr__
        self._pending: dict[tuple[Any, str], None] = {}  # by layer and attribute
        self.buffers: list[Any] = []  # those that were written

    @contextmanager
    def deferred(self) -> Iterator[None]:
        static = (framework.Variable, paddle.pir.Value) if is_paddle3() else framework.Variable

        def set_attribute(layer: Any, name: str, value: Any) -> None:
            is_buffer = vars(layer).get("_buffers", {}).get(name) is not None
            if is_buffer and isinstance(value, static) and not _is_in_branch():
                vars(layer)[name], self._pending[layer, name] = paddle.assign(value), None
            else:
                self._set(layer, name, value)

        with mock.patch.object(paddle.nn.Layer, "__setattr__", set_attribute):
            yield

    @paddle.jit.not_to_static  # type: ignore[untyped-decorator]
    def write(self) -> None:
        for layer, name in self._pending:
            if (value := vars(layer).pop(name, None)) is not None and layer._buffers[name] is not None:
                self._set(layer, name, paddle.jit.dy2static.Ld(value))  # as later assignments to slices left it
                self.buffers.append(layer._buffers[name])


def _is_in_branch() -> bool:
    """There, Paddle's own assignment writes to whatever the layer reads under the name."""
    program = paddle.static.default_main_program()
    if isinstance(program, framework.Program):
        return bool(program.current_block().idx)
    return bool(paddle.pir.get_current_insertion_point().block().parent_op.name() != "builtin.module")


def with_old_values(main: Program, buffers: Collection[str]) -> Program:
    """The backward pass reads a copy of each of these buffers, made before it was written."""
    ops, variables = list(main.ops), dict(main.vars)
    for name in buffers:
        if readers := [i for i, op in enumerate(ops) if op.role & Role.BACKWARD and name in op.reads]:
            old = f"{name}.old"
            variables[old] = Var(old, variables[name].dtype, variables[name].shape)
            for i in readers:
                ops[i] = ops[i].renamed({name: old}, {})
            last = max(i for i, op in enumerate(ops) if name in op.writes)
            ops.insert(last, build.assign(name, old, Role.FORWARD))
    return main.with_top(vars=variables, ops=tuple(ops))
