"""Losses and metrics."""

import numpy as np

from ...ir import Shape
from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError
from .indexing import within
from .norms import log_softmax

_LEAST_LOG = -100  # where bce_loss cuts its logarithms off
_LOG_OF_ZERO = -1e20  # what the cross entropies take it to be


def _counted(call: Call) -> Array:
    return call["Label"] != call.attr("ignore_index", -100)  # type: ignore[no-any-return]


def _targets(call: Call, shape: Shape, axis: int) -> Array:
    """The weight of each class: soft labels as they are, hard ones as flags, with none set for an ignored one."""
    label = call["Label"]
    if call.attr("soft_label", False):
        return label
    counted, axis = _counted(call), axis % len(shape)
    within(label[counted], shape[axis])
    classes = np.arange(shape[axis]).reshape(-1, *(1,) * (len(shape) - axis - 1))
    result: Array = np.where(counted, label, -1).reshape(*shape[:axis], 1, *shape[axis + 1 :]) == classes
    return result


def _weighted(targets: Array, values: Array) -> Array:
    """A class of no weight adds nothing, even where its value is infinite."""
    return np.where(targets != 0, values, 0) * targets


def _entropy(call: Call, logs: Array, axis: int) -> Array:
    return -_weighted(_targets(call, logs.shape, axis), logs).sum(axis, keepdims=True)  # type: ignore[no-any-return]


