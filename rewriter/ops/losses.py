"""Losses and metrics."""

from .row import Factors, Operands
from .rules import Shapes, alike, like, pure, relate
from .sizes import own_dims, position, replaced, same_shape
from .traits import Trait


def _class_axis(o: Operands) -> int:
    return position(o.static("axis", -1), len(o.shape("Logits")))


def _softmax_loss(o: Operands) -> Factors:
    dims = own_dims(o.shape("Logits"), whole=(_class_axis(o),))
    label = dims if len(o.shape("Label")) == len(dims) else tuple(factor for factor in dims if factor is not None)
    return relate(o, Logits=dims, Label=label, Softmax=dims, Loss=dims)


def with_split_classes(o: Operands) -> Factors | None:
    """The op itself cannot run on a shard of the classes. Partitioning puts ops in its place that can."""
    dims = own_dims(o.shape("Logits"))
    if _class_axis(o) != len(dims) - 1 or len(o.shape("Label")) != len(dims) or not o.static("use_softmax", True):
        return None
    each = (*dims[:-1], None)
    return relate(o, Logits=dims, Label=dims if o.static("soft_label", False) else each, Softmax=dims, Loss=each)


def _softmax_loss_shapes(o: Operands) -> Shapes:
    logits, label, axis = o.shape("Logits"), o.shape("Label"), _class_axis(o)
    same_shape([replaced(logits, axis), replaced(label, axis) if len(label) == len(logits) else label])
    return {"Softmax": [logits], "Loss": [replaced(logits, axis, 1)]}


def _last(o: Operands, rank: int) -> tuple[int]:
    return (rank - 1,)


def _cross_entropy_shapes(o: Operands) -> Shapes:
    x = o.shape("X")
    return {slot: [(*x[:-1], 1)] for slot in ("Y", "MatchX")} if len(o.shape("Label")) == len(x) else {}


def _logistic_loss(o: Operands) -> Factors | None:
    return None if o.static("normalize", False) else alike("X Label pos_weight Out")(o)


def _divergence(o: Operands) -> Factors | None:
    dims, reduction = own_dims(o.shape("X")), o.static("reduction", "mean")
    if reduction not in ("none", "sum"):
        return None
    return relate(o, X=dims, Target=dims, Loss=dims if reduction == "none" else (), summed=["Loss"])


def _likelihood(o: Operands) -> Factors | None:
    dims, reduction = own_dims(o.shape("X"), whole=(1,)), o.static("reduction", "mean")
    if reduction not in ("none", "sum"):
        return None
    label = (dims[0], *dims[2:])
    return relate(o, X=dims, Label=label, Out=label if reduction == "none" else (), summed=["Out", "Total_weight"])


def _unless_reduced(o: Operands, source: str, output: str) -> Shapes:
    return {output: [o.shape(source) if o.static("reduction", "mean") == "none" else ()]}


ROWS = {
    "softmax_with_cross_entropy": pure(_softmax_loss, _softmax_loss_shapes, traits={Trait.CROSS_ENTROPY}),
    "cross_entropy": pure(alike("X Label Y", _last), _cross_entropy_shapes),
    "cross_entropy2": pure(shapes=_cross_entropy_shapes),
    "sigmoid_cross_entropy_with_logits": pure(_logistic_loss, like("X")),
    "bce_loss": pure(alike("X Label Out"), like("X")),
    "log_loss": pure(alike("Predicted Labels Loss"), like("Predicted", "Loss")),
    "huber_loss": pure(alike("Residual X Y Out"), like("X", "Out Residual")),
    "kldiv_loss": pure(_divergence, lambda o: _unless_reduced(o, "X", "Loss"), grad_shape_only="X"),
    "nll_loss": pure(_likelihood, lambda o: _unless_reduced(o, "Label", "Out")),
    "label_smooth": pure(alike("X Out", _last), like("X")),
    "accuracy": pure(shapes=lambda o: {slot: [()] for slot in ("Accuracy", "Correct", "Total")}),
}
