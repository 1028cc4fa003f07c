"""Which programs can be converted to or from Paddle 3's JSON, and what the writer must know of them."""

from collections import Counter
from contextlib import suppress

from meshpass.proto import write_program

from .. import ops as table
from ..analysis.interface import feed_names, fetch_names, is_training, stored_variables
from ..analysis.shapes import named
from ..errors import MeshpassError
from ..ir import Op, Program, Shape
from ..ir.attrs import FROM_PADDLE3, PADDLE3_ONLY
from ..ops import Trait


def pdmodel_of(program: Program) -> bytes:
    if lacking := sorted({_named(op) for op in program.ops if PADDLE3_ONLY in op.attrs}):
        raise MeshpassError(
            f"Paddle 2.6 lacks these ops of Paddle 3: {', '.join(lacking)}. "
            "Write a .json file, leave them out with -p cut, or write the model without them"
        )
    return write_program(program.map_ops(_unmarked))


def _named(op: Op) -> str:
    setting = op.attr(PADDLE3_ONLY)
    return f"{op.type} with {setting}" if isinstance(setting, str) else op.type


def _unmarked(op: Op) -> Op:
    if FROM_PADDLE3 not in op.attrs:
        return op
    return op.replace(attrs={name: attr for name, attr in op.attrs.items() if name != FROM_PADDLE3})


def changes_at_ties(program: Program, *, to_json: bool) -> list[str]:
    """A note for each type of op that came from one Paddle, and gives other results in the other."""
    crossing = {op.type: op for op in program.ops if (FROM_PADDLE3 in op.attrs) != to_json}
    if not crossing:
        return []
    from meshpass.proto.pir.table import DIFFERENT_AT_TIES  # the table takes time to build

    return [
        f"{crossing[op_type]} {old} in Paddle 2.6, and {new} in Paddle 3.3. verify does not see that, "
        "so compare the two in Paddle if such values occur"
        for op_type, (old, new) in DIFFERENT_AT_TIES.items()
        if op_type in crossing
    ]


def json_of(program: Program) -> bytes:
    from meshpass.proto.pir.writing import Interface, write_json  # its table takes time to build

    if is_training(program):
        raise MeshpassError(
            "only an inference model can be written as JSON, and this program trains. "
            "Write a job folder, or cut out the forward pass with -p cut:outputs=NAME"
        )
    if not (fetches := fetch_names(program)):
        raise MeshpassError("a JSON model needs outputs, and this program fetches none. Add -p cut:outputs=NAME")
    interface = Interface(feed_names(program), fetches, [*stored_variables(program)], _reused_shapes(program))
    return write_json(program, interface)


def _reused_shapes(program: Program) -> dict[Op, dict[str, Shape]]:
    """Paddle 1 saved memory by giving tensors of different shapes one variable."""
    writes = Counter(name for op in program.ops for name in op.writes)
    reused = {name for name, var in program.vars.items() if writes[name] > 1 and not var.persistable}
    variables, found = dict(program.vars), {}
    for op in program.ops:
        if table.has(op, Trait.FEED) or reused.isdisjoint(op.writes):
            continue
        shapes = {name: (-1,) * len(variables[name].shape) for name in op.writes if name in reused}
        with suppress(ValueError):  # the declared shapes contradict each other, so the sizes stay open
            ruled = named(op, table.output_shapes(op, variables))
            shapes = {name: ruled.get(name, shape) for name, shape in shapes.items()}
        variables |= {name: variables[name].replace(shape=shape) for name, shape in shapes.items()}
        found[op] = shapes
    return found
