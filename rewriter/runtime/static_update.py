"""The backward pass and the update of a traced layer, as a dynamic-mode optimizer's `step` would do them.

Paddle has no public way to this, so the optimizer's private members are used. The tests hold it to dynamic training.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from ..errors import MeshpassError
from .backend import failures, framework, paddle
from .tracing import Traced

_PARAMETER_SETTINGS = ("optimize_attr", "regularizer", "need_clip")  # Paddle 3's trace drops them
# What an optimizer fills as it steps. The two spellings are those of Paddle 2.6 and 3.
_FILLED = (
    *("_learning_rate_map", "_master_weights", "_opti_name_list", "_param_device_map", "_auxiliary_vars"),
    *("_already_create_accumulater", "_already_create_accumulator"),
)


@dataclass
class StaticUpdate:
    scheduled_rate: str | None  # the learning rate's variable, if an LRScheduler should set it
    moments: dict[str, Any]  # by variable name, the tensors of an optimizer that has stepped


def require_static_form(optimizer: Any) -> None:
    known = paddle.optimizer.Optimizer, paddle.optimizer.Adam, paddle.optimizer.AdamW
    kind = type(optimizer)
    if not isinstance(optimizer, known) or all(kind.step is not each.step for each in known):
        raise MeshpassError(f"the optimizer is a {kind.__name__}, whose step runs in Python. Give one such as AdamW")
    if not optimizer._param_groups:
        raise MeshpassError("the optimizer has no parameters. Make it with parameters=layer.parameters()")
    if optimizer._accumulators_holder and not optimizer._accumulators:
        raise MeshpassError(
            "the optimizer has loaded a state_dict that it applies only at its next step. Step once, or give a new one"
        )


def append_update(traced: Traced, optimizer: Any, saved: Collection[int]) -> StaticUpdate:
    """`saved` has the ids of the tensors in the layer's `state_dict`. The optimizer itself is not touched."""
    grouped = isinstance(optimizer._param_groups[0], dict)
    groups = optimizer._param_groups if grouped else [{"params": optimizer._param_groups}]
    trained = {id(each): each for group in groups for each in group["params"] if not each.stop_gradient}
    if strangers := [each.name for each in trained.values() if id(each) not in saved]:
        raise MeshpassError(
            f"the optimizer trains {strangers[0]}, which is not in the layer's state_dict. "
            "Give the optimizer of this layer, and keep sublayers in an nn.LayerList, not a plain list"
        )
    names = [name for name, tensor in traced.tensors.items() if id(tensor) in trained]
    for name in names:
        for setting in _PARAMETER_SETTINGS:
            setattr(traced.variables[name], setting, getattr(traced.tensors[name], setting))

    twin = _unstepped_copy(optimizer, traced)
    with (
        failures("add the backward pass and the update"),
        framework._dygraph_guard(None),
        paddle.static.program_guard(traced.main, traced.startup),
        paddle.utils.unique_name.guard(traced.name_generator),
    ):
        parameters = [traced.variables[name] for name in sorted(names)]  # none at all would mean every one
        if not parameters or not (pairs := twin.backward(traced.loss, traced.startup, parameters)):
            raise MeshpassError("the loss depends on no parameter that the optimizer trains")
        for group in groups:  # each has settings and a clip of its own, as in `step`
            members = set(map(id, group["params"]))
            if grouped:
                twin._update_param_group(group)
            twin._grad_clip = _static_clip(group.get("grad_clip", optimizer._grad_clip), traced)
            if own := [pair for pair in pairs if id(traced.tensors[pair[0].name]) in members]:
                twin._apply_optimize(traced.loss, traced.startup, own)
        rate = twin._global_learning_rate().name

    moments = {
        variable.name: stepped
        for kind, variables in twin._accumulators.items()
        for name, variable in variables.items()
        if (stepped := optimizer._accumulators.get(kind, {}).get(traced.tensors[name].name)) is not None
    }
    return StaticUpdate(rate if _is_scheduled(optimizer) else None, moments)


def _unstepped_copy(optimizer: Any, traced: Traced) -> Any:
    twin = copy.copy(optimizer)
    vars(twin).update({name: type(value)() for name, value in vars(optimizer).items() if name in _FILLED})
    twin._accumulators, twin._accumulators_holder = defaultdict(dict), {}
    twin._use_multi_tensor = False  # passes need an op for each parameter
    if _is_scheduled(optimizer):  # a warm-up starts at 0, with which `verify` would see no update
        twin._learning_rate = float(optimizer.get_lr() or optimizer._learning_rate.base_lr)

    # The user's functions know the dynamic-mode parameters, and the names that Paddle gave those.
    def by_parameter(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda variable: function(traced.tensors[variable.name])

    if decays := getattr(optimizer, "_apply_decay_param_fun", None):
        twin._apply_decay_param_fun = lambda name: decays(traced.tensors[name].name)
    for member in ("_lr_ratio", "_exclude_from_weight_decay_fn"):
        if function := getattr(optimizer, member, None):
            setattr(twin, member, by_parameter(function))
    return twin


def _is_scheduled(optimizer: Any) -> bool:
    return isinstance(optimizer._learning_rate, paddle.optimizer.lr.LRScheduler)


def _static_clip(clip: Any, traced: Traced) -> Any:
    """Paddle 3 has no static form of a clip by value, but its dynamic one builds the same ops."""
    if isinstance(clip, paddle.nn.ClipGradByValue) and not isinstance(traced.main, framework.Program):
        return clip._dygraph_clip
    return copy.copy(clip)
