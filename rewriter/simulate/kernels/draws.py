"""Random ops. Each element comes from its own uniform value, so a slice of the draw gives a slice of the result."""

import math
from typing import Any

import numpy as np

from ...ir import DType
from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError
from .creation import given_shape
from .operands import number, numpy_type


def _normal_quantile(uniform: Array) -> Any:
    """Abramowitz and Stegun 26.2.23, within 5e-4."""
    t = np.sqrt(-2 * np.log(np.minimum(uniform, 1 - uniform)))
    size = t - (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)))
    return np.copysign(size, uniform - 0.5)


def _uniform(call: Call) -> Results:
    if call.attr("diag_num", 0):
        raise UnsupportedError("diag_num")
    low, high = number(call, "min", -1.0), number(call, "max", 1.0)
    return {"Out": (low + (high - low) * call.uniform(given_shape(call))).astype(numpy_type(call))}


def _gaussian(call: Call) -> Results:
    normal = _normal_quantile(call.uniform(given_shape(call)))
    return {"Out": (call.attr("mean", 0.0) + call.attr("std", 1.0) * normal).astype(numpy_type(call))}


def _truncated_gaussian(call: Call) -> Results:
    mean, std = call.attr("mean", 0.0), call.attr("std", 1.0)
    if (call.attr("a", -2.0), call.attr("b", 2.0)) != (-2.0, 2.0):
        raise UnsupportedError("a and b")
    inside = math.erf(math.sqrt(2))  # the mass within two standard deviations
    normal = np.clip(_normal_quantile(0.5 + inside * (call.uniform(given_shape(call)) - 0.5)), -2, 2)
    return {"Out": (mean + std * normal).astype(numpy_type(call))}


def _randint(call: Call) -> Results:
    low, high = call.attr("low", 0), call.attr("high")
    steps = ((high - low) * call.uniform(given_shape(call))).astype(numpy_type(call, default=DType.INT64))
    return {"Out": low + steps}


def _randperm(call: Call) -> Results:
    return {"Out": np.argsort(call.uniform((call.attr("n"),))).astype(numpy_type(call, default=DType.INT64))}


def _bernoulli(call: Call) -> Results:
    x = call["X"]
    return {"Out": (call.uniform(x.shape) < x).astype(x.dtype)}


def _seed(call: Call) -> Results:
    seed = call.attr("seed", 0) or 1 + int(call.uniform((1,)).item() * (2**31 - 2))
    return {"Out": np.array([seed], np.int32)}


def _dropout_factor(call: Call) -> float:
    """What the elements that stay are multiplied by."""
    kept: float = 1 - number(call, "dropout_prob", 0.5)
    upscales = call.attr("dropout_implementation", "downgrade_in_infer") == "upscale_in_train"
    if call.attr("is_test", False):
        return 1.0 if upscales else kept
    return 1 / kept if upscales and kept else 1.0


def _dropout(call: Call) -> Results:
    x = call["X"]
    if call.attr("is_test", False):
        return {"Out": x * _dropout_factor(call), "Mask": np.ones(x.shape, np.uint8)}
    mask = call.uniform(x.shape) >= number(call, "dropout_prob", 0.5)
    return {"Out": np.where(mask, x * _dropout_factor(call), 0), "Mask": mask.astype(np.uint8)}


def _dropout_grad(call: Call) -> Results:
    scaled = call["Out@GRAD"] * _dropout_factor(call)
    return {"X@GRAD": scaled if call.attr("is_test", False) else scaled * call["Mask"]}


def _rrelu(call: Call) -> Results:
    x, low, high = call["X"], call.attr("lower", 1 / 8), call.attr("upper", 1 / 3)
    share = 0.5 if call.attr("is_test", False) else call.uniform(x.shape)
    noise = np.where(x < 0, low + (high - low) * share, 1).astype(x.dtype)
    return {"Out": x * noise, "Noise": noise}


KERNELS = {
    "uniform_random": Kernel(_uniform),
    "gaussian_random": Kernel(_gaussian),
    "truncated_gaussian_random": Kernel(_truncated_gaussian),
    "randint": Kernel(_randint),
    "randperm": Kernel(_randperm),
    "bernoulli": Kernel(_bernoulli),
    "seed": Kernel(_seed),
    "dropout": Kernel(_dropout, _dropout_grad),
    "rrelu": Kernel(_rrelu, lambda call: {"X@GRAD": call["Out@GRAD"] * np.where(call["X"] > 0, 1, call["Noise"])}),
}
