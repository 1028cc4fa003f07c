"""Functions of one element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir.numbers import Array
from ..call import Call, Kernel, Results
from .operands import number, summed_to

Formula = Callable[..., Any]


def _each(function: Formula, slope: Formula | None = None, of: str = "X", /, **defaults: Any) -> Kernel:
    """Both formulas take the attributes named in `defaults`, in order. `slope` is the derivative, given `of`."""

    def attrs(call: Call) -> list[Any]:
        return [call.attr(name, default) for name, default in defaults.items()]

    def forward(call: Call) -> Results:
        return {"Out": function(call["X"], *attrs(call))}

    def gradient(call: Call) -> Results:
        assert slope is not None
        return {"X@GRAD": call["Out@GRAD"] * slope(call[of], *attrs(call))}

    return Kernel(forward, gradient if slope else None)


def _stepwise(function: Formula) -> Kernel:
    return Kernel(_each(function).forward, lambda call: {"X@GRAD": np.zeros_like(call["Out@GRAD"])})


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _normal_cdf(x: Array) -> Any:
    if x.dtype == np.float64:
        return 0.5 + 0.5 * _erf(x / math.sqrt(2))
    # Abramowitz and Stegun 26.2.17, which is as exact as float32 and much faster than math.erf.
    t = 1 / (1 + 0.2316419 * abs(x))
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return 0.5 + np.copysign(0.5 - _normal_density(x) * series, x)


def _normal_density(x: Array) -> Any:
    return np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


def _gelu_tanh(x: Array) -> Any:
    return np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))


def _gelu(x: Array, approximate: bool) -> Any:
    return 0.5 * x * (1 + _gelu_tanh(x)) if approximate else x * _normal_cdf(x)


def _gelu_slope(x: Array, approximate: bool) -> Any:
    if not approximate:
        return _normal_cdf(x) + x * _normal_density(x)
    t = _gelu_tanh(x)
    return 0.5 * (1 + t + x * (1 - t * t) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x))


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _silu_slope(x: Array) -> Any:
    s = _sigmoid(x)
    return s * (1 + x * (1 - s))


def _softplus(x: Array, beta: float, threshold: float) -> Any:
    return np.where(beta * x > threshold, x, np.log1p(np.exp(beta * x)) / beta)


def _mish_slope(x: Array, threshold: float) -> Any:
    soft = _softplus(x, 1, threshold)
    t = np.tanh(soft)
    return t - x * (1 - t * t) * np.expm1(-soft)


def _logit(x: Array, eps: float) -> Any:
    kept = np.clip(x, eps, 1 - eps) if eps else x
    return np.log(kept / (1 - kept))


def _power_grad(call: Call) -> Results:
    factor = number(call, "factor", 1.0, "FactorTensor")
    return {"X@GRAD": call["Out@GRAD"] * factor * call["X"] ** (factor - 1)}


def _limits(call: Call) -> tuple[float, float]:
    return number(call, "min", slot="Min"), number(call, "max", slot="Max")


def _clip_grad(call: Call) -> Results:
    x, (low, high) = call["X"], _limits(call)
    return {"X@GRAD": np.where((x > low) & (x < high), call["Out@GRAD"], 0)}


def _slopes(call: Call) -> Array:
    """prelu's Alpha, shaped to broadcast against X."""
    x, alpha, mode = call["X"], call["Alpha"], call.attr("mode", "all")
    if mode == "element":
        return alpha.reshape(x.shape[1:])
    if mode == "channel":
        trailing = x.ndim - 2 if call.attr("data_format", "NCHW").startswith("NC") else 0
        return alpha.reshape(-1, *(1,) * trailing)
    return alpha.reshape(())


def _prelu(call: Call) -> Results:
    x = call["X"]
    return {"Out": np.where(x > 0, x, x * _slopes(call))}


def _prelu_grad(call: Call) -> Results:
    x, slopes, upstream = call["X"], _slopes(call), call["Out@GRAD"]
    return {
        "X@GRAD": np.where(x > 0, upstream, upstream * slopes),
        "Alpha@GRAD": summed_to(np.where(x > 0, 0, upstream * x), slopes.shape).reshape(call["Alpha"].shape),
    }


