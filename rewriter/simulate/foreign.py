"""Ops that have no kernel here are run by Paddle, where it is installed."""

from collections.abc import Mapping
from importlib.util import find_spec

from meshpass import ops as table
from meshpass.analysis.randomness import draws_anew
from meshpass.errors import MeshpassError
from meshpass.ir import Op, Var, VarKind
from meshpass.ir.numbers import Array
from meshpass.simulate.call import Results


def demand_runnable(op: Op, variables: Mapping[str, Var], form: str = "") -> None:
    lacking = f"there is no kernel for the op {op.type}{f' with {form}' if form else ''}, as in {op}"
    dense = all(name in variables and variables[name].kind == VarKind.DENSE for name in op.reads + op.writes)
    if op.blocks or not dense or draws_anew(op) or table.row(op.type).collective:
        raise MeshpassError(f"{lacking}, and it cannot be run on its own. Nothing was verified; `check` still applies")
    if find_spec("paddle") is None:
        raise MeshpassError(f"{lacking}. Nothing was verified. Install meshpass[paddle], and Paddle will run it")


def run(op: Op, variables: Mapping[str, Var], values: Mapping[str, Array], form: str) -> Results:
    demand_runnable(op, variables, form)
    from meshpass.runtime.single_op import run_op

    return run_op(op, variables, values)
