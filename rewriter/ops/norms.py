"""Ops that normalise: each result depends on statistics of some dimensions, which stay whole."""

from functools import partial

from ..ir import Op
from .images import channels_last
from .row import Factors, Operands
from .rules import FOLLOW, Shapes, alike, along, like, per_element, pure, relate
from .sizes import leading, own_dims, position, product, replaced, same_size
from .traits import Trait

_PER_CHANNEL = ("Scale", "Bias", "Mean", "Variance", "MeanOut", "VarianceOut", "SavedMean", "SavedVariance")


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
    """Whether Mean and Variance are flat depends on Paddle's version, so they keep their number of dimensions."""
    x, begin = o.shape("X"), o.static("begin_norm_axis", 1)
    for shape in o.shapes("Scale") + o.shapes("Bias"):
        same_size(product(shape), product(x[begin:]))
    rows = {begin: x[:begin], 1: (product(x[:begin]),)}
    return {"Y": [x]} | {
        slot: [rows[len(s)] for s in o.shapes(slot) if len(s) in rows] for slot in ("Mean", "Variance")
    }


def channel_axis(o: Operands) -> int:
    return len(o.shape("X")) - 1 if channels_last(o) else 1


def is_frozen(op: Op | Operands) -> bool:
    """Whether the op goes by its running statistics, and leaves them as they are."""
    return bool(op.attr("use_global_stats") or (op.attr("is_test") and not op.attr("trainable_statistics")))


def _batch_norm(o: Operands) -> Factors:
    x, channel, frozen = o.shape("X"), channel_axis(o), is_frozen(o)
    dims = tuple(i if frozen or i == channel else None for i in range(len(x)))
    return relate(o, summed=(), uneven=(), X=dims, Y=dims, **dict.fromkeys(_PER_CHANNEL, (channel,)))


def _batch_norm_shapes(o: Operands) -> Shapes:
    x = o.shape("X")
    channels = x[channel_axis(o)]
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


_normalising = partial(pure, flops=per_element(5, lambda o: o.shape("X")))

ROWS = {
    "softmax": _normalising(alike("X Out", along()), like("X"), traits={Trait.BOUNDED}),
    "log_softmax": _normalising(alike("X Out", along()), like("X")),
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
    "clip_by_norm": pure(
        shapes=like("X"),
        constants="max_norm",
        flops=per_element(3, lambda o: o.shape("X")),
        traits={Trait.CLIPS_BY_NORM},
    ),
}
