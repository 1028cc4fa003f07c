"""The ops that compute a size or an index in floats. A rounding error there is not a small one."""

from ... import ops as table
from ...analysis.liveness import with_inner_ops
from ...ir import FLOATS, Op, Program
from ...ops import Precision, Trait
from .ranges import LONG_INTEGERS


def size_ops(program: Program) -> set[Op]:
    """From each float that is used as a size or cast to an integer, back to the matmuls and convolutions."""
    variables = program.declared()
    floats = {name for name, var in variables.items() if var.dtype in FLOATS}
    ops = [op for op in with_inner_ops(program, program.ops) if not (op.blocks or table.is_gradient(op.type))]
    sizes: set[str] = set()
    found: set[Op] = set()
    for op in reversed(ops):
        if table.has(op, Trait.CASTS) and op.attr("out_dtype") in LONG_INTEGERS:
            sizes.update(floats.intersection(op.reads))
        elif not sizes.isdisjoint(op.writes) and table.row(op.type).precision is not Precision.HALF:
            found.add(op)
            sizes.update(floats.intersection(table.operands_read(op)))
        if op.type in table.TAKE_FLOATS_AS_SIZES:
            sizes.update(floats.intersection(op.reads).difference(op.inputs.get("X", ())))
    return found
