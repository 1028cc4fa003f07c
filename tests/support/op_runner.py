"""Builds single ops in real Paddle, with their gradient ops, and runs them."""

from dataclasses import dataclass

import numpy as np
import paddle
from paddle.base import core

from meshpass.ir import Block, DType, Program, Var
from meshpass.proto import read_program, write_program

BATCH = 4  # what a size of -1 is at run time


@dataclass(frozen=True)
class Draw:
    """An input that is not floats between 0.1 and 0.9."""

    shape: tuple
    low: float
    high: float
    dtype: str = "float32"

    def value(self, random):
        shape = [BATCH if size < 0 else size for size in self.shape]
        drawn = random.uniform(self.low, self.high, shape)
        return np.asarray(drawn if self.dtype.startswith("float") else np.floor(drawn)).astype(self.dtype)


class Case:
    """One op. An input is a shape, a `Draw`, an array or a list of them.

    Among the outputs, `Out*2` is two of them, and `ParamOut=Param` is written in place. `Out:int32` declares
    a dtype, for the few ops whose own Paddle does not infer.
    """

    def __init__(self, op_type, inputs, outputs="Out", *, gradient=True, **attrs):
        self.type, self.inputs, self.outputs, self.gradient, self.attrs = op_type, inputs, outputs, gradient, attrs

    def build(self):
        """The program of the op and its gradient ops, and values for the op's inputs."""
        paddle.enable_static()
        program, random = paddle.static.Program(), np.random.default_rng(0)
        block = program.global_block()
        values, inputs, outputs = {}, {}, {}
        for slot, given in self.inputs.items():
            for i, entry in enumerate(given if isinstance(given, list) else [given]):
                draw = entry if isinstance(entry, Draw | np.ndarray) else Draw(entry, 0.1, 0.9)
                values[f"{slot}_{i}"] = draw.value(random) if isinstance(draw, Draw) else draw.copy()
                var = block.create_var(name=f"{slot}_{i}", shape=draw.shape, dtype=draw.dtype)
                inputs.setdefault(slot, []).append(var)
        for entry in self.outputs.split():
            slot, _, dtype = entry.partition(":")
            slot, _, updated = slot.partition("=")
            slot, _, count = slot.partition("*")
            fresh = range(0 if updated else int(count or 1))
            outputs[slot] = inputs.get(updated) or [
                block.create_var(name=f"{slot}_out{i}", dtype=dtype or "float32") for i in fresh
            ]
        op = block.append_op(type=self.type, inputs=inputs, outputs=outputs, attrs=self.attrs)
        op.desc.check_attrs()  # fills in the defaults, which gradient ops do not get
        if self.gradient and core.has_non_empty_grad_op_maker(self.type):
            _append_gradient(block.desc, op.desc)
        return read_program(program.desc.serialize_to_string()), values


def _append_gradient(block, forward):
    for made in core.get_grad_op_desc(forward, set(), [])[0]:
        op = block.append_op()
        op.copy_from(made)
        for name in op.input_arg_names() + op.output_arg_names():
            if name.endswith("@GRAD"):
                source, var = block.find_var(name.removesuffix("@GRAD").encode()), block.var(name.encode())
                var.set_shape(source.shape())
                var.set_dtype(source.dtype())


def run(ops, values, shapes):
    """What the ops write. `shapes` declares it. An output that Paddle leaves without data is left out."""
    variables = {name: Var(name, DType.FLOAT32, shape, persistable=True) for name, shape in shapes.items()}
    scope = core.Scope()
    for name, value in values.items():
        variables[name] = Var(name, DType[value.dtype.name.upper()], value.shape, persistable=True)
        scope.var(name).get_tensor().set(np.array(value, order="C"), paddle.CPUPlace())
    program = paddle.static.Program.parse_from_string(write_program(Program((Block(0, -1, variables, tuple(ops)),))))
    paddle.static.Executor(paddle.CPUPlace()).run(program, scope=scope)
    written = {}
    for op in ops:
        for slot, names in op.outputs.items():
            for name in names:
                tensor = scope.find_var(name).get_tensor()
                if slot == "XShape":
                    written[name] = np.zeros(tensor.shape(), "float32")
                elif tensor._is_initialized():
                    written[name] = np.array(tensor)
    return written
