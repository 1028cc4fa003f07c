"""One table of what each op is. A row describes a forward op; its gradient op's row is derived."""

from meshpass.ops.factoring import factors
from meshpass.ops.fusion import ALIGNMENT, offsets, padded
from meshpass.ops.queries import flops, local_attrs, output_shapes, shape_only
from meshpass.ops.row import GRAD, Dims, Effect, Factors, Operands, Precision, Row
from meshpass.ops.rules import shapes_agree
from meshpass.ops.table import FEEDS, FETCHES, ORDERING, forward_type, is_gradient, is_known, row

__all__ = [
    "ALIGNMENT",
    "FEEDS",
    "FETCHES",
    "GRAD",
    "ORDERING",
    "Dims",
    "Effect",
    "Factors",
    "Operands",
    "Precision",
    "Row",
    "factors",
    "flops",
    "forward_type",
    "is_gradient",
    "is_known",
    "local_attrs",
    "offsets",
    "output_shapes",
    "padded",
    "row",
    "shape_only",
    "shapes_agree",
]
