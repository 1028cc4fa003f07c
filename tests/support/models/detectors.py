"""Small detectors of the usual families, for images of any size. Each builder takes one feed, `image`."""

import paddle
from paddle import nn
from paddle.vision import ops

CLASSES = 3


def _start():
    """The image, the size of each one, and feature maps at strides 8 and 16."""
    image = paddle.static.data("image", [-1, 3, -1, -1])
    sizes = paddle.tile(paddle.shape(image)[2:].unsqueeze(0), [paddle.shape(image)[0], 1])
    fine = nn.Conv2D(3, 4, 8, 8)(image)
    return image, sizes, [fine, _head(fine, 4, 2)]


def _head(features, channels, stride=1):
    return nn.Conv2D(4, channels, 3, stride, 1)(features)


def _rows(features, width):
    return features.transpose([0, 2, 3, 1]).reshape([0, -1, width])


def yolo():
    _, sizes, maps = _start()
    deformed = [ops.DeformConv2D(4, 16, 3, 1, 1)(each, _head(each, 18), _head(each, 9)) for each in maps]
    decoded = [ops.yolo_box(x, sizes, [8, 8, 20, 16], CLASSES, 0.01, stride) for x, stride in zip(deformed, (8, 16))]
    boxes, scores = (paddle.concat(each, 1) for each in zip(*decoded))
    ops.matrix_nms(boxes, scores.transpose([0, 2, 1]), 0.01, 0.01, 50, 10)


def ssd():
    image, _, maps = _start()
    anchors = [ops.prior_box(each, image, [8.0], [16.0], [2.0], flip=True) for each in maps]
    priors, variances = (paddle.concat([part.reshape([-1, 4]) for part in each]) for each in zip(*anchors))
    offsets, scores = (paddle.concat([_rows(_head(each, 4 * n), n) for each in maps], 1) for n in (4, CLASSES))
    boxes = ops.box_coder(priors, variances, offsets, "decode_center_size")
    ops.matrix_nms(boxes, nn.functional.softmax(scores).transpose([0, 2, 1]), 0.01, 0.01, 50, 10)


def _grid(features):
    steps = [paddle.arange(size).astype("float32") + 0.5 for size in paddle.shape(features)[2:].unbind()]
    return paddle.stack(paddle.meshgrid(*steps), -1)


def anchor_free():
    """It picks the best points, and samples the features there, as DETR's descendants do."""
    _, _, maps = _start()
    points = paddle.concat([_grid(each).reshape([-1, 2]) for each in maps])
    scores = paddle.concat([_rows(_head(each, 1), 1) for each in maps], 1).squeeze(-1)
    best = paddle.gather_nd(points, scores.topk(5)[1].unsqueeze(-1))
    sampled = nn.functional.grid_sample(maps[0], best.unsqueeze(2).tanh())
    nn.Linear(4, CLASSES)(sampled.squeeze(-1).transpose([0, 2, 1]))


def two_stage():
    _, sizes, maps = _start()
    corners = _grid(maps[0]).unsqueeze(2) * 8
    anchors = paddle.concat([corners - 8, corners + 8], -1)
    scores, deltas = nn.functional.sigmoid(_head(maps[0], 1)), _head(maps[0], 4) * 0.1
    rois, _, counts = ops.generate_proposals(
        scores, deltas, sizes.astype("float32"), anchors, paddle.ones_like(anchors), 50, 8, return_rois_num=True
    )
    levels, order, level_counts = ops.distribute_fpn_proposals(rois, 3, 4, 4, 15, rois_num=counts)
    pooled = [ops.roi_align(*each, 2, 1 / 8) for each in zip(maps, levels, level_counts)]
    nn.Linear(16, CLASSES)(paddle.gather(paddle.concat(pooled), order.squeeze(-1)).flatten(1))


BUILDERS = [yolo, ssd, anchor_free, two_stage]
