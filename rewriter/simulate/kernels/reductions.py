"""Ops that reduce some dimensions, or accumulate along one."""

from collections.abc import Callable
from math import inf, prod
from typing import Any

import numpy as np

from ...ir import DType
from ...ir.numbers import Array
from ...ops.sizes import position
from ..call import Call, Kernel, Results
from .operands import integers, number, numpy_type

Axes = tuple[int, ...]
AxesRule = Callable[[Call, int], Axes]
Reducer = Callable[[Call, Array, Axes], Any]  # keeps the dimensions
Slope = Callable[[Call, Array, Any, Axes], Any]  # also given Out, with the dimensions kept, if the op has it


def _axes(attr: str, default: Any, everything: str) -> AxesRule:
    """The axes in `attr`; all of them where it is empty or the flag `everything` is set."""

    def rule(call: Call, rank: int) -> Axes:
        given = () if call.attr(everything, False) or not rank else integers(call, attr, default=default)
        return tuple(position(axis, rank) for axis in given) or tuple(range(rank))

    return rule


_DIM = _axes("dim", (0,), "reduce_all")


def _keeps(call: Call) -> bool:
    return any(call.attr(name, False) for name in ("keep_dim", "keepdim", "keepdims"))


def _reduction(reducer: Reducer, slope: Slope | None = None, axes_of: AxesRule = _DIM) -> Kernel:
    def forward(call: Call) -> Results:
        x = call["X"]
        axes = axes_of(call, x.ndim)
        out = np.asarray(reducer(call, x, axes))
        return {"Out": out if _keeps(call) else out.squeeze(axes)}

    def gradient(call: Call) -> Results:
        assert slope is not None
        x, out = call["X"], call.get("Out")
        axes = axes_of(call, x.ndim)
        kept = [1 if i in axes else size for i, size in enumerate(x.shape)]
        factor = slope(call, x, None if out is None else out.reshape(kept), axes)
        return {"X@GRAD": np.broadcast_to(call["Out@GRAD"].reshape(kept) * factor, x.shape)}

    return Kernel(forward, gradient if slope else None)


def _plain(function: Callable[..., Any]) -> Reducer:
    return lambda call, x, axes: function(x, axis=axes, keepdims=True)


def _sum(call: Call, x: Array, axes: Axes) -> Any:
    dtype = None if call.attr("out_dtype", -1) == -1 else numpy_type(call, "out_dtype")
    return x.sum(axes, dtype, keepdims=True)


def _mean(call: Call, x: Array, axes: Axes) -> Any:
    """The mean of nothing is NaN, of which np.mean would warn."""
    return np.mean(x, axes, keepdims=True) if x.size else np.full_like(x.sum(axes, keepdims=True), np.nan)


def _mean_slope(call: Call, x: Array, out: None, axes: Axes) -> float:
    return 1 / max(prod(x.shape[axis] for axis in axes), 1)


def _shared_by_ties(call: Call, x: Array, out: Array, axes: Axes) -> Any:
    ties = (x == out).astype(x.dtype)
    return ties / ties.sum(axes, keepdims=True)


def _logsumexp(call: Call, x: Array, axes: Axes) -> Any:
    top = x.max(axes, keepdims=True)
    return top + np.log(np.exp(x - top).sum(axes, keepdims=True))


def _p_norm(call: Call, x: Array, axes: Axes) -> Any:
    order = call.attr("porder", 2.0)
    if abs(order) == inf:
        return (np.max if order > 0 else np.min)(abs(x), axes, keepdims=True)
    if order == 0:
        return (x != 0).sum(axes, x.dtype, keepdims=True)
    return (abs(x) ** order).sum(axes, keepdims=True) ** (1 / order)


def _p_norm_slope(call: Call, x: Array, out: Array, axes: Axes) -> Any:
    order = call.attr("porder", 2.0)
    if abs(order) == inf:
        return np.sign(x) * (abs(x) == out)
    if order == 0:
        return 0
    return np.sign(x) * abs(x) ** (order - 1) / (out ** (order - 1) + call.attr("epsilon", 1e-12))


def _index_of(function: Callable[..., Any]) -> Kernel:
    def forward(call: Call) -> Results:
        x = call["X"]
        axis = None if call.attr("flatten", False) or not x.ndim else number(call, "axis")
        dtype = np.int32 if call.attr("dtype") == DType.INT32 else np.int64
        return {"Out": np.asarray(function(x, axis, keepdims=_keeps(call)), dtype)}

    return Kernel(forward)


def _squared_norm(call: Call) -> Results:
    return {"Out": np.square(call["X"]).sum().reshape(1)}


def _running_sum(call: Call, value: Array, *, backwards: bool) -> Array:
    flat = value.ravel() if call.attr("flatten", False) or not value.ndim else value
    axis = number(call, "axis", -1)
    terms = np.moveaxis(flat, axis, 0)[:: -1 if backwards else 1]
    sums = terms.cumsum(0, value.dtype)
    if call.attr("exclusive", False):
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[:: -1 if backwards else 1], 0, axis)


def _cumsum(call: Call) -> Results:
    sums = _running_sum(call, call["X"], backwards=call.attr("reverse", False))
    return {"Out": sums if call.attr("flatten", False) else sums.reshape(call["X"].shape)}


def _cumsum_grad(call: Call) -> Results:
    sums = _running_sum(call, call["Out@GRAD"], backwards=not call.attr("reverse", False))
    return {"X@GRAD": sums.reshape(call["X"].shape)}


KERNELS = {
    "reduce_sum": _reduction(_sum, lambda call, x, out, axes: 1),
    "reduce_mean": _reduction(_mean, _mean_slope),
    "mean": _reduction(_mean, _mean_slope, lambda call, rank: tuple(range(rank))),
    "reduce_max": _reduction(_plain(np.max), lambda call, x, out, axes: x == out),
    "reduce_min": _reduction(_plain(np.min), lambda call, x, out, axes: x == out),
    "reduce_amax": _reduction(_plain(np.max), _shared_by_ties),
    "reduce_amin": _reduction(_plain(np.min), _shared_by_ties),
    "reduce_prod": _reduction(_plain(np.prod), lambda call, x, out, axes: out / x),
    "reduce_all": _reduction(_plain(np.all)),
    "reduce_any": _reduction(_plain(np.any)),
    "frobenius_norm": _reduction(_p_norm, _p_norm_slope),
    "p_norm": _reduction(_p_norm, _p_norm_slope, _axes("axis", -1, "asvector")),
    "logsumexp": _reduction(_logsumexp, lambda call, x, out, axes: np.exp(x - out), _axes("axis", (0,), "reduce_all")),
    "arg_max": _index_of(np.argmax),
    "arg_min": _index_of(np.argmin),
    "squared_l2_norm": Kernel(_squared_norm, lambda call: {"X@GRAD": 2 * call["Out@GRAD"].item() * call["X"]}),
    "cumsum": Kernel(_cumsum, _cumsum_grad),
}
