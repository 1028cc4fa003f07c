"""Ops that normalise."""

import math

import numpy as np

from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError
from .images import as_stored, image

Axes = tuple[int, ...]


def log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))  # type: ignore[no-any-return]


def _softmax(call: Call) -> Results:
    x, axis = call["X"], call.attr("axis", -1)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return {"Out": powers / powers.sum(axis, keepdims=True)}


def _softmax_grad(call: Call) -> Results:
    out, grad = call["Out"], call["Out@GRAD"]
    return {"X@GRAD": out * (grad - (grad * out).sum(call.attr("axis", -1), keepdims=True))}


def _log_softmax_grad(call: Call) -> Results:
    grad = call["Out@GRAD"]
    return {"X@GRAD": grad - np.exp(call["Out"]) * grad.sum(call.attr("axis", -1), keepdims=True)}


def _moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    mean = x.mean(axes, keepdims=True)
    return mean, np.square(x - mean).mean(axes, keepdims=True)


def _inverse_deviation(call: Call, variance: Array) -> Array:
    return 1 / np.sqrt(variance + call.attr("epsilon", 1e-5))  # type: ignore[no-any-return]


def _through_moments(grad: Array, normal: Array, inverse: Array, axes: Axes) -> Array:
    """From the gradient of the normalised values to that of the values, whose mean and variance move with them."""
    result: Array = (
        grad - grad.mean(axes, keepdims=True) - normal * (grad * normal).mean(axes, keepdims=True)
    ) * inverse
    return result


def _column(value: Array, rank: int) -> Array:
    """A value for each channel, ready to broadcast."""
    return value.reshape(-1, *(1,) * (rank - 2))


def _scaled(call: Call, value: Array) -> Array:
    return value * _column(call["Scale"], value.ndim) if call.all("Scale") else value


def _affine(call: Call, normal: Array) -> Array:
    scaled = _scaled(call, normal)
    return scaled + _column(call["Bias"], normal.ndim) if call.all("Bias") else scaled


def _all_but_channels(x: Array) -> Axes:
    return (0, *range(2, x.ndim))


def _affine_grads(grad: Array, normal: Array) -> dict[str, Array]:
    axes = _all_but_channels(grad)
    return {"Scale@GRAD": (grad * normal).sum(axes), "Bias@GRAD": grad.sum(axes)}


def _rows(call: Call, slot: str) -> Array:
    value = call[slot]
    return value.reshape(-1, math.prod(value.shape[call.attr("begin_norm_axis", 1) :]))


def _layer_norm(call: Call) -> Results:
    shape, rows = call["X"].shape, _rows(call, "X")
    mean, variance = _moments(rows, (1,))
    y = _affine(call, (rows - mean) * _inverse_deviation(call, variance))
    # Whether the statistics are flat depends on the version of Paddle that saved the program.
    flat = any(len(call.variables[name].shape or ()) == 1 for name in call.op.outputs.get("Mean", ()))
    outer = (-1,) if flat else shape[: call.attr("begin_norm_axis", 1)]
    return {"Y": y.reshape(shape), "Mean": mean.reshape(outer), "Variance": variance.reshape(outer)}


def _layer_norm_grad(call: Call) -> Results:
    grad, inverse = _rows(call, "Y@GRAD"), _inverse_deviation(call, call["Variance"].reshape(-1, 1))
    normal = (_rows(call, "X") - call["Mean"].reshape(-1, 1)) * inverse
    back = _through_moments(_scaled(call, grad), normal, inverse, (1,))
    return {"X@GRAD": back.reshape(call["X"].shape), **_affine_grads(grad, normal)}


def _batch_norm(call: Call) -> Results:
    if call.all("MomentumTensor"):  # Paddle 2.6 ignores it on a CPU
        raise UnsupportedError("MomentumTensor")
    x, old_mean, old_variance = image(call, "X"), call["Mean"], call["Variance"]
    testing = call.attr("is_test", False) and not call.attr("trainable_statistics", False)
    moved = {"MeanOut": old_mean, "VarianceOut": old_variance}
    if testing or call.attr("use_global_stats", False):
        mean, variance = _column(old_mean, x.ndim), _column(old_variance, x.ndim)
    elif x.size == x.shape[1]:  # Paddle passes a lone value of each channel through
        return {"Y": call["X"], "SavedMean": old_mean * 0, "SavedVariance": old_mean * 0, "ReserveSpace": x[:0].ravel()}
    else:
        mean, variance = _moments(x, _all_but_channels(x))
        keep = call.attr("momentum", 0.9)
        moved["MeanOut"] = old_mean * keep + mean.ravel() * (1 - keep)
        moved["VarianceOut"] = old_variance * keep + variance.ravel() * (1 - keep)
    inverse = _inverse_deviation(call, variance)
    saved = {"SavedMean": mean.ravel(), "SavedVariance": inverse.ravel()}  # not a variance, in spite of its name
    return {"Y": as_stored(call, _affine(call, (x - mean) * inverse)), **moved, **saved, "ReserveSpace": x[:0].ravel()}


