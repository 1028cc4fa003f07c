"""A dynamic-mode layer's forward pass as a static program, in which tensors have their `state_dict` names."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..errors import MeshpassError
from .backend import framework, paddle, users_frame
from .rebinding import Rebinding
from .trace_gaps import honouring_no_grad, measuring_open_sizes, require_whole_assignments, warning_of_in_place_calls


@dataclass
class Traced:
    main: Any
    startup: Any
    loss: Any
    feeds: list[str]
    tensors: dict[str, Any]  # by variable name, the dynamic-mode tensors that the program reads
    variables: dict[str, Any]  # by the same names, what stands for them in `main`
    rebound: list[str]  # the buffers to which the layer assigns
    name_generator: Any  # under Paddle 2.6, further variables must be named by the trace's own


def state_dict_keys(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each tensor of the `state_dict`, its first key, which names its variable, and all its keys."""
    by_tensor: dict[int, list[str]] = {}
    for key, tensor in state.items():
        if "," in key or "@" in key:
            raise MeshpassError(f"the state_dict key {key!r} cannot name a variable. Rename it without ',' or '@'")
        by_tensor.setdefault(id(tensor), []).append(key)
    return {keys[0]: keys for keys in by_tensor.values()}


def trace(layer: Any, inputs: Sequence[Any] | Mapping[str, Any]) -> Traced:
    """Call it in dynamic mode."""
    specs = _named_specs(layer, inputs)
    named = [*layer.state_dict().items(), *layer.named_buffers()]
    if taken := [spec.name for spec in specs if spec.name in dict(named)]:
        raise MeshpassError(f"{taken[0]} names both an input and a tensor of the layer. Rename the InputSpec")
    with _restored(layer), _renamed(named):
        rebinding = Rebinding()
        caller = _Caller(layer, list(inputs) if isinstance(inputs, Mapping) else None, rebinding)
        try:
            with warning_of_in_place_calls(), honouring_no_grad(), measuring_open_sizes(), rebinding.deferred():
                concrete = paddle.jit.to_static(caller, [specs], full_graph=True).forward.concrete_program
        except Exception as error:  # the layer's own code runs here, and may raise anything
            raise MeshpassError(f"paddle.jit.to_static could not trace the layer: {_cause(error)}") from error
        main = concrete.main_program
        if isinstance(main, framework.Program):
            pairs = [(tensor, main.global_block().var(tensor.name)) for tensor in concrete.parameters]
            require_whole_assignments(main, {tensor.name: variable for tensor, variable in pairs})
        else:
            pairs = list(zip(*concrete.parameters))
        tensors = {tensor.name: tensor for tensor, _ in pairs}
        variables = {tensor.name: variable for tensor, variable in pairs}
        rebound = [tensor.name for tensor in rebinding.buffers]
    feeds, generator = [spec.name for spec in specs], getattr(concrete, "name_generator", None)
    return Traced(
        main, concrete.startup_program, _loss(concrete.outputs), feeds, tensors, variables, rebound, generator
    )


class _Caller(paddle.nn.Layer):  # type: ignore[misc]
    """`to_static` skips the hooks of the layer that it is given, and passes no keywords."""

    def __init__(self, layer: Any, keywords: list[str] | None, rebinding: Rebinding) -> None:
        super().__init__()
        self.layer, self.keywords, self.rebinding = layer, keywords, rebinding

    def forward(self, values: Any) -> Any:
        results = self.layer(*values) if self.keywords is None else self.layer(**dict(zip(self.keywords, values)))
        self.rebinding.write()
        return results


def _named_specs(layer: Any, inputs: Sequence[Any] | Mapping[str, Any]) -> list[Any]:
    """A feed without a name takes that of forward's parameter."""
    if isinstance(inputs, Mapping):
        given = list(inputs.items())
    elif isinstance(inputs, list | tuple):
        parameters = inspect.signature(layer.forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        given = [(names[index] if index < len(names) else f"input_{index}", spec) for index, spec in enumerate(inputs)]
    else:
        raise MeshpassError(f"inputs is a list or a dict of InputSpecs, not a {type(inputs).__name__}")
    specs: list[Any] = []
    for name, spec in given:
        if not isinstance(spec, paddle.static.InputSpec):
            raise MeshpassError(f"the input {name} is a {type(spec).__name__}. Give a paddle.static.InputSpec")
        if (spec.name or name) in [other.name for other in specs]:
            raise MeshpassError(f"two inputs are named {spec.name or name}. Give each InputSpec a name of its own")
        specs.append(paddle.static.InputSpec(spec.shape, spec.dtype, spec.name or name, stop_gradient=True))
    return specs


def _loss(outputs: Any) -> Any:
    while isinstance(outputs, list | tuple | Mapping) and outputs:
        outputs = next(iter(outputs.values() if isinstance(outputs, Mapping) else outputs))
    shape = getattr(outputs, "shape", None)
    if shape is None or any(size != 1 for size in shape):
        found = "no tensor" if shape is None else f"a tensor of the shape {list(shape)}"
        raise MeshpassError(
            f"the layer must return its loss first, as one number, and it returns {found}. "
            "Wrap it in a layer that computes the loss, or give `inputs` as a dict by keyword, with the labels"
        )
    return outputs


def _cause(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    said = next((line for line in reversed(lines) if "Error: " in line), lines[-1] if lines else type(error).__name__)
    return f"{said} ({place})" if (place := users_frame(lines)) else said


@contextmanager
def _renamed(named: list[tuple[str, Any]]) -> Iterator[None]:
    """Paddle derives the names of variables, gradients and moments from these. A tied tensor takes its first."""
    before = [(tensor, tensor.name) for _, tensor in named]
    try:
        for name, tensor in reversed(named):
            tensor.name = name
        yield
    finally:
        for tensor, name in before:
            tensor.name = name


@contextmanager
def _restored(layer: Any) -> Iterator[None]:
    """A trace replaces each `forward`, and what a `forward` stores on its layer would stay a static variable."""
    attributes = [vars(each) for each in layer.sublayers(include_self=True)]
    nested = [value for own in attributes for value in own.values() if isinstance(value, dict | list | set)]
    before = [(container, copy.copy(container)) for container in attributes + nested]
    try:
        yield
    finally:
        for container, items in before:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)
