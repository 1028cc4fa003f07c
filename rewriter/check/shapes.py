"""The shapes of each op's operands, against the op table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from .. import ops as table
from ..analysis.liveness import names_used
from ..analysis.shapes import named
from ..ir import Op, Shape, Var, VarKind
from ..ops import shapes_agree
from .finding import Diagnostic


def shape_diagnostics(ops: Sequence[Op], declared: Mapping[str, Var]) -> Iterator[Diagnostic]:
    """Paddle's own declarations are loose in two ways, and neither is an error.

    A variable that several of the model's ops write is declared as the last one leaves it. And nothing vouches for
    the shape that is declared for the result of an unknown op.
    """
    last_writer = {name: op for op in ops if op.origin is None for name in op.writes}
    # With the shapes that they have at this op.
    variables = {name: declared[name] for name in names_used(ops) if name in declared}
    unsure: set[str] = set()
    for op in ops:
        severity: Literal["error", "warning"] = "error"
        if unsure and not (op.origin or op.changes or unsure.isdisjoint(op.reads)):
            severity = "warning"
        try:
            made = _results(op, variables)
        except ValueError as error:
            made = {}
            yield Diagnostic("shape", op, f"has inputs that do not fit: {error}", severity)
        problems = []
        for name in filter(declared.__contains__, op.writes):
            var, shape = declared[name], made.get(name)
            is_reused = op.origin is None and last_writer[name] is not op
            variables[name] = var
            if shape is None:
                if is_reused or not table.is_known(op.type):
                    unsure.add(name)
                continue
            unsure.discard(name)
            if shapes_agree(var.shape, shape):
                continue
            if is_reused:
                variables[name] = var.replace(shape=shape)
            elif var.shape:  # Paddle records none for a result that it does not fill, such as a frozen norm's mean
                problems.append(f"gives {name} the shape {list(shape)}, but it is declared {list(var.shape)}")
        if problems:
            yield Diagnostic("shape", op, problems[0], severity)


def _results(op: Op, variables: dict[str, Var]) -> dict[str, Shape]:
    """Those that the table can work out. Raises ValueError where the inputs do not fit."""
    if op.blocks or any(n not in variables or variables[n].kind != VarKind.DENSE for n in op.reads + op.writes):
        return {}
    return named(op, table.output_shapes(op, variables))
