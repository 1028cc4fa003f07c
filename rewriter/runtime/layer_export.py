"""From a dynamic-mode layer and its optimizer to a folder that meshpass reads."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from meshpass.proto import write_program

from ..errors import MeshpassError
from ..ir import FLOATS, Program, Var
from ..ir.attrs import STAND_IN, STATE_DICT_KEYS
from .backend import framework, paddle
from .exporting import read_pair, require_replaceable, serialized, write_folder
from .layer_startup import Initialisers, dtype_of
from .rebinding import with_old_values
from .static_update import StaticUpdate, append_update, require_static_form
from .tracing import Traced, state_dict_keys, trace


def export_layer(
    layer: Any,
    inputs: Sequence[Any] | Mapping[str, Any],
    optimizer: Any,
    folder: str | os.PathLike[str],
    force: bool = False,
) -> None:
    """Save one training step of a dynamic-mode layer, whose forward pass returns the loss first.

    `inputs` has an `InputSpec` for each argument, as a list or as a dict by keyword. The weights are not saved: give
    `layer.state_dict()` to `Trainer.set_state`. With `force`, an earlier export is replaced.
    """
    if not isinstance(layer, paddle.nn.Layer):
        raise MeshpassError(f"the layer is a {type(layer).__name__}, not a paddle.nn.Layer")
    require_static_form(optimizer)
    require_replaceable(Path(folder), force)
    with paddle.base.dygraph.guard():  # whatever the script's mode, and with name counters of its own
        keys = state_dict_keys(state := layer.state_dict())
        for key, tensor in state.items():
            if not isinstance(tensor, paddle.Tensor):
                raise MeshpassError(f"{key} was made in static mode. Save a static program with `export`")
            dtype_of(key, tensor)
        traced = trace(layer, inputs)
        update = append_update(traced, optimizer, set(map(id, state.values())))
        main, startup = read_pair(serialized(traced.main, traced.startup))
        main = with_old_values(main, traced.rebound)
        main, startup = _with_state(main, startup, traced, update, {name: state[name] for name in keys}, keys)
    write_folder(Path(folder), {"main.pdmodel": write_program(main), "startup.pdmodel": write_program(startup)}, force)


def _with_state(
    main: Program,
    startup: Program,
    traced: Traced,
    update: StaticUpdate,
    saved: Mapping[str, Any],
    keys: Mapping[str, list[str]],
) -> tuple[Program, Program]:
    """Paddle's trace leaves a startup that gives the layer's tensors zeros, or nothing."""
    # A tensor that the step does not use is state all the same, so that a whole state_dict goes in and comes back.
    tensors = {name: tensor for name, tensor in traced.tensors.items() if name in main.vars} | dict(saved)
    made, state = Initialisers(), {}
    for name, tensor in sorted((tensors | update.moments).items()):
        var = main.vars.get(name) or Var(name, dtype_of(name, tensor), tuple(tensor.shape))
        is_parameter = name in saved and isinstance(tensor, framework.EagerParamBase)
        var = var.replace(dtype=dtype_of(name, tensor), persistable=True, is_parameter=is_parameter)
        marks: dict[str, Any] = {STATE_DICT_KEYS: ",".join(keys[name])} if name in saved else {}
        if is_parameter and var.dtype in FLOATS and tensor.size:
            made.stand_in(var, tensor.numpy())
            marks[STAND_IN] = 1
        else:
            made.exact(var, tensor.numpy())
        state[name] = var.with_attrs(marks)
    kept = [op for op in startup.ops if state.keys().isdisjoint(op.writes)]
    named = {name for op in kept for name in op.reads + op.writes}
    declared = {name: var for name, var in startup.vars.items() if name in named}
    declared |= state | {var.name: var for var in made.temporaries}

    changed = state | {name: main.vars[name].replace(is_feed=True) for name in traced.feeds if name in main.vars}
    if rate := update.scheduled_rate:
        changed[rate] = main.vars[rate].with_attrs({STAND_IN: 1})
    return main.with_top(vars=main.vars | changed), startup.with_top(vars=declared, ops=(*made.ops, *kept))
