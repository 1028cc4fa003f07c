"""The largest results of the ops whose sizes can depend on the data."""

from ..ir import Shape
from .indexing import kept_by_slice
from .row import Operands
from .rules import ShapeRule, Shapes, like
from .sizes import broadcast, product


def _largest(shapes: list[Shape]) -> Shape:
    return tuple(map(max, zip(*shapes, strict=True)))


def _selected(o: Operands) -> Shapes:
    return {"Y": [(product(broadcast(o.shape("X"), o.shape("Mask"))),)]}


def _indices(o: Operands) -> Shapes:
    condition = o.shape("Condition")
    return {"Out": [(product(condition), len(condition))]}


BOUNDS: dict[str, ShapeRule] = {
    "masked_select": _selected,
    "where_index": _indices,
    "slice strided_slice": lambda o: {"Out": [tuple(o.shape("Input")[i] for i in kept_by_slice(o))]},
    "top_k top_k_v2": like("X", "Out Indices"),
    "split": lambda o: {"Out": o.shapes("X") * len(o.names("Out"))},
    "select_input": lambda o: {"Out": [_largest(o.shapes("X"))]},
    # An array has the shape of its largest element.
    "write_to_array": lambda o: {"Out": [_largest(o.shapes("X") + o.shapes("Out"))]},
    "read_from_array": like("X"),
}
