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


def _rows_kept(scores: Shape, each_image: int) -> int:
    """At most one for each score, and no more than the limit for each image, if that is positive."""
    limits = product(scores), product([scores[0], each_image or -1])
    return min((limit for limit in limits if limit >= 0), default=-1)


def _detections(o: Operands) -> Shapes:
    scores = o.shape("Scores")  # with two dimensions, it does not show the number of images
    rows = _rows_kept(scores, o.static("keep_top_k") if len(scores) == 3 else -1)
    return {"Out": [(rows, -1)], "Index": [(rows, 1)]}


def _proposals(o: Operands) -> Shapes:
    rows = _rows_kept(o.shape("Scores"), o.static("post_nms_topN"))
    return {"RpnRois": [(rows, 4)], "RpnRoiProbs": [(rows, 1)]}


BOUNDS: dict[str, ShapeRule] = {
    "masked_select": _selected,
    "where_index": _indices,
    "slice strided_slice": lambda o: {"Out": [tuple(o.shape("Input")[i] for i in kept_by_slice(o))]},
    "top_k top_k_v2": like("X", "Out Indices"),
    "matrix_nms multiclass_nms multiclass_nms2 multiclass_nms3": _detections,
    "nms": lambda o: {"KeepBoxesIdxs": [o.shape("Boxes")[:1]]},
    "generate_proposals generate_proposals_v2": _proposals,
    "distribute_fpn_proposals": lambda o: {"MultiFpnRois": o.shapes("FpnRois") * len(o.names("MultiFpnRois"))},
    "split": lambda o: {"Out": o.shapes("X") * len(o.names("Out"))},
    "select_input": lambda o: {"Out": [_largest(o.shapes("X"))]},
    # An array has the shape of its largest element.
    "write_to_array": lambda o: {"Out": [_largest(o.shapes("X") + o.shapes("Out"))]},
    "read_from_array": like("X"),
}
