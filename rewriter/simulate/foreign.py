"""Ops that have no kernel here are run by Paddle, where it is installed."""

from collections.abc import Mapping
from importlib.util import find_spec

from .. import ops as table
from ..analysis.randomness import draws_anew
from ..errors import MeshpassError
from ..ir import Op, Var, VarKind
from ..ir.numbers import Array
from .call import Results


def require_runnable(op: Op, variables: Mapping[str, Var], form: str = "") -> None:
    lacking = f"there is no kernel for the op {op.type}{f' with {form}' if form else ''}, as in {op}"
    dense = all(name in variables and variables[name].kind == VarKind.DENSE for name in op.reads + op.writes)
    row = table.row(op.type)
    if op.blocks or not dense or draws_anew(op) or row.collective or table.Trait.NO_CPU_KERNEL in row.traits:
        raise MeshpassError(f"{lacking}, and it cannot be run on its own. `check` needs no run")
    if find_spec("paddle") is None:
        raise MeshpassError(f"{lacking}. Install meshpass[paddle], and Paddle will run it")


def run(op: Op, variables: Mapping[str, Var], values: Mapping[str, Array], form: str) -> Results:
    require_runnable(op, variables, form)
    from ..runtime.single_op import run_op

    return run_op(op, variables, values)
