"""The rows of every family, by op type."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import TypeVar

from ..ir import Op
from . import bounds, gpu, numbers, slots
from .row import Row, Slot
from .rules import like
from .traits import Trait

T = TypeVar("T")
_NAMES = (
    "attention control creation detection elementwise images indexing layout linear losses "
    "norms optimizers reductions reshapes"
)
FAMILIES = [import_module(f".{name}", __package__) for name in _NAMES.split()]
_GRADIENT = "_grad"
_UNKNOWN = Row()


def by_type(shared: Mapping[str, T]) -> dict[str, T]:
    """A key lists, with spaces between them, the op types that share an entry."""
    return {op_type: entry for op_types, entry in shared.items() for op_type in op_types.split()}


def _slots(listed: str) -> tuple[Slot, ...]:
    return tuple(Slot(word.rstrip("?+*"), word[-1] not in "?*", word[-1] in "+*") for word in listed.split())


def _completed(op_type: str, found: Row) -> Row:
    inputs, outputs = map(_slots, _SIGNATURES[op_type].split("->"))
    rising = frozenset(_RISING.get(op_type, "").split())
    found = replace(found, bounds=_BOUNDS.get(op_type), numbers=_NUMBERS.get(op_type), rising=rising)
    return replace(found, inputs=inputs, outputs=outputs, gpu=_KERNELS.get(op_type, found.gpu))


_SIGNATURES, _KERNELS = by_type(slots.SIGNATURES), by_type(gpu.EXCEPTIONS)
_BOUNDS, _NUMBERS, _RISING = by_type(bounds.BOUNDS), by_type(numbers.RULES), by_type(numbers.RISING)
ROWS = {name: _completed(name, found) for family in FAMILIES for name, found in by_type(family.ROWS).items()}
# Nothing else is known of these, so they count as unknown ops.
_QUANTIZERS = (
    "dequantize dequantize_linear fake_channel_wise_quantize_abs_max fake_channel_wise_quantize_dequantize_abs_max "
    "fake_quantize_abs_max fake_quantize_dequantize_abs_max fake_quantize_range_abs_max moving_average_abs_max_scale "
    "quantize quantize_linear requantize"
)
_TRAITS_ALONE = {
    **by_type({_QUANTIZERS: Row(traits={Trait.QUANTIZES})}),
    "data": Row(traits={Trait.INPUT}),
    "data_norm": Row(shapes=like("X", "Y"), traits={Trait.STATISTICS_AS_GRADIENTS}),
    "fake_channel_wise_dequantize_max_abs": Row(traits={Trait.DEQUANTIZES}),
}
COMPUTE_NUMBERS = frozenset(_NUMBERS)  # op types
MOVE_NUMBERS = numbers.MOVING
TAKE_FLOATS_AS_SIZES = frozenset({"range", *(name for name, found in ROWS.items() if Trait.RESIZES in found.traits)})
_FORWARD = ROWS | _TRAITS_ALONE
_WITH_GRADIENTS = _FORWARD | {op_type + _GRADIENT: forward for op_type, forward in _FORWARD.items()}
_TYPES = {trait: {op_type for op_type, found in _FORWARD.items() if trait in found.traits} for trait in Trait}
_WHOLE_TYPES = {found.row_sharded_as: op_type for op_type, found in ROWS.items() if found.row_sharded_as}


def row(op_type: str) -> Row:
    """The row of an op, or of its forward op. The row of an unknown op promises nothing."""
    return _WITH_GRADIENTS.get(op_type, _UNKNOWN)


def has(op: Op, trait: Trait) -> bool:
    """A gradient op has no trait. Its forward op's are in its row."""
    return op.type in _TYPES[trait]


def types_with(*traits: Trait) -> frozenset[str]:
    """The op types that have any of the traits, for a walk over all ops to test against."""
    return frozenset[str]().union(*[_TYPES[trait] for trait in traits])


def having(ops: Iterable[Op], trait: Trait) -> list[Op]:
    return [op for op in ops if op.type in _TYPES[trait]]


def row_sharded_type(op_type: str) -> str | None:
    """The type that does the work of an op, or of a gradient op, on a shard of a table's rows."""
    forward = row(op_type).row_sharded_as
    return forward and forward + _GRADIENT * is_gradient(op_type)


def whole_type(op_type: str) -> str:
    """The inverse of `row_sharded_type`. Any other type comes back as it is."""
    forward = _WHOLE_TYPES.get(forward_type(op_type))
    return op_type if forward is None else forward + _GRADIENT * is_gradient(op_type)


def is_known(op_type: str) -> bool:
    return forward_type(op_type) in ROWS


def is_gradient(op_type: str) -> bool:
    return op_type.endswith(_GRADIENT)


def forward_type(op_type: str) -> str:
    return op_type.removesuffix(_GRADIENT)
