"""Refuse a startup that was not saved with the main program."""

from pathlib import Path

from .. import ops as table
from ..errors import MeshpassError
from ..ir import Program
from ..ops import Trait


def _sizes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]  # a scalar is [] or [1], by Paddle's version


def require_pair(main: Program, startup: Program, main_path: Path, startup_path: Path) -> None:
    state = {name: var for name, var in main.vars.items() if var.is_state_tensor}
    written = [startup.vars[name] for op in startup.ops for name in op.writes if name in state and name in startup.vars]
    made = {name for op in startup.ops for name in op.writes}
    unmade = [name for name, var in state.items() if var.is_parameter and name not in made]
    strangers = [name for name, var in startup.vars.items() if var.is_parameter and name not in main.vars]
    problem = None
    if any(table.is_gradient(op.type) for op in startup.ops):
        problem = "it has a backward pass, so it is a main program"
    elif any(table.has(op, Trait.FETCH) for op in startup.ops):
        problem = "it fetches results, so it is a main program"
    elif state and startup.ops and not written:
        problem = "it initialises none of its state"
    elif unmade and strangers:  # either alone is usual: weights that are loaded, or a part of a larger model
        problem = f"it makes {strangers[0]}, which that program lacks, and not {unmade[0]}"
    for var in written:
        expected = state[var.name]
        differs = var.shape != expected.shape and _sizes(var.shape) != _sizes(expected.shape)
        if differs and min(var.shape + expected.shape, default=0) >= 0:
            problem = f"it makes {var.name} with the shape {list(var.shape)}, not {list(expected.shape)}"
    if problem:
        raise MeshpassError(f"{startup_path} is not the startup of {main_path}: {problem}. Give the one saved with it")
