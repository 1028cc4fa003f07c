"""The fused ops of a transformer. Queries, keys and values are [batch, sequence, heads, size]."""

import math

import numpy as np

from ...ir import HALF
from ...ir.numbers import Array
from ...ops.attention import first_normalised
from ..call import Call, Kernel, Results, UnsupportedError


def _by_head(call: Call, slot: str) -> Array:
    """As [batch, heads, sequence, size], with a head that queries share repeated for each of them."""
    value = call[slot]
    return np.repeat(value, call["q"].shape[2] // value.shape[2], 2).swapaxes(1, 2)


def _scores(call: Call) -> Array:
    q, k, mask = _by_head(call, "q"), _by_head(call, "k"), call.get("attn_mask")
    scores: Array = q @ k.swapaxes(2, 3) / math.sqrt(q.shape[3])
    if not call.attr("causal", False):
        return scores if mask is None else scores + mask.reshape(-1, *mask.shape[-3:])
    if mask is not None:
        raise UnsupportedError("both causal and attn_mask")
    if q.shape[2] != k.shape[2]:  # Paddle's builds differ in the corner from which the diagonal starts
        raise UnsupportedError("causal queries and keys of different lengths")
    return np.where(np.tri(q.shape[2], dtype=bool), scores, -np.inf)


def _softmax(scores: Array) -> tuple[Array, Array]:
    """With the log of each row's sum. A row that is masked whole gets zeros, and a log of infinity."""
    top = scores.max(3, keepdims=True)
    masked = np.isneginf(top)
    powers = np.exp(scores - np.where(masked, 0, top))
    total = np.where(masked, 1, powers.sum(3, keepdims=True))
    return powers / total, np.where(masked, np.inf, top + np.log(total))[..., 0]


def _rate(call: Call) -> float:
    return 0.0 if call.attr("is_test", False) else float(call.attr("dropout", 0.0))


def _dropped(call: Call, weights: Array, seeds: Array) -> Array:
    if not (rate := _rate(call)):
        return weights
    draws = [np.random.default_rng(seed).random(weights.shape[2:]) for seed in seeds.ravel().tolist()]
    return np.where(np.reshape(draws, weights.shape) >= rate, weights / (1 - rate), 0)


def _attention(call: Call) -> Results:
    """Here seed_offset holds a seed for each sample and head, so that a shard draws its part of the whole mask."""
    if call.attr("return_softmax", False):
        raise UnsupportedError("return_softmax")
    batch, _, heads, _ = call["q"].shape
    seeds = (call.uniform((batch, 1, heads, 1)) * 2**53 if _rate(call) else np.zeros(2)).astype(np.int64)
    weights, log_sums = _softmax(_scores(call))
    out = _dropped(call, weights, seeds) @ _by_head(call, "v")
    return {"out": out.swapaxes(1, 2), "softmax_lse": log_sums, "seed_offset": seeds}


def _attention_grad(call: Call) -> Results:
    q, k, v, out, grad = (_by_head(call, slot) for slot in ("q", "k", "v", "out", "out@GRAD"))
    weights, log_sums = _softmax(_scores(call))
    # A GPU goes by the stored sums, so wrong ones must show. It stores float32, even if a file declares half.
    if call.variables[call.op.inputs["softmax_lse"][0]].dtype not in HALF:
        gaps = np.subtract(log_sums, call["softmax_lse"], np.zeros_like(log_sums), where=np.isfinite(log_sums))
        weights = weights * np.exp(gaps)[..., None]
    kept = _dropped(call, weights, call["seed_offset"])
    by_score = (kept * (grad @ v.swapaxes(2, 3)) - weights * (grad * out).sum(3, keepdims=True)) / math.sqrt(q.shape[3])
    by_head = {"q": by_score @ k, "k": by_score.swapaxes(2, 3) @ q, "v": kept.swapaxes(2, 3) @ grad}
    return {f"{slot}@GRAD": _summed_over_sharers(value, call[slot]) for slot, value in by_head.items()}


def _summed_over_sharers(by_head: Array, operand: Array) -> Array:
    return np.asarray(by_head.swapaxes(1, 2).reshape(*operand.shape[:3], -1, operand.shape[3]).sum(3))


def _sine_and_cosine(call: Call, x: Array) -> list[Array]:
    """For each position of x, ready to broadcast."""
    time_major, ids = call.attr("time_major", False), call.get("position_ids")
    length, size = x.shape[0 if time_major else 1], x.shape[3]
    if call.all("sin") and call.all("cos"):
        if call["sin"].ndim == 4 and len(call["sin"]) != 1:
            raise UnsupportedError("a table for each sample")
        tables = [call[slot].reshape(-1, size) for slot in ("sin", "cos")]
    elif ids is not None or not call.attr("use_neox_rotary_style", True):
        raise UnsupportedError("position_ids or rotated halves, and no sin and cos")
    else:
        angles = np.outer(
            np.arange(length), call.attr("rotary_emb_base", 10000.0) ** (np.arange(size) // 2 * -2 / size)
        )
        tables = [np.sin(angles).astype(x.dtype), np.cos(angles).astype(x.dtype)]
    positions = np.arange(length)[None] if ids is None else ids
    return [table[positions.T if time_major else positions][:, :, None] for table in tables]


def _quarter_turn(call: Call, x: Array) -> Array:
    """Paddle's "neox" style pairs neighbours. The other pairs the two halves."""
    if call.attr("use_neox_rotary_style", True):
        return np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    first, second = np.split(x, 2, -1)
    return np.concatenate([-second, first], -1)


def _rotary(call: Call) -> Results:
    sin, cos = _sine_and_cosine(call, call["q"])
    return {f"out_{slot}": x * cos + _quarter_turn(call, x) * sin for slot in "qkv" for x in call.all(slot)}


def _rotary_grad(call: Call) -> Results:
    sin, cos = _sine_and_cosine(call, call["out_q@GRAD"])
    given = ((slot, grad) for slot in "qkv" for grad in call.all(f"out_{slot}@GRAD"))
    return {f"{slot}@GRAD": grad * cos - _quarter_turn(call, grad * sin) for slot, grad in given}


def _as_rows(call: Call, value: Array) -> Array:
    return value.reshape(-1, math.prod(value.shape[first_normalised(call.attr, value.ndim) :]))


def _weight(call: Call) -> Array:
    return next(iter(call.all("scale") + call.all("norm_weight")), np.ones(1, call["x"].dtype))


def _rms_norm(call: Call) -> Results:
    if call.attr("quant_scale", 0) > 0:
        raise UnsupportedError("quant_scale")
    x, residual = call["x"], call.get("residual")
    if residual is None and call.all("bias"):
        raise UnsupportedError("a bias and no residual")
    rows = _as_rows(call, x if residual is None else x + residual) + sum(bias.ravel() for bias in call.all("bias"))
    inverse = 1 / np.sqrt(np.square(rows).mean(1, keepdims=True) + call.attr("epsilon", 1e-5))
    y = (rows * inverse * _weight(call).ravel() + sum(bias.ravel() for bias in call.all("norm_bias"))).reshape(x.shape)
    saved = call.op.output("invvar") or call.op.output("inv_var")
    flat = saved is not None and len(call.variables[saved].shape) == 1
    inverse = inverse.reshape((-1,) if flat else x.shape[: first_normalised(call.attr, x.ndim)])
    total = None if residual is None else rows.reshape(x.shape)
    return {"y": y, "out": y, "invvar": inverse, "inv_var": inverse, "residual_out": total}


def _rms_norm_grad(call: Call) -> Results:
    if call.all("bias") or call.all("residual"):
        raise UnsupportedError("a bias or a residual")
    (inverse,), (grad,) = call.all("invvar") + call.all("inv_var"), call.all("y@GRAD") + call.all("out@GRAD")
    inverse, grad, weight = inverse.reshape(-1, 1), _as_rows(call, grad), _weight(call)
    normal, scaled = _as_rows(call, call["x"]) * inverse, grad * weight.ravel()
    by_x = (scaled - normal * (scaled * normal).mean(1, keepdims=True)) * inverse
    sums = {"scale": grad * normal, "norm_weight": grad * normal, "norm_bias": grad}
    found = {f"{slot}@GRAD": sums[slot].sum(0).reshape(call[slot].shape) for slot in sums if call.all(slot)}
    return {"x@GRAD": by_x.reshape(call["x"].shape), **found}


def _gate_and_value(call: Call) -> tuple[Array, Array, Array]:
    """With the gate's sigmoid between them."""
    gate, value = (call["x"], call["y"]) if call.all("y") else np.split(call["x"], 2, -1)
    return gate, np.exp(-np.logaddexp(0, -gate)), value


def _swiglu(call: Call) -> Results:
    gate, sigmoid, value = _gate_and_value(call)
    return {"out": gate * sigmoid * value}


def _swiglu_grad(call: Call) -> Results:
    (gate, sigmoid, value), grad = _gate_and_value(call), call["out@GRAD"]
    by_gate, by_value = grad * value * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid
    if call.all("y"):
        return {"x@GRAD": by_gate, "y@GRAD": by_value}
    return {"x@GRAD": np.concatenate([by_gate, by_value], -1)}


KERNELS = {
    "flash_attn": Kernel(_attention, _attention_grad),
    "fused_rotary_position_embedding": Kernel(_rotary, _rotary_grad),
    "fused_rms_norm fused_rms_norm_ext fused_rms_norm_quant rms_norm": Kernel(_rms_norm, _rms_norm_grad),
    "swiglu": Kernel(_swiglu, _swiglu_grad),
}
