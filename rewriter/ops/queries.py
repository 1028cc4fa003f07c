"""What the table says about one op of a program, be it a forward op or a gradient op."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from ..ir import HALF, NO_VARIABLE, AttrKind, DType, Op, Shape, Var
from ..ir.variable import elements
from .attention import unfilled_slots
from .norms import is_frozen
from .numbers import holds_few_numbers, stored_as
from .row import GRAD, Effect, Numbers, Operands
from .rules import UNCOVERED, ShapeRule, Shapes, no_flops
from .sizes import same_shape
from .table import has, having, is_gradient, is_known, row, types_with
from .traits import Trait

_ORDERING = types_with(Trait.ORDERING)
_LEAVING_EMPTY = types_with(Trait.LEAVES_OUTPUTS_EMPTY)
_TEST_MODE = {"is_test": True, "trainable_statistics": False}
_X_SHAPE = frozenset({"XShape"})
_QUANTIZATION_ATTRS = frozenset(
    {"enable_int8", "out_threshold", "quantization_type", "weight_scale", "with_quant_attr"}
)
# Slots of any op.
NO_DATA = _X_SHAPE | {"x_shape"}  # they hold a shape, and no memory
MAY_BE_EMPTY = NO_DATA | {"InnerCache", "ReserveSpace"}
ANY_DTYPE = NO_DATA | {"ReserveSpace", "ScaleTensor", "FactorTensor", "ValueTensor", "Min", "Max", "softmax_lse"}


def local_attrs(op: Op, variables: Mapping[str, Var]) -> dict[str, Any]:
    """The attributes that spell out sizes, for running on one shard. `variables` has the shapes of that shard."""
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


def values_read(op: Op) -> Sequence[str]:
    unread = shape_only(op)
    return [name for slot, names in op.inputs.items() if slot not in unread for name in names] if unread else op.reads


def values_written(op: Op) -> Sequence[str]:
    """The outputs for which the op allocates memory."""
    if op.type in _ORDERING:
        return ()
    if "XShape" not in op.outputs and op.type not in _LEAVING_EMPTY:
        return op.writes
    empty = unfilled_slots(op) if op.type in _LEAVING_EMPTY else _X_SHAPE
    return [name for slot, names in op.outputs.items() if slot not in empty for name in names if name != NO_VARIABLE]


def dropout_attr(op: Op) -> str:
    """The attribute that holds the probability of dropping an element, if the op has one."""
    return "dropout" if Trait.DROPS_INSIDE in row(op.type).traits else "dropout_prob"


def seed_input(op: Op) -> str | None:
    """The variable from which the op takes its seed."""
    return op.input("fixed_seed_offset" if has(op, Trait.DROPS_INSIDE) else "Seed")


def drawn_again_from(op: Op) -> str | None:
    """For the gradient op of one that drops inside, the variable in which that left its generator's state."""
    return op.input("seed_offset") if Trait.DROPS_INSIDE in row(op.type).traits else None


def effect(op: Op) -> Effect:
    """That of its row, unless the dropout inside the op is off."""
    if has(op, Trait.DROPS_INSIDE) and (op.attr("is_test") or not op.attr(dropout_attr(op))):
        return Effect.PURE
    return row(op.type).effect


def in_test_mode(op: Op) -> Op:
    """With its dropout off, and its running statistics in place of the batch's. Any other op comes back as it is."""
    changes = {name: value for name, value in _TEST_MODE.items() if name in op.attrs and op.attr(name) != value}
    return op.with_attrs(changes) if changes and not (is_gradient(op.type) or op.blocks) else op


def with_float32_attrs(op: Op) -> Op:
    """The op with float32 in each attribute that names a half dtype."""
    named = (attr for attr in op.attrs.values() if attr.name.endswith("dtype") and attr.kind == AttrKind.INT)
    widened = {attr.name: DType.FLOAT32 for attr in named if attr.value in HALF}
    return op.with_attrs(widened) if widened else op


def is_quantized(op: Op) -> bool:
    """Whether the op quantises, or carries scales that were measured for its operands."""
    marked = any(map(op.attr, _QUANTIZATION_ATTRS))
    return marked or has(op, Trait.QUANTIZES) or has(op, Trait.DEQUANTIZES)


def fused_buffers(ops: Iterable[Op]) -> set[str]:
    return {name for op in having(ops, Trait.FUSES) for name in op.outputs.get("FusedOutput", ())}


