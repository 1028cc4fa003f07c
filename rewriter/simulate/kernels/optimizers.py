"""Optimizers, and the ops that scale a loss.

Master copies, `rescale_grad` and `lr_ratio` have their documented meaning, which Paddle's CPU kernels do not give them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError
from .operands import number

State = dict[str, Any]  # the new values, by input slot


class _Step:
    """The operands of one parameter's update. A merged op has several parameters."""

    def __init__(self, call: Call, index: int) -> None:
        self.call, self.attr, self._index = call, call.attr, index
        self.has_master = bool(call.attr("multi_precision", False) and call.all("MasterParam"))
        self.param, self.grad = self["MasterParam" if self.has_master else "Param"], self["Grad"]
        if self.grad.size == self.param.size == 1:  # a clip makes the gradient of a 0-D parameter 1-D
            self.grad = self.grad.reshape(self.param.shape)
        if self.grad.shape != self.param.shape:
            raise ValueError(f"the parameter is {self.param.shape} and its gradient {self.grad.shape}")
        rates = call.all("LearningRate")
        self.rate = rates[index if len(rates) > 1 else 0].item() if rates else 1.0

    def __getitem__(self, slot: str) -> Array:
        return self.call.all(slot)[self._index]

    def own(self, name: str, default: Any) -> Any:
        """An attribute that a merged op has once for each parameter."""
        value = self.attr(name, default)
        return (value[self._index] if value else default) if isinstance(value, tuple) else value


def _optimizer(rule: Callable[[_Step], State], *, skips: bool = False) -> Kernel:
    """Only the ops that have `skips` look at SkipUpdate. Paddle's others update regardless."""

    def forward(call: Call) -> Results:
        if skips and number(call, "", False, "SkipUpdate"):
            return {slot + "Out": call.all(slot) for slot in call.op.inputs}
        results: dict[str, list[Array]] = {}
        for index in range(len(call.all("Param"))):
            step = _Step(call, index)
            state = rule(step)
            if step.has_master:
                state["MasterParam"] = state["Param"]
            for slot, value in state.items():
                results.setdefault(slot + "Out", []).append(value)
        return results

    return Kernel(forward)


def _average(old: Array, new: Array, decay: float) -> Array:
    return decay * old + (1 - decay) * new


def _momentum(s: _Step) -> State:
    mu, grad = s.attr("mu"), s.grad * s.attr("rescale_grad", 1.0)
    if s.own("regularization_method", "") == "l2_decay":
        grad = grad + s.own("regularization_coeff", 0.0) * s.param
    velocity = mu * s["Velocity"] + grad
    direction = grad + mu * velocity if s.attr("use_nesterov", False) else velocity
    return {"Param": s.param - s.rate * direction, "Velocity": velocity}


def _norm(value: Array) -> float:
    return float(np.sqrt(np.square(value).sum()))


def _lars(s: _Step) -> State:
    if s.attr("rescale_grad", 1.0) != 1:
        raise UnsupportedError("rescale_grad")
    decay, rate, size, slope = s.own("lars_weight_decay", 0.0005), s.rate, _norm(s.param), _norm(s.grad)
    if decay > 0 and size > 0 and slope > 0:
        rate *= s.attr("lars_coeff", 0.001) * size / (slope + decay * size + s.attr("epsilon", 0.0))
    velocity = s.attr("mu") * s["Velocity"] + rate * (s.grad + decay * s.param)
    return {"Param": s.param - velocity, "Velocity": velocity}


def _moments(s: _Step, default_epsilon: float) -> tuple[Array, State]:
    """Adam's direction, with the bias taken out, and its new state."""
    if s.attr("amsgrad", False):
        raise UnsupportedError("amsgrad")
    beta1, beta2 = number(s.call, "beta1", 0.9, "Beta1Tensor"), number(s.call, "beta2", 0.999, "Beta2Tensor")
    epsilon = number(s.call, "epsilon", default_epsilon, "EpsilonTensor")
    first, second = _average(s["Moment1"], s.grad, beta1), _average(s["Moment2"], s.grad * s.grad, beta2)
    state = {"Moment1": first, "Moment2": second}
    if not s.attr("use_global_beta_pow", False):
        state |= {"Beta1Pow": s["Beta1Pow"] * beta1, "Beta2Pow": s["Beta2Pow"] * beta2}
    return first / (1 - s["Beta1Pow"].item()) / (np.sqrt(second / (1 - s["Beta2Pow"].item())) + epsilon), state


def _adam(s: _Step) -> State:
    direction, state = _moments(s, 1e-8)
    return state | {"Param": s.param - s.rate * direction}


