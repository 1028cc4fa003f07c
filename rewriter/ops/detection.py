"""The ops of object detectors: anchors, boxes, suppression, and sampling from regions.

None has factors. Most tell a batch's images apart by row counts or by LoD, which a shard would not keep.
"""

from ..ir import Shape
from .images import convolution_shapes, filter_flops
from .row import Operands
from .rules import Shapes, given_sizes, like, moving, pure
from .sizes import or_open, product, same_shape, same_size

_CORNERS = 4  # the numbers in a box


def _anchors(o: Operands, count: int, slot: str = "Boxes") -> Shapes:
    """`count` boxes for each place of a feature map."""
    places = (*o.shape("Input")[2:], count)
    shape = (product(places), _CORNERS) if o.static("flatten_to_2d", False) else (*places, _CORNERS)
    return {slot: [shape], "Variances": [shape]}


def _prior_box_shapes(o: Operands) -> Shapes:
    ratios = [1.0]
    for ratio in o.static("aspect_ratios", ()):
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if o.static("flip", True) else [ratio]
    return _anchors(o, len(ratios) * len(o.static("min_sizes")) + len(o.static("max_sizes", ())))


def _density_prior_box_shapes(o: Operands) -> Shapes:
    return _anchors(o, len(o.static("fixed_ratios")) * sum(density**2 for density in o.static("densities")))


def _anchor_generator_shapes(o: Operands) -> Shapes:
    return _anchors(o, len(o.static("aspect_ratios")) * len(o.static("anchor_sizes")), "Anchors")


def _meshgrid_shapes(o: Operands) -> Shapes:
    grid = tuple(map(product, o.shapes("X")))
    return {"Out": [grid] * len(grid)}


def _yolo_box_shapes(o: Operands) -> Shapes:
    batch, channels, *space = o.shape("X")
    anchors, classes = len(o.static("anchors")) // 2, o.static("class_num")
    same_size(channels, anchors * (_CORNERS + 1 + classes + o.static("iou_aware", False)))
    boxes = same_size(batch, o.shape("ImgSize")[0]), product([anchors, *space])
    return {"Boxes": [(*boxes, _CORNERS)], "Scores": [(*boxes, classes)]}


def _box_coder_shapes(o: Operands) -> Shapes:
    priors, targets = o.shape("PriorBox")[0], o.shape("TargetBox")
    if o.static("code_type", "encode_center_size") == "encode_center_size":
        return {"OutputBox": [(targets[0], priors, _CORNERS)]}
    expected = (priors, -1, _CORNERS) if o.static("axis", 0) else (-1, priors, _CORNERS)
    return {"OutputBox": [same_shape([targets, expected])]}


def _counts(o: Operands, slot: str) -> Shape:
    """The shape of an input with a count for each image. Paddle declares none for that of generate_proposals."""
    return (o.shape(slot) if o.op.input(slot) else ()) or (-1,)


def _suppression_shapes(o: Operands) -> Shapes:
    """A row for each box that is kept: its class, its score and its corners."""
    boxes, scores = o.shape("BBoxes"), o.shape("Scores")
    if len(scores) == 3:
        same_size(boxes[1], scores[2])
        counts: Shape = (same_size(boxes[0], scores[0]),)
    else:  # the boxes of all images lie in one list
        same_shape([boxes[:2], scores])
        counts = _counts(o, "RoisNum")
    width = boxes[2] + 2 if boxes[2] > 0 else -1
    return {"Out": [(-1, width)], "Index": [(-1, 1)], "NmsRoisNum": [counts], "RoisNum": [counts]}


def _proposal_shapes(o: Operands) -> Shapes:
    batch, *places = o.shape("Scores")
    same_size(product(o.shape("Anchors")), product([*places, _CORNERS]))
    return {"RpnRois": [(-1, _CORNERS)], "RpnRoiProbs": [(-1, 1)], "RpnRoisNum": [(batch,)]}


def _distributed_shapes(o: Operands) -> Shapes:
    levels = len(o.names("MultiFpnRois"))
    return {
        "MultiFpnRois": [(-1, _CORNERS)] * levels,
        "RestoreIndex": [(o.shape("FpnRois")[0], 1)],
        "MultiLevelRoIsNum": [_counts(o, "RoisNum")] * levels,
    }


def _collected_shapes(o: Operands) -> Shapes:
    return {"FpnRois": [(-1, _CORNERS)], "RoisNum": [_counts(o, "MultiLevelRoIsNum")]}


def _region_shapes(o: Operands) -> Shapes:
    channels = o.static("output_channels", o.shape("X")[1])
    shape = (o.shape("ROIs")[0], channels, o.static("pooled_height", 1), o.static("pooled_width", 1))
    return {"Out": [shape], "Argmax": [shape]}


def _deformable_shapes(o: Operands) -> Shapes:
    (result,) = convolution_shapes(o)["Output"]
    batch, _, *space = o.shape("Offset")
    return {"Output": [same_shape([result, (batch, -1, *space)])]}


def _sampled_shapes(o: Operands) -> Shapes:
    (batch, channels, *_), (grids, *space, _) = o.shape("X"), o.shape("Grid")
    return {"Output": [(same_size(batch, grids), channels, *space)]}


def _affine_grid_shapes(o: Operands) -> Shapes:
    batch, coordinates, _ = o.shape("Theta")
    return {"Output": [(batch, *or_open(given_sizes(o, "output_shape", "OutputShape"))[2:], coordinates)]}


ROWS = {
    "prior_box": pure(shapes=_prior_box_shapes),
    "density_prior_box": pure(shapes=_density_prior_box_shapes),
    "anchor_generator": pure(shapes=_anchor_generator_shapes),
    "meshgrid": moving(shapes=_meshgrid_shapes),
    "yolo_box": pure(shapes=_yolo_box_shapes),
    "box_coder": pure(shapes=_box_coder_shapes),
    "box_clip": pure(shapes=like("Input", "Output")),
    "iou_similarity": pure(shapes=lambda o: {"Out": [(o.shape("X")[0], o.shape("Y")[0])]}),
    "matrix_nms multiclass_nms multiclass_nms2 multiclass_nms3": pure(shapes=_suppression_shapes),
    "nms": pure(shapes=lambda o: {"KeepBoxesIdxs": [(-1,)]}),
    "generate_proposals generate_proposals_v2": pure(shapes=_proposal_shapes),
    "distribute_fpn_proposals": pure(shapes=_distributed_shapes),
    "collect_fpn_proposals": pure(shapes=_collected_shapes),
    "psroi_pool roi_align roi_pool": pure(shapes=_region_shapes),
    "deformable_conv deformable_conv_v1": pure(shapes=_deformable_shapes, flops=filter_flops("Output")),
    "grid_sampler": pure(shapes=_sampled_shapes),
    "affine_grid": pure(shapes=_affine_grid_shapes),
    "affine_channel": pure(shapes=like("X")),
}
