"""Ops that normalise: each result depends on statistics of some dimensions, which stay whole."""

from collections.abc import Callable
from functools import partial

from meshpass.ir.variable import elements
from meshpass.ops.images import channels_last
from meshpass.ops.row import Factors, Operands
from meshpass.ops.rules import (
    FOLLOW,
    Shapes,
    alike,
    along,
    leading,
    like,
    own_dims,
    position,
    product,
    pure,
    relate,
    replaced,
    same_size,
)

_PER_CHANNEL = ("Scale", "Bias", "Mean", "Variance", "MeanOut", "VarianceOut", "SavedMean", "SavedVariance")


def _passes_over_x(count: int) -> Callable[[Operands, int], int]:
    return lambda o, batch: count * elements(o.shape("X"), batch)


def _layer_norm(o: Operands) -> Factors:
    x, begin = o.shape("X"), o.static("begin_norm_axis", 1)
    if not o.has("Mean") or len(o.shape("Mean")) == begin:
        dims = own_dims(x, whole=range(begin, len(x)))
        return relate(o, X=dims, Y=dims, Mean=dims[:begin], Variance=dims[:begin])
    # The statistics of all rows lie in one flat tensor.
    outer = leading(x, range(begin))
    dims = tuple(i if i == outer else None for i in range(len(x)))
    return relate(o, X=dims, Y=dims, Mean=(outer,), Variance=(outer,), uneven=[] if outer is None else [outer])


def _layer_norm_shapes(o: Operands) -> Shapes:
    """Mean and Variance are left out: whether they are flat depends on Paddle's version."""
    x = o.shape("X")
    for shape in o.shapes("Scale") + o.shapes("Bias"):
        same_size(product(shape), product(x[o.static("begin_norm_axis", 1) :]))
    return {"Y": [x]}


def _channel_axis(o: Operands) -> int:
    return len(o.shape("X")) - 1 if channels_last(o) else 1


def _batch_norm(o: Operands) -> Factors:
    x, channel = o.shape("X"), _channel_axis(o)
    testing = o.static("is_test", False) and not o.static("trainable_statistics", False)
    frozen = testing or o.static("use_global_stats", False)
    dims = tuple(i if frozen or i == channel else None for i in range(len(x)))
    return relate(o, summed=(), uneven=(), X=dims, Y=dims, **dict.fromkeys(_PER_CHANNEL, (channel,)))


def _batch_norm_shapes(o: Operands) -> Shapes:
    x = o.shape("X")
    channels = x[_channel_axis(o)]
    for shape in o.shapes("Scale") + o.shapes("Bias"):
        channels = same_size(channels, product(shape))
    return {"Y": [x]} | {slot: [(channels,)] for slot in ("MeanOut", "VarianceOut", "SavedMean", "SavedVariance")}


def _each_sample(o: Operands) -> Factors:
    """Group norm keeps its statistics in a matrix, and instance norm in a flat tensor."""
    dims = (0, *(None for _ in o.shape("X")[1:]))
    flat = [0] if o.has("SavedMean") else []
    return relate(
        o, X=dims, Y=dims, Mean=(0, None), Variance=(0, None), SavedMean=(0,), SavedVariance=(0,), uneven=flat
    )


def _group_norm_shapes(o: Operands) -> Shapes:
    x = o.shape("X")
    return {"Y": [x]} | {slot: [(x[0], o.static("groups"))] for slot in ("Mean", "Variance")}


def _instance_norm_shapes(o: Operands) -> Shapes:
    x = o.shape("X")
    return {"Y": [x]} | {slot: [(product(x[:2]),)] for slot in ("SavedMean", "SavedVariance")}


def _unit_length_shapes(o: Operands) -> Shapes:
    x = o.shape("X")
    return {"Out": [x], "Norm": [replaced(x, position(o.static("axis"), len(x)), 1)]}


_normalising = partial(pure, flops=_passes_over_x(5))

ROWS = {
    "log_softmax softmax": _normalising(alike("X Out", along()), like("X")),
    "layer_norm": _normalising(
        _layer_norm, _layer_norm_shapes, FOLLOW, full_slots="Scale Bias Mean Variance", grad_shape_only="Bias"
    ),
    "batch_norm": _normalising(
        _batch_norm,
        _batch_norm_shapes,
        FOLLOW,
        full_slots=" ".join((*_PER_CHANNEL, "MomentumTensor", "ReserveSpace")),
        statistics={"Mean": "MeanOut", "Variance": "VarianceOut"},
    ),
    "group_norm": _normalising(_each_sample, _group_norm_shapes, full_slots="Mean Variance"),
    "instance_norm": _normalising(_each_sample, _instance_norm_shapes, full_slots="Scale Bias SavedMean SavedVariance"),
    "norm": _normalising(alike("X Out Norm", along()), _unit_length_shapes),
    "clip_by_norm": pure(shapes=like("X"), constants="max_norm", flops=_passes_over_x(3)),
}