def _log(probabilities: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.maximum(np.log(probabilities), _LOG_OF_ZERO)


def _entropy_grad(call: Call, probabilities: Array, grad: Array, axis: int) -> Array:
    targets = _targets(call, probabilities.shape, axis)
    return -grad * targets / np.where(targets != 0, probabilities, 1)  # type: ignore[no-any-return]


def _softmax_loss(call: Call) -> Results:
    x, axis = call["Logits"], call.attr("axis", -1)
    if not call.attr("use_softmax", True):
        return {"Softmax": x, "Loss": _entropy(call, _log(x), axis)}
    logs = log_softmax(x, axis)
    return {"Softmax": np.exp(logs), "Loss": _entropy(call, logs, axis)}


def _softmax_loss_grad(call: Call) -> Results:
    softmax, grad, axis = call["Softmax"], call["Loss@GRAD"], call.attr("axis", -1)
    if not call.attr("use_softmax", True):
        return {"Logits@GRAD": _entropy_grad(call, softmax, grad, axis)}
    back = grad * (softmax - _targets(call, softmax.shape, axis))  # Paddle takes soft labels to sum to 1
    if not call.attr("soft_label", False):
        back = np.where(_counted(call).reshape(grad.shape), back, 0)
    return {"Logits@GRAD": back}


def _cross_entropy(call: Call) -> Results:
    x = call["X"]
    shape = (*x.shape[:-1], 1)[: call["Label"].ndim]
    return {
        "Y": _entropy(call, _log(x), -1).reshape(shape),
        "MatchX": -_entropy(call, x, -1),
        "XShape": np.zeros((*x.shape, 0), x.dtype),
    }


def _cross_entropy_grad(call: Call) -> Results:
    x = call["X"]
    return {"X@GRAD": _entropy_grad(call, x, call["Y@GRAD"].reshape(*x.shape[:-1], 1), -1)}


def _cross_entropy2_grad(call: Call) -> Results:
    shape = call["XShape"].shape[:-1]
    matched, grad = (call[slot].reshape(*shape[:-1], 1) for slot in ("MatchX", "Y@GRAD"))
    return {"X@GRAD": _entropy_grad(call, np.broadcast_to(matched, shape), grad, -1)}


def _class_weights(call: Call) -> Array:
    x = call["X"]
    weights = call["Weight"] if call.all("Weight") else np.ones(x.shape[1], x.dtype)
    return _targets(call, x.shape, 1) * weights.reshape(-1, *(1,) * (x.ndim - 2))


def _likelihood(call: Call) -> Results:
    weights, reduction = _class_weights(call), call.attr("reduction", "mean")
    losses, total = -_weighted(weights, call["X"]).sum(1), weights.sum()
    if reduction == "none":
        return {"Out": losses, "Total_weight": total * 0}
    return {"Out": losses.sum() / (total if reduction == "mean" and total else 1), "Total_weight": total}


def _likelihood_grad(call: Call) -> Results:
    grad, reduction, total = call["Out@GRAD"], call.attr("reduction", "mean"), call["Total_weight"].item()
    grad = grad[:, None] if reduction == "none" else grad / (total if reduction == "mean" and total else 1)
    return {"X@GRAD": -_weighted(_class_weights(call), grad)}


def _logistic_terms(call: Call, values: Array) -> Array:
    if call.all("pos_weight"):  # what Paddle 2.6 does with it is not what it documents
        raise UnsupportedError("pos_weight")
    counted = _counted(call)
    terms = np.where(counted, values, 0)
    return terms / max(int(counted.sum()), 1) if call.attr("normalize", False) else terms


def _logistic_loss(call: Call) -> Results:
    x = call["X"]
    return {"Out": _logistic_terms(call, np.maximum(x, 0) - x * call["Label"] + np.log1p(np.exp(-np.abs(x))))}


def _logistic_loss_grad(call: Call) -> Results:
    sigmoid = np.exp(-np.logaddexp(0, -call["X"]))
    return {"X@GRAD": _logistic_terms(call, (sigmoid - call["Label"]) * call["Out@GRAD"])}


def _binary_loss(call: Call) -> Results:
    x, label = call["X"], call["Label"]
    return {"Out": (label - 1) * np.maximum(_log(1 - x), _LEAST_LOG) - label * np.maximum(_log(x), _LEAST_LOG)}


def _binary_loss_grad(call: Call) -> Results:
    x = call["X"]
    return {"X@GRAD": call["Out@GRAD"] * (x - call["Label"]) / np.maximum(x * (1 - x), 1e-12)}


def _log_loss(call: Call) -> Results:
    x, label, epsilon = call["Predicted"], call["Labels"], call.attr("epsilon")
    return {"Loss": (label - 1) * np.log(1 - x + epsilon) - label * np.log(x + epsilon)}


def _log_loss_grad(call: Call) -> Results:
    x, label, epsilon = call["Predicted"], call["Labels"], call.attr("epsilon")
    return {"Predicted@GRAD": call["Loss@GRAD"] * ((1 - label) / (1 - x + epsilon) - label / (x + epsilon))}


def _huber_loss(call: Call) -> Results:
    residual, delta = call["Y"] - call["X"], call.attr("delta")
    gap = np.abs(residual)
    return {"Residual": residual, "Out": np.where(gap <= delta, gap * gap / 2, delta * (gap - delta / 2))}


def _huber_loss_grad(call: Call) -> Results:
    back = call["Out@GRAD"] * call["Residual"].clip(-call.attr("delta"), call.attr("delta"))
    return {"X@GRAD": -back, "Y@GRAD": back}


def _divergence_divisor(call: Call) -> int:
    x = call["X"]
    return {"none": 1, "sum": 1, "mean": x.size, "batchmean": len(x)}[call.attr("reduction", "mean")]


def _divergence(call: Call) -> Results:
    target = np.maximum(call["Target"], 0)
    terms = _weighted(target, _log(target) - call["X"])
    return {"Loss": terms if call.attr("reduction", "mean") == "none" else terms.sum() / _divergence_divisor(call)}


def _divergence_grad(call: Call) -> Results:
    return {"X@GRAD": -np.maximum(call["Target"], 0) * call["Loss@GRAD"] / _divergence_divisor(call)}


def _label_smooth(call: Call) -> Results:
    x, epsilon = call["X"], call.attr("epsilon", 0.0)
    prior = call["PriorDist"].ravel() if call.all("PriorDist") else 1 / x.shape[-1]
    return {"Out": (1 - epsilon) * x + epsilon * prior}


def _accuracy(call: Call) -> Results:
    hits = (call["Indices"] == call["Label"].reshape(-1, 1)).any(1)
    correct, total = np.asarray(hits.sum(), np.int32), np.asarray(len(hits), np.int32)
    return {"Accuracy": np.asarray(correct / max(len(hits), 1), np.float32), "Correct": correct, "Total": total}


KERNELS = {
    "softmax_with_cross_entropy": Kernel(_softmax_loss, _softmax_loss_grad),
    "cross_entropy": Kernel(_cross_entropy, _cross_entropy_grad),
    "cross_entropy2": Kernel(_cross_entropy),
    "cross_entropy_grad2": Kernel(_cross_entropy2_grad),  # Paddle's name for the gradient of cross_entropy2
    "nll_loss": Kernel(_likelihood, _likelihood_grad),
    "sigmoid_cross_entropy_with_logits": Kernel(_logistic_loss, _logistic_loss_grad),
    "bce_loss": Kernel(_binary_loss, _binary_loss_grad),
    "log_loss": Kernel(_log_loss, _log_loss_grad),
    "huber_loss": Kernel(_huber_loss, _huber_loss_grad),
    "kldiv_loss": Kernel(_divergence, _divergence_grad),
    "label_smooth": Kernel(_label_smooth, lambda call: {"X@GRAD": (1 - call.attr("epsilon", 0.0)) * call["Out@GRAD"]}),
    "accuracy": Kernel(_accuracy),
}