KERNELS = {
    "abs": _each(np.abs, np.sign),
    "acos": _each(np.arccos, lambda x: -1 / np.sqrt(1 - x * x)),
    "acosh": _each(np.arccosh, lambda x: 1 / np.sqrt(x * x - 1)),
    "asin": _each(np.arcsin, lambda x: 1 / np.sqrt(1 - x * x)),
    "asinh": _each(np.arcsinh, lambda x: 1 / np.sqrt(x * x + 1)),
    "atan": _each(np.arctan, lambda x: 1 / (1 + x * x)),
    "atanh": _each(np.arctanh, lambda x: 1 / (1 - x * x)),
    "bitwise_not": _each(np.invert),
    "brelu": _each(np.clip, lambda x, low, high: (x > low) & (x < high), t_min=0.0, t_max=24.0),
    "ceil": _stepwise(np.ceil),
    "celu": _each(
        lambda x, a: np.where(x < 0, a * np.expm1(x / a), x), lambda x, a: np.exp(np.minimum(x, 0) / a), alpha=1.0
    ),
    "clip": Kernel(lambda call: {"Out": np.clip(call["X"], *_limits(call))}, _clip_grad),
    "cos": _each(np.cos, lambda x: -np.sin(x)),
    "cosh": _each(np.cosh, np.sinh),
    "elu": _each(
        lambda x, a: np.where(x < 0, a * np.expm1(x), x), lambda x, a: np.where(x > 0, 1, a * np.exp(x)), alpha=1.0
    ),
    "erf": _each(_erf, lambda x: np.exp(-x * x) * (2 / math.sqrt(math.pi))),
    "exp": _each(np.exp, lambda y: y, "Out"),
    "expm1": _each(np.expm1, lambda y: y + 1, "Out"),
    "floor": _stepwise(np.floor),
    "gelu": _each(_gelu, _gelu_slope, approximate=False),
    "hard_shrink": _each(lambda x, t: x * (abs(x) > t), lambda x, t: abs(x) > t, threshold=0.5),
    "hard_sigmoid": _each(
        lambda x, slope, offset: np.clip(x * slope + offset, 0, 1),
        lambda y, slope, offset: ((y > 0) & (y < 1)).astype(y.dtype) * slope,
        "Out",
        slope=0.2,
        offset=0.5,
    ),
    "hard_swish": _each(lambda x: x * np.clip(x + 3, 0, 6) / 6, lambda x: np.where(x < 3, (x > -3) * (x / 3 + 0.5), 1)),
    "isfinite_v2": _each(np.isfinite),
    "isinf_v2": _each(np.isinf),
    "isnan_v2": _each(np.isnan),
    "leaky_relu": _each(
        lambda x, a: np.where(x > 0, x, a * x), lambda x, a: np.where(x < 0, a, 1).astype(x.dtype), alpha=0.02
    ),
    "log": _each(np.log, lambda x: 1 / x),
    "log10": _each(np.log10, lambda x: 1 / (x * math.log(10))),
    "log1p": _each(np.log1p, lambda x: 1 / (1 + x)),
    "log2": _each(np.log2, lambda x: 1 / (x * math.log(2))),
    "logical_not": _each(np.logical_not),
    "logit": _each(_logit, lambda x, eps: np.where((x < eps) | (x > 1 - eps), 0, 1 / (x * (1 - x))), eps=1e-6),
    "logsigmoid": _each(lambda x: -np.logaddexp(0, -x), lambda x: _sigmoid(-x)),
    "mish": _each(lambda x, t: x * np.tanh(_softplus(x, 1, t)), _mish_slope, threshold=20.0),
    "pow": Kernel(lambda call: {"Out": call["X"] ** number(call, "factor", 1.0, "FactorTensor")}, _power_grad),
    "prelu": Kernel(_prelu, _prelu_grad),
    "reciprocal": _each(lambda x: 1 / x, lambda y: -y * y, "Out"),
    "relu": _each(lambda x: np.maximum(x, 0), lambda y: y > 0, "Out"),
    "relu6": _each(lambda x: np.clip(x, 0, 6), lambda y: (y > 0) & (y < 6), "Out"),
    "round": _stepwise(lambda x: np.trunc(x) + np.trunc(2 * (x - np.trunc(x)))),  # halves go away from zero
    "rsqrt": _each(lambda x: 1 / np.sqrt(x), lambda y: -0.5 * y * y * y, "Out"),
    "selu": _each(
        lambda x, scale, a: scale * np.where(x > 0, x, a * np.expm1(x)),
        lambda y, scale, a: np.where(y > 0, scale, y + scale * a),
        "Out",
        scale=1.0507009873554805,
        alpha=1.6732632423543772,
    ),
    "sigmoid": _each(_sigmoid, lambda y: y * (1 - y), "Out"),
    "sign": _each(np.sign),
    "silu swish": _each(lambda x: x * _sigmoid(x), _silu_slope),
    "sin": _each(np.sin, np.cos),
    "sinh": _each(np.sinh, np.cosh),
    "softplus": _each(
        _softplus, lambda x, beta, t: np.where(beta * x > t, 1, _sigmoid(beta * x)), beta=1.0, threshold=20.0
    ),
    "softshrink": _each(lambda x, t: x - np.clip(x, -t, t), lambda x, t: abs(x) > t, "X", **{"lambda": 0.5}),
    "softsign": _each(lambda x: x / (1 + abs(x)), lambda x: 1 / (1 + abs(x)) ** 2),
    "sqrt": _each(np.sqrt, lambda y: 0.5 / y, "Out"),
    "square": _each(np.square, lambda x: 2 * x),
    "stanh": _each(
        lambda x, a, b: b * np.tanh(a * x),
        lambda x, a, b: a * b * (1 - np.tanh(a * x) ** 2),
        scale_a=0.67,
        scale_b=1.7159,
    ),
    "tan": _each(np.tan, lambda x: 1 / np.cos(x) ** 2),
    "tanh": _each(np.tanh, lambda y: 1 - y * y, "Out"),
    "tanh_shrink": _each(lambda x: x - np.tanh(x), lambda x: np.tanh(x) ** 2),
    "thresholded_relu": _each(lambda x, t: x * (x > t), lambda x, t: x > t, threshold=1.0),
}
