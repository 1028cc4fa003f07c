"""The fused ops of a transformer, which a CPU build cannot run, beside the same arithmetic in plain Paddle ops."""

import numpy as np
import paddle
from paddle.nn import functional

from meshpass.ir import DType, Role, Var, make_op

ROTARY = "fused_rotary_position_embedding"
_CONSTANTS = {"attn_mask", "fixed_seed_offset", "sin", "cos", "position_ids"}
_UNREAD_BY_GRADIENT = {"q", "k", "v"}  # of the rotary op


def attention(q, k, v, attn_mask=None, causal=False, dropped=1.0, **_):
    """`dropped` is what dropout multiplies the weights by."""
    heads = paddle.assign(np.arange(q.shape[2]) * k.shape[2] // q.shape[2])
    k, v = (paddle.index_select(x, heads, 2) for x in (k, v))
    q, k, v = (x.transpose([0, 2, 1, 3]) for x in (q, k, v))
    scores = paddle.matmul(q, k, transpose_y=True) * q.shape[3] ** -0.5
    if causal:
        attn_mask = paddle.triu(paddle.full(scores.shape[2:], -1e9), 1)
    scores = scores if attn_mask is None else scores + attn_mask
    out = paddle.matmul(functional.softmax(scores) * dropped, v).transpose([0, 2, 1, 3])
    return {"out": out, "softmax_lse": paddle.logsumexp(scores, 3)}


def rotary(sin=None, cos=None, position_ids=None, use_neox_rotary_style=True, time_major=False, **given):
    swap = [1, 0, 2, 3] if time_major else [0, 1, 2, 3]
    operands = {slot: given[slot].transpose(swap) for slot in "qkv" if slot in given}
    _, length, _, size = operands["q"].shape
    if sin is None:
        speeds = given.get("rotary_emb_base", 10000.0) ** -np.linspace(0, 1, size // 2, endpoint=False)
        angles = paddle.assign(np.outer(range(length), speeds.repeat(2)).astype("float32"))
        sin, cos = angles.sin(), angles.cos()
    ids = paddle.arange(length).unsqueeze(0) if position_ids is None else position_ids
    sin, cos = (functional.embedding(ids, table.reshape([-1, size])).unsqueeze(2) for table in (sin, cos))
    turn = np.array([[0, 1], [-1, 0]])
    turn = np.kron(np.eye(size // 2), turn) if use_neox_rotary_style else np.kron(turn, np.eye(size // 2))
    turn = paddle.assign(turn.astype("float32"))
    return {f"out_{slot}": (x * cos + paddle.matmul(x, turn) * sin).transpose(swap) for slot, x in operands.items()}


def rms_norm(x, epsilon, residual=None, bias=0.0, norm_bias=0.0, begin_norm_axis=None, normalized_shape=(0,), **given):
    total = x if residual is None else x + residual + bias
    axes = list(range(begin_norm_axis or x.ndim - len(normalized_shape), x.ndim))
    inverse = paddle.rsqrt(total.square().mean(axes, keepdim=True) + epsilon)
    y = total * inverse * given.get("scale", given.get("norm_weight", 1.0)) + norm_bias
    if "norm_weight" not in given:
        return {"y": y, "invvar": inverse.squeeze(axes)}
    return {"out": y} | ({"inv_var": inverse.flatten()} if residual is None else {"residual_out": total})


def swiglu(x, y=None):
    gate, value = x.chunk(2, x.ndim - 1) if y is None else (x, y)
    return {"out": functional.silu(gate) * value}


COMPOSED = {"flash_attn": attention, ROTARY: rotary, "swiglu": swiglu}
COMPOSED |= dict.fromkeys(("rms_norm", "fused_rms_norm", "fused_rms_norm_ext", "fused_rms_norm_quant"), rms_norm)


def differentiated(slots):
    return [slot for slot in slots if slot not in _CONSTANTS]


def results(slots):
    """The outputs that have gradients."""
    return [slot for slot in slots if slot == "y" or slot.startswith("out")]


def side_results(op_type, name, dtype=DType.FLOAT32):
    """The outputs that the plain ops lack, as Paddle 2.6 declares them."""
    if op_type != "flash_attn":
        return {}
    dtypes = {"softmax": dtype, "seed_offset": DType.INT64}
    return {slot: Var(f"{name}.{slot}", dtypes[slot], ()) for slot in dtypes}


def gradient_op(op, incoming, outgoing):
    """With the slots that Paddle gives it. `incoming` and `outgoing` name the gradients, by their forward slots."""
    saved = ("out", "softmax_lse", "seed_offset") if op.type == "flash_attn" else ("invvar", "inv_var")
    unread = _UNREAD_BY_GRADIENT if op.type == ROTARY else {"fixed_seed_offset"}
    inputs = {slot: names for slot, names in op.inputs.items() if slot not in unread}
    inputs |= {slot: op.outputs[slot] for slot in saved if slot in op.outputs}
    inputs |= {f"{slot}@GRAD": name for slot, name in incoming.items()}
    outputs = {f"{slot}@GRAD": name for slot, name in outgoing.items()}
    made = make_op(f"{op.type}_grad", inputs, outputs, Role.BACKWARD)
    return made.replace(attrs=op.attrs | made.attrs)
