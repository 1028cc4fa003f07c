"""Arithmetic, comparisons and copies, element by element."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ...ir.numbers import Array
from ..call import Call, Kernel, Results
from .operands import number, numpy_type, summed_to

Partial = Callable[[Array, Array, Array], Any]  # from X, Y and the gradient of Out


def _aligned(call: Call) -> tuple[Array, Array]:
    """X and Y, ready for numpy's broadcasting. `axis` says where the shorter one starts in the longer."""
    x, y, axis = call["X"], call["Y"], call.attr("axis", -1)
    if axis == -1 or x.ndim == y.ndim or not (x.ndim and y.ndim):
        return x, y
    gap = abs(x.ndim - y.ndim)
    if not 0 <= axis <= gap:
        raise ValueError(f"axis {axis} does not place {y.shape} against {x.shape}")
    ones = (1,) * (gap - axis)
    return (x, y.reshape(y.shape + ones)) if x.ndim > y.ndim else (x.reshape(x.shape + ones), y)


def _binary(function: Callable[[Array, Array], Any], *partials: Partial) -> Kernel:
    def forward(call: Call) -> Results:
        return {"Out": function(*_aligned(call))}

    def gradient(call: Call) -> Results:
        (x, y), upstream = _aligned(call), call["Out@GRAD"]
        return {
            f"{slot}@GRAD": summed_to(partial(x, y, upstream), operand.shape).reshape(call[slot].shape)
            for slot, operand, partial in zip("XY", (x, y), partials)
            if call.wants(f"{slot}@GRAD")
        }

    return Kernel(forward, gradient if partials else None)


def _choosing(function: Callable[[Array, Array], Any], takes_x: Callable[[Array, Array], Any]) -> Kernel:
    return _binary(function, lambda x, y, g: g * takes_x(x, y), lambda x, y, g: g * ~takes_x(x, y))


def _divide(x: Array, y: Array) -> Any:
    return x / y if x.dtype.kind in "fc" else (x - np.fmod(x, y)) // y  # integers round towards zero


def _equal(x: Array, y: Array) -> Any:
    """Paddle takes floats that are closer than 1e-8 as equal."""
    return (x == y) | (abs(x - y) < 1e-8) if x.dtype.kind == "f" else x == y


def _scale(call: Call) -> Results:
    x, scale, bias = call["X"], number(call, "scale", 1.0, "ScaleTensor"), call.attr("bias", 0.0)
    if x.dtype.kind in "iu":
        scale, bias = int(scale), int(bias)
    return {"Out": x * scale + bias if call.attr("bias_after_scale", True) else (x + bias) * scale}


def _sum(call: Call) -> Results:
    terms = [term for term in call.all("X") if term.size] or [call["X"]]
    if any(term.shape != terms[0].shape for term in terms if term.size > 1 or terms[0].size > 1):
        raise ValueError(f"the terms have the shapes {[term.shape for term in terms]}")
    return {"Out": reduce(np.add, terms)}


def _where_grad(call: Call) -> Results:
    condition, upstream = call["Condition"], call["Out@GRAD"]
    return {
        "X@GRAD": summed_to(np.where(condition, upstream, 0), call["X"].shape),
        "Y@GRAD": summed_to(np.where(condition, 0, upstream), call["Y"].shape),
    }


KERNELS = {
    "elementwise_add": _binary(np.add, lambda x, y, g: g, lambda x, y, g: g),
    "grad_add": _binary(np.add),
    "elementwise_sub": _binary(np.subtract, lambda x, y, g: g, lambda x, y, g: -g),
    "elementwise_mul": _binary(np.multiply, lambda x, y, g: g * y, lambda x, y, g: g * x),
    "elementwise_div": _binary(_divide, lambda x, y, g: g / y, lambda x, y, g: -g * (x / y) / y),
    "elementwise_pow": _binary(np.power, lambda x, y, g: g * y * x ** (y - 1), lambda x, y, g: g * np.log(x) * x**y),
    "elementwise_max": _choosing(np.maximum, np.greater),
    "elementwise_min": _choosing(np.minimum, np.less),
    "elementwise_fmax": _choosing(np.fmax, lambda x, y: (x >= y) | np.isnan(y)),
    "elementwise_fmin": _choosing(np.fmin, lambda x, y: (x <= y) | np.isnan(y)),
    "elementwise_mod": _binary(np.mod),
    "elementwise_floordiv": _binary(np.floor_divide),
    "equal": _binary(_equal),
    "not_equal": _binary(lambda x, y: ~_equal(x, y)),
    "greater_equal": _binary(np.greater_equal),
    "greater_than": _binary(np.greater),
    "less_equal": _binary(np.less_equal),
    "less_than": _binary(np.less),
    "bitwise_and": _binary(np.bitwise_and),
    "bitwise_or": _binary(np.bitwise_or),
    "bitwise_xor": _binary(np.bitwise_xor),
    "logical_and": _binary(np.logical_and),
    "logical_or": _binary(np.logical_or),
    "logical_xor": _binary(np.logical_xor),
    "where": Kernel(lambda call: {"Out": np.where(call["Condition"], call["X"], call["Y"])}, _where_grad),
    "scale": Kernel(_scale),
    "cast": Kernel(lambda call: {"Out": call["X"].astype(numpy_type(call, "out_dtype"), copy=False)}),
    "sum": Kernel(_sum),
}
