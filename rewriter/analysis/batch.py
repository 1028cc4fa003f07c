"""Which dimension of each temporary holds the batch."""

from .. import ops as table
from ..ir import Op, Program, Role, Var
from ..ir.identity import gradients_in
from ..ops import Trait
from .dataflow import ORDERING


def batch_dimensions(program: Program) -> dict[str, int]:
    """Feeds have it first. It follows the op table's factors from there, and a gradient has it where its value does."""
    variables, values = program.vars, gradients_in(program)
    inputs = table.types_with(Trait.INPUT)
    written = set[str]().union(*[op.writes for op in program.ops if op.type not in inputs])
    found = {name: 0 for name, var in variables.items() if var.shape and not var.persistable and name not in written}
    for op in program.ops:
        if op.role & Role.OPTIMIZE or op.type in ORDERING:
            continue
        for name in op.writes:
            if values.get(name) in found and name in variables:
                found[name] = found[values[name]]
        if not table.is_gradient(op.type) and not found.keys().isdisjoint(op.reads):
            _follow(op, variables, found)
    return found


def _follow(op: Op, variables: dict[str, Var], found: dict[str, int]) -> None:
    factors = None if table.has(op, Trait.CASTS) else table.factors(op, variables)
    slots = {} if factors is None else factors.slots
    carried = {
        dims[found[name]]
        for slot, names in op.inputs.items()
        for name, dims in zip(names, slots.get(slot, ()))
        if name in found and found[name] < len(dims)
    } - {None}
    if carried:
        for slot, names in op.outputs.items():
            for name, dims in zip(names, slots.get(slot, ())):
                for dim, factor in enumerate(dims):
                    if factor in carried:
                        found.setdefault(name, dim)
        return
    # An op that needs its batch whole, such as batch norm, still sees only one replica's.
    source = next(name for name in op.reads if name in found)
    dim, shape = found[source], variables[source].shape
    for name in op.writes:
        var = variables.get(name)
        if (
            var is not None
            and not var.persistable
            and len(var.shape) > dim
            and var.shape[: dim + 1] == shape[: dim + 1]
        ):
            found.setdefault(name, dim)
