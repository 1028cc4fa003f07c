"""What the table says about one op of a program, be it a forward op or a gradient op."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from meshpass.ir import Op, Shape, Var
from meshpass.ir.op import NO_VARIABLE
from meshpass.ir.variable import elements
from meshpass.ops.row import GRAD, Operands
from meshpass.ops.rules import UNCOVERED, ShapeRule, Shapes, no_flops, same_shape
from meshpass.ops.table import is_gradient, is_known, row

_X_SHAPE = frozenset({"XShape"})


def local_attrs(op: Op, variables: Mapping[str, Var]) -> dict[str, Any]:
    """The attributes that spell out sizes, for running on one part. `variables` has the shapes of that part."""
    rule = row(op.type).local_attrs
    try:
        return {} if rule is None else rule(Operands(op, variables))
    except (*UNCOVERED, ValueError):  # such a form has no factors, so it runs whole
        return {}


def shape_only(op: Op) -> frozenset[str]:
    """The input slots whose values the op does not read."""
    return _shape_only(op.type, "XShape" in op.inputs)


@lru_cache(maxsize=4096)
def _shape_only(op_type: str, has_x_shape: bool) -> frozenset[str]:
    slots = row(op_type).grad_shape_only if is_gradient(op_type) else row(op_type).shape_only
    return slots | _X_SHAPE if has_x_shape else slots


def output_shapes(op: Op, variables: Mapping[str, Var]) -> Shapes | None:
    """Shapes for the output slots that the table can work out. Raises ValueError where the inputs do not fit."""
    rule = row(op.type).shapes
    operands = Operands(op, variables)
    try:
        if is_gradient(op.type):
            return _gradient_shapes(operands, rule) if is_known(op.type) else None
        if rule is None:
            return None
        found = {slot: shapes for slot, shapes in rule(operands).items() if op.outputs.get(slot)}
        # Sizes may come from an attribute, which a damaged file gives another type.
        return (
            found if all(isinstance(n, int) for shapes in found.values() for shape in shapes for n in shape) else None
        )
    except UNCOVERED:
        return None


def _gradient_shapes(o: Operands, forward: ShapeRule | None) -> Shapes:
    if forward is not None:
        _check_incoming_gradients(o, forward)
    found = {}
    for slot, names in o.op.outputs.items():
        if names and slot.endswith(GRAD):
            source = slot.removesuffix(GRAD)
            found[slot] = [o.shape("XShape")[1:]] if source == "X" and o.has("XShape") else o.shapes(source)
    return found


def _check_incoming_gradients(o: Operands, forward: ShapeRule) -> None:
    try:
        for slot, shapes in forward(o).items():
            names = o.op.inputs.get(slot + GRAD, ())
            if NO_VARIABLE not in names:
                for pair in zip(shapes, o.shapes(slot + GRAD)):
                    same_shape(pair)
    except UNCOVERED:  # a gradient op need not have all the inputs of its forward op
        return


def flops(op: Op, variables: Mapping[str, Var], batch: int) -> int | None:
    """An estimate of the arithmetic, with `batch` for each unknown size. None where the op cannot be costed."""
    known, rule, of_gradient = _costing(op.type)
    if not known:
        return None
    if rule is no_flops:
        return 0
    try:
        if rule is None:  # one operation for each element of the largest operand
            forward = _largest(tuple([variables[name].shape for name in op.reads + op.writes]), batch)
        else:
            forward = rule(Operands(op, variables), batch)
    except (*UNCOVERED, ValueError):
        return None
    if not of_gradient:
        return forward
    # Each gradient costs about one forward run. Past two they are by-products, as a bias's is.
    return forward * min(len(op.writes), 2)


@lru_cache(maxsize=4096)
def _costing(op_type: str) -> tuple[bool, Callable[[Operands, int], int] | None, bool]:
    return is_known(op_type), row(op_type).flops, is_gradient(op_type)


@lru_cache(maxsize=4096)
def _largest(shapes: tuple[Shape, ...], batch: int) -> int:
    return max((elements(shape, batch) for shape in shapes), default=0)
