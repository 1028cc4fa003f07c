"""Which programs can be converted to or from Paddle 3's JSON, and what the writer must know of them."""

from collections import Counter
from contextlib import suppress

from meshpass.proto import write_program

from .. import ops as table
from ..analysis.interface import feed_names, fetch_names, is_training, stored_variables
from ..analysis.shapes import named
from ..errors import MeshpassError
from ..ir import Op, Program, Shape
from ..ir.attrs import PADDLE3_ONLY
from ..ops import Trait


def pdmodel_of(program: Program) -> bytes:
    if lacking := sorted({op.type for op in program.ops if PADDLE3_ONLY in op.attrs}):
        raise MeshpassError(
            f"Paddle 2.6 lacks these ops of Paddle 3: {', '.join(lacking)}. "
            "Write a .json file, leave them out with -p cut, or write the model without them"
        )
    return write_program(program)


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