def _adamw(s: _Step) -> State:
    s.rate *= s.attr("lr_ratio", 1.0)
    if s.attr("with_decay", False):
        s.param = s.param - s.rate * s.attr("coeff", 0.01) * s.param
    return _adam(s)


def _lamb(s: _Step) -> State:
    (direction, state), decay, trust = _moments(s, 1e-6), s.attr("weight_decay", 0.0), 1.0
    direction = direction + decay * s.param
    size, length = _norm(s.param), _norm(direction)
    if (decay > 0 or s.attr("always_adapt", False)) and size > 0 and length > 0:
        trust = size / length
    return state | {"Param": s.param - s.rate * trust * direction}


def _adamax(s: _Step) -> State:
    moment = _average(s["Moment"], s.grad, s.attr("beta1", 0.9))
    peak = np.maximum(abs(s.grad), s.attr("beta2", 0.999) * s["InfNorm"] + s.attr("epsilon", 1e-8))
    return {"Param": s.param - s.rate * moment / (1 - s["Beta1Pow"].item()) / peak, "Moment": moment, "InfNorm": peak}


def _adagrad(s: _Step) -> State:
    if s.call.op.type == "adagrad":
        moment = s["Moment"] + s.grad * s.grad
    else:
        moment = _average(s["Moment"], s.grad * s.grad, s.attr("decay", 0.95))
    return {"Param": s.param - s.rate * s.grad / (np.sqrt(moment) + s.attr("epsilon", 1e-6)), "Moment": moment}


def _adadelta(s: _Step) -> State:
    rho, epsilon = s.attr("rho", 0.95), s.attr("epsilon", 1e-6)
    squares = _average(s["AvgSquaredGrad"], s.grad * s.grad, rho)
    update = np.sqrt((s["AvgSquaredUpdate"] + epsilon) / (squares + epsilon)) * s.grad
    updates = _average(s["AvgSquaredUpdate"], update * update, rho)
    return {"Param": s.param - s.rate * update, "AvgSquaredGrad": squares, "AvgSquaredUpdate": updates}


def _rmsprop(s: _Step) -> State:
    decay = s.attr("decay", 0.9)
    spread = _average(s["MeanSquare"], s.grad * s.grad, decay)
    state = {"MeanSquare": spread}
    if s.attr("centered", False):
        state["MeanGrad"] = _average(s["MeanGrad"], s.grad, decay)
        spread = spread - np.square(state["MeanGrad"])
    moment = s.attr("momentum", 0.0) * s["Moment"] + s.rate * s.grad / np.sqrt(spread + s.attr("epsilon", 1e-10))
    return state | {"Param": s.param - moment, "Moment": moment}


def _unscale(call: Call) -> Results:
    factor, found, unscaled = 1 / call["Scale"].reshape(()), False, []
    for x in call.all("X"):
        found = found or not np.isfinite(x).all()
        unscaled.append(x * (0 if found else factor))  # as on a CPU, from the first tensor that is not finite
    return {"Out": unscaled, "FoundInfinite": np.array([found])}


def _update_scale(call: Call) -> Results:
    found = call["FoundInfinite"].item()
    gradients = {"Out": [np.zeros_like(x) if found else x for x in call.all("X")]}
    if number(call, "stop_update", False, "StopUpdate"):
        return gradients
    scale, good, bad = call["PrevLossScaling"], call["InGoodSteps"], call["InBadSteps"]
    good, bad = (good * 0, bad + 1) if found else (good + 1, bad * 0)
    if found and bad.item() == call.attr("decr_every_n_nan_or_inf"):
        scale, bad = np.maximum(scale * call.attr("decr_ratio"), 1), bad * 0
    elif not found and good.item() == call.attr("incr_every_n_steps"):
        raised = scale * call.attr("incr_ratio")
        scale, good = np.where(np.isfinite(raised), raised, scale), good * 0
    return {**gradients, "LossScaling": scale, "OutGoodSteps": good, "OutBadSteps": bad}


KERNELS = {
    "sgd": _optimizer(lambda s: {"Param": s.param - s.rate * s.grad}),
    "merged_momentum momentum": _optimizer(_momentum),
    "lars_momentum": _optimizer(_lars),
    "adam": _optimizer(_adam, skips=True),
    "merged_adam": _optimizer(_adam),
    "adamw": _optimizer(_adamw, skips=True),
    "lamb": _optimizer(_lamb, skips=True),
    "adamax": _optimizer(_adamax),
    "adagrad decayed_adagrad": _optimizer(_adagrad),
    "adadelta": _optimizer(_adadelta),
    "rmsprop": _optimizer(_rmsprop),
    "check_finite_and_unscale": Kernel(_unscale),
    "update_loss_scaling": Kernel(_update_scale),
}