def _batch_norm_grad(call: Call) -> Results:
    x, grad = image(call, "X"), image(call, "Y@GRAD")
    if call.attr("is_test", False) or call.attr("use_global_stats", False):
        mean, variance = (call[slot if call.all(slot) else f"{slot}Out"] for slot in ("Mean", "Variance"))
        inverse = _column(_inverse_deviation(call, variance), x.ndim)
        normal = (x - _column(mean, x.ndim)) * inverse
        back = _scaled(call, grad) * inverse
    elif x.size == x.shape[1]:
        return {"X@GRAD": call["Y@GRAD"], **dict.fromkeys(("Scale@GRAD", "Bias@GRAD"), np.zeros(x.size, x.dtype))}
    else:
        inverse = _column(call["SavedVariance"], x.ndim)
        normal = (x - _column(call["SavedMean"], x.ndim)) * inverse
        back = _through_moments(_scaled(call, grad), normal, inverse, _all_but_channels(x))
    return {"X@GRAD": as_stored(call, back), **_affine_grads(grad, normal)}


def _in_groups(call: Call, value: Array) -> Array:
    """Instance norm is group norm with a group for each channel."""
    return value.reshape(len(value), call.attr("groups", value.shape[1]), -1)


def _group_norm(call: Call) -> Results:
    x = image(call, "X")
    groups = _in_groups(call, x)
    mean, variance = _moments(groups, (2,))
    inverse = _inverse_deviation(call, variance)
    return {
        "Y": as_stored(call, _affine(call, ((groups - mean) * inverse).reshape(x.shape))),
        "Mean": mean[..., 0],
        "Variance": variance[..., 0],
        "SavedMean": mean.ravel(),
        "SavedVariance": inverse.ravel(),
    }


def _group_norm_grad(call: Call) -> Results:
    grad, groups = image(call, "Y@GRAD"), _in_groups(call, image(call, "X"))
    shape = (*groups.shape[:2], 1)
    if call.all("SavedMean"):
        mean, inverse = call["SavedMean"], call["SavedVariance"]
    else:
        mean, inverse = call["Mean"], _inverse_deviation(call, call["Variance"])
    normal = (groups - mean.reshape(shape)) * inverse.reshape(shape)
    back = _through_moments(_in_groups(call, _scaled(call, grad)), normal, inverse.reshape(shape), (2,))
    return {"X@GRAD": as_stored(call, back.reshape(grad.shape)), **_affine_grads(grad, normal.reshape(grad.shape))}


def _unit_length(call: Call) -> Results:
    x = call["X"]
    length = np.sqrt(np.square(x).sum(call.attr("axis"), keepdims=True) + call.attr("epsilon", 1e-10))
    return {"Out": x / length, "Norm": length}


def _unit_length_grad(call: Call) -> Results:
    unit, grad = call["X"] / call["Norm"], call["Out@GRAD"]
    return {"X@GRAD": (grad - unit * (grad * unit).sum(call.attr("axis"), keepdims=True)) / call["Norm"]}


def _clip_by_norm(call: Call) -> Results:
    x, most = call["X"], call.attr("max_norm")
    return {"Out": x * (most / np.maximum(np.sqrt(np.square(x).sum()), most))}


def _over_neighbours(call: Call, x: Array) -> Array:
    """For each channel, the sum over the `n` channels around it."""
    count = call.attr("n", 5)
    if count % 2 == 0:
        raise UnsupportedError("an even n")
    padded = np.pad(x, [(0, 0), (count // 2, count // 2), (0, 0), (0, 0)])
    return np.lib.stride_tricks.sliding_window_view(padded, count, 1).sum(-1)  # type: ignore[no-any-return]


def _lrn(call: Call) -> Results:
    x = image(call, "X")
    base = call.attr("k", 2.0) + call.attr("alpha", 1e-4) * _over_neighbours(call, np.square(x))
    return {"Out": as_stored(call, x * base ** -call.attr("beta", 0.75)), "MidOut": as_stored(call, base)}


def _lrn_grad(call: Call) -> Results:
    x, out, base, grad = (image(call, slot) for slot in ("X", "Out", "MidOut", "Out@GRAD"))
    alpha, beta = call.attr("alpha", 1e-4), call.attr("beta", 0.75)
    through_base = 2 * alpha * beta * x * _over_neighbours(call, grad * out / base)
    return {"X@GRAD": as_stored(call, grad * base**-beta - through_base)}


KERNELS = {
    "lrn": Kernel(_lrn, _lrn_grad),
    "softmax": Kernel(_softmax, _softmax_grad),
    "log_softmax": Kernel(lambda call: {"Out": log_softmax(call["X"], call.attr("axis", -1))}, _log_softmax_grad),
    "layer_norm": Kernel(_layer_norm, _layer_norm_grad),
    "batch_norm": Kernel(_batch_norm, _batch_norm_grad),
    "group_norm instance_norm": Kernel(_group_norm, _group_norm_grad),
    "norm": Kernel(_unit_length, _unit_length_grad),
    "clip_by_norm": Kernel(_clip_by_norm),
}
