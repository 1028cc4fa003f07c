"""The rows of every family, by op type."""

from dataclasses import replace

from meshpass.ops import (
    control,
    creation,
    elementwise,
    gpu,
    images,
    indexing,
    layout,
    linear,
    losses,
    norms,
    optimizers,
    reductions,
    reshapes,
)
from meshpass.ops.row import Duty, Row

FAMILIES = (
    control,
    creation,
    elementwise,
    images,
    indexing,
    layout,
    linear,
    losses,
    norms,
    optimizers,
    reductions,
    reshapes,
)
_GRADIENT = "_grad"
_UNKNOWN = Row()

# A family's key lists, with spaces between them, the op types that share a row.
ROWS: dict[str, Row] = {
    op_type: shared for family in FAMILIES for op_types, shared in family.ROWS.items() for op_type in op_types.split()
}
ROWS |= {
    op_type: replace(ROWS[op_type], gpu=kernels)
    for op_types, kernels in gpu.EXCEPTIONS.items()
    for op_type in op_types.split()
}
_WITH_GRADIENTS = ROWS | {op_type + _GRADIENT: forward for op_type, forward in ROWS.items()}

# As sets, for the loops that ask about every op.
FEEDS, FETCHES, ORDERING = (
    frozenset(op_type for op_type, found in ROWS.items() if found.duty is duty)
    for duty in (Duty.FEED, Duty.FETCH, Duty.ORDER)
)


def row(op_type: str) -> Row:
    """The row of an op, or of its forward op. The row of an unknown op promises nothing."""
    return _WITH_GRADIENTS.get(op_type, _UNKNOWN)


def is_known(op_type: str) -> bool:
    return op_type in _WITH_GRADIENTS


def is_gradient(op_type: str) -> bool:
    return op_type.endswith(_GRADIENT)


def forward_type(op_type: str) -> str:
    return op_type.removesuffix(_GRADIENT)
