"""A LLaMA block, with fused ops or with the plain ops that they stand for.

A CPU build cannot append a fused op. So a py_func stands in for each while Paddle builds the backward pass.
"""

from dataclasses import replace

import numpy as np
import paddle

from meshpass.ir import NO_VARIABLE, Program, Role, make_op
from meshpass.proto import read_program, write_program
from support import fused_ops, models
from support.fused_ops import COMPOSED, ROTARY
from support.models.parts import classify, features, linear, momentum

LENGTH, HEADS, SIZE = 6, 4, 4
WIDTH = HEADS * SIZE


def _block(call, shared=2, gate_with_up=True, mask=None, half=None, seed=False, **attention):
    def normed(x):
        weight = paddle.static.create_parameter(
            [WIDTH], "float32", default_initializer=paddle.nn.initializer.Constant(1)
        )
        return call("fused_rms_norm", {"x": x, "scale": weight}, {"y": x.shape, "invvar": x.shape[:2]}, epsilon=1e-3)[0]

    x = linear(features(LENGTH, WIDTH), WIDTH)
    hidden = normed(x)
    q, k, v = (linear(hidden, n * SIZE, bias_attr=False).reshape([0, 0, n, SIZE]) for n in (HEADS, shared, shared))
    angles = paddle.assign(np.outer(range(LENGTH), [1, 0.1, 1, 0.1]).astype("float32"))
    inputs = {"q": q, "k": k, "sin": angles.sin(), "cos": angles.cos()}
    q, k = call(ROTARY, inputs, {"out_q": q.shape, "out_k": k.shape}, use_neox_rotary_style=False)
    inputs = {slot: value.astype(half) if half else value for slot, value in zip("qkv", (q, k, v))}
    if mask:
        inputs["attn_mask"] = paddle.triu(paddle.full([1, 1, LENGTH, LENGTH], mask), 1)
    if seed:
        inputs["fixed_seed_offset"] = paddle.assign(np.array([7, 0]))
    outputs = {"out": q.shape, "softmax_lse": (-1, HEADS, LENGTH)}
    out, _ = call("flash_attn", inputs, outputs, **{"causal": not mask, "dropout": 0.0, "is_test": False} | attention)
    x += linear((out.astype("float32") if half else out).reshape([0, 0, WIDTH]), WIDTH)
    hidden = normed(x)
    inputs = {"x": linear(hidden, 48)} if gate_with_up else {"x": linear(hidden, 24), "y": linear(hidden, 24)}
    x += linear(call("swiglu", inputs, {"out": (-1, LENGTH, 24)})[0], WIDTH)
    return classify(x.mean(1)), momentum()


def plain(folder, **options):
    def call(op_type, inputs, outputs, **attrs):
        made = COMPOSED[op_type](**inputs, **attrs)
        return [made[slot] for slot in outputs]

    return models.export(lambda: _block(call, **options), folder)


def fused(folder, **options):
    calls = {}

    def call(op_type, inputs, outputs, **attrs):
        block, dtype = paddle.static.default_main_program().global_block(), next(iter(inputs.values())).dtype
        made = [
            block.create_var(shape=shape, dtype=dtype if fused_ops.results([slot]) else "float32")
            for slot, shape in outputs.items()
        ]
        paddle.static.py_func(lambda: None, list(inputs.values()), made, lambda: None)
        names = ({slot: var.name for slot, var in pairs} for pairs in (inputs.items(), zip(outputs, made)))
        calls[made[0].name] = make_op(op_type, *names, Role.FORWARD, **attrs)
        return made

    path = models.export(lambda: _block(call, **options), folder) / "main.pdmodel"
    path.write_bytes(write_program(_with_fused_ops(read_program(path.read_bytes()), calls)))
    return folder


def _with_fused_ops(program, calls):
    variables, whole = dict(program.vars), {}
    for name, op in calls.items():
        sides = fused_ops.side_results(op.type, name, variables[name].dtype)
        variables |= {var.name: var for var in sides.values()}
        whole[name] = op.replace(outputs=op.outputs | {slot: (var.name,) for slot, var in sides.items()})

    def real(op):
        if op.type != "py_func":
            return op
        if not op.role & Role.BACKWARD:
            return whole[op.writes[0]]
        name = next(name for name in reversed(op.reads) if name in calls)
        forward = calls[name]
        incoming = dict(zip(fused_ops.results(forward.outputs), op.inputs["X"][-len(forward.outputs) :]))
        outgoing = dict(zip(forward.inputs, op.outputs["Out"]))
        outgoing = {
            slot: outgoing[slot] for slot in fused_ops.differentiated(outgoing) if outgoing[slot] != NO_VARIABLE
        }
        for slot, gradient in outgoing.items():
            source = variables[forward.input(slot)]
            variables[gradient] = variables[gradient].replace(shape=source.shape, dtype=source.dtype)
        return fused_ops.gradient_op(whole[name], incoming, outgoing)

    ops = tuple(map(real, program.ops))
    return Program((replace(program.blocks[0], vars=variables, ops=ops),))