def frozen_statistics(op: Op) -> set[str]:
    """Outside training, batch norm lists its running statistics as outputs and leaves them as they are."""
    slots = row(op.type).statistics.values()
    return {name for slot in slots for name in op.outputs.get(slot, ()) if name in op.reads and is_frozen(op)}


def constants(op: Op) -> list[float]:
    """The numbers in the op's attributes that enter its arithmetic."""
    found: list[float] = []
    for name in row(op.type).constants:
        value = op.attr(name)
        found += (item for item in (value if isinstance(value, tuple) else (value,)) if isinstance(item, float))
    if "str_value" in op.attrs:
        with suppress(TypeError, ValueError):
            found.append(float(op.attr("str_value")))
    return found


def output_shapes(op: Op, variables: Mapping[str, Var], known: Mapping[str, Numbers] | None = None) -> Shapes | None:
    """Shapes for the output slots that the table can work out. Raises ValueError where the inputs do not fit.

    `known` has the elements of the tensors from which the op may take its sizes.
    """
    rule = row(op.type).shapes
    operands = Operands(op, variables, known)
    if not is_gradient(op.type):
        return _shapes_by(rule, operands)
    try:
        return _gradient_shapes(operands, rule) if is_known(op.type) else None
    except UNCOVERED:
        return None


def largest_shapes(op: Op, variables: Mapping[str, Var]) -> Shapes | None:
    """Upper bounds for the results of an op whose sizes can depend on the data."""
    return None if is_gradient(op.type) else _shapes_by(row(op.type).bounds, Operands(op, variables))


def _shapes_by(rule: ShapeRule | None, o: Operands) -> Shapes | None:
    if rule is None:
        return None
    try:
        found = {slot: shapes for slot, shapes in rule(o).items() if o.op.outputs.get(slot)}
        # Sizes may come from an attribute, which a damaged file gives another type.
        are_sizes = all(isinstance(n, int) for shapes in found.values() for shape in shapes for n in shape)
        return found if are_sizes else None
    except UNCOVERED:
        return None


def output_numbers(op: Op, variables: Mapping[str, Var], known: Mapping[str, Numbers]) -> dict[str, Numbers]:
    """The elements of the op's results, where those are small and follow from shapes, attributes and `known`."""
    rule = None if is_gradient(op.type) else row(op.type).numbers
    with suppress(*UNCOVERED, ValueError):
        results = [variables[name] for name in values_written(op)]
        if rule is not None and all(map(holds_few_numbers, results)):
            numbers = rule(Operands(op, variables, known))
            if len(numbers) == sum(var.elements() for var in results):
                rest = iter(numbers)
                return {v.name: tuple(stored_as(v.dtype, n) for n in islice(rest, v.elements())) for v in results}
    return {}


def scale_factor(op: Op) -> Any:
    """What an op that scales multiplies by. 1 for any other op."""
    return op.attr("scale", 1) if has(op, Trait.SCALES) else 1


def rising_inputs(op: Op) -> set[str]:
    """The inputs for whose elements an upper bound may stand. A negative factor turns a bound round."""
    if isinstance(scale := op.attr("scale"), float) and scale < 0:
        return set()
    slots = row(op.type).rising
    return set(op.reads).difference(*[names for slot, names in op.inputs.items() if slot not in slots])


def _gradient_shapes(o: Operands, forward: ShapeRule | None) -> Shapes:
    if forward is not None:
        with suppress(*UNCOVERED):  # a gradient op need not have all the inputs of its forward op
            for slot, shapes in forward(o).items():
                if NO_VARIABLE not in o.op.inputs.get(slot + GRAD, ()):
                    for pair in zip(shapes, o.shapes(slot + GRAD)):
                        same_shape(pair)
    return {slot: _like_source(o, slot) for slot, names in o.op.outputs.items() if names and slot.endswith(GRAD)}


def _like_source(o: Operands, slot: str) -> list[Shape]:
    source = slot.removesuffix(GRAD)
    return [o.shape("XShape")[1:]] if source == "X" and o.has("XShape") else o.shapes(source)


def gradient_shapes(op: Op, variables: Mapping[str, Var]) -> Shapes | None:
    """Any gradient op, known or not, gives a gradient the shape of the input that it belongs to."""
    try:
        return _gradient_shapes(Operands(op, variables), None)
    except UNCOVERED:
        return None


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
