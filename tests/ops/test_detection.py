"""The shapes of detection ops, against what Paddle makes when it runs them."""

import numpy as np
import paddle
import pytest

import meshpass
from meshpass import ops
from meshpass.ops import detection, table
from support.commands import refusal, rewrite, run
from support.models import detectors
from support.op_runner import Case, Draw
from support.op_runner import run as run_ops

MAP, IMAGE = (2, 4, 3, 5), (2, 3, 24, 40)
COUNTS = np.array([4, 2], "int32")
PAIR = "Boxes Variances"


def boxes(*shape):
    corners = np.random.default_rng(0).uniform(0, 20, (*shape, 2, 2)).cumsum(-2)
    return corners.reshape(*shape, 4).astype("float32")


def case(op_type, inputs, outputs="Out", **attrs):
    return Case(op_type, inputs, outputs, gradient=False, **attrs)


NMS = {"score_threshold": 0.2, "nms_top_k": 5, "keep_top_k": 4, "background_label": -1}
SCORED = {"BBoxes": boxes(2, 6), "Scores": (2, 3, 6)}
PROPOSING = {"Scores": (2, 2, 3, 5), "BboxDeltas": (2, 8, 3, 5), "Anchors": boxes(3, 5, 2), "Variances": (3, 5, 2, 4)}
PROPOSALS = "RpnRois RpnRoiProbs RpnRoisNum"
KEEPING = {"pre_nms_topN": 20, "post_nms_topN": 7, "nms_thresh": 0.7, "min_size": 0.1, "eta": 1.0}
REGIONS, POOLED = {"X": (2, 12, 3, 5), "ROIs": boxes(6), "RoisNum": COUNTS}, {"pooled_height": 2, "pooled_width": 3}
PRIORS, VARIANCES = {"Input": MAP, "Image": IMAGE}, {"variances": [0.1] * 4}
YOLO = {"anchors": [4, 4, 8, 6], "class_num": 3}
SIZES = Draw((2, 2), 20, 40, "int32")
DEFORMING = {"Input": (2, 4, 6, 8), "Offset": (2, 18, 3, 4), "Filter": (5, 4, 3, 3)}
WINDOW = {"strides": [2, 2], "paddings": [1, 1], "dilations": [1, 1], "groups": 1, "deformable_groups": 1}

CASES = [
    case("prior_box", PRIORS, PAIR, min_sizes=[2.0, 4.0], aspect_ratios=[1.0, 2.0, 0.5, 3.0], flip=True, **VARIANCES),
    case("prior_box", PRIORS, PAIR, min_sizes=[2.0], max_sizes=[5.0], aspect_ratios=[2.0], flip=False, **VARIANCES),
    *(
        case(
            "density_prior_box",
            PRIORS,
            PAIR,
            densities=[2, 1],
            fixed_sizes=[4.0, 8.0],
            fixed_ratios=[1.0, 2.0],
            flatten_to_2d=flat,
            **VARIANCES,
        )
        for flat in (False, True)
    ),
    case(
        "anchor_generator",
        {"Input": MAP},
        "Anchors Variances",
        anchor_sizes=[4.0, 8.0],
        aspect_ratios=[0.5, 1.0, 2.0],
        stride=[8.0, 8.0],
        **VARIANCES,
    ),
    case("meshgrid", {"X": [(3,), (), (5,)]}, "Out*3"),
    case("yolo_box", {"X": (2, 16, 3, 5), "ImgSize": SIZES}, "Boxes Scores", **YOLO),
    case("yolo_box", {"X": (2, 18, 3, 5), "ImgSize": SIZES}, "Boxes Scores", iou_aware=True, **YOLO),
    case("box_coder", {"PriorBox": boxes(6), "TargetBox": boxes(5)}, "OutputBox"),
    *(
        case(
            "box_coder", {"PriorBox": boxes(6), "TargetBox": size}, "OutputBox", code_type="decode_center_size", axis=i
        )
        for i, size in enumerate([(2, 6, 4), (6, 2, 4)])
    ),
    case("iou_similarity", {"X": boxes(6), "Y": boxes(5)}),
    case("multiclass_nms", SCORED, **NMS),
    case("multiclass_nms2", SCORED, "Out Index", **NMS | {"keep_top_k": -1}),
    case("multiclass_nms3", SCORED, "Out Index NmsRoisNum", **NMS),
    case("multiclass_nms3", SCORED, "Out Index NmsRoisNum", **NMS | {"score_threshold": 2.0}),
    case(
        "multiclass_nms3", {"BBoxes": boxes(6, 3), "Scores": (6, 3), "RoisNum": COUNTS}, "Out Index NmsRoisNum", **NMS
    ),
    case("matrix_nms", SCORED, "Out Index RoisNum", post_threshold=0.0, **NMS),
    case("nms", {"Boxes": boxes(6)}, "KeepBoxesIdxs", iou_threshold=0.1),
    case("generate_proposals", PROPOSING | {"ImInfo": np.float32([[24, 40, 1]] * 2)}, PROPOSALS, **KEEPING),
    case("generate_proposals_v2", PROPOSING | {"ImShape": np.float32([[24, 40]] * 2)}, PROPOSALS, **KEEPING),
    case(
        "distribute_fpn_proposals",
        {"FpnRois": boxes(6), "RoisNum": COUNTS},
        "MultiFpnRois*2 RestoreIndex MultiLevelRoIsNum*2",
        min_level=2,
        max_level=3,
        refer_level=3,
        refer_scale=10,
    ),
    case(
        "collect_fpn_proposals",
        {"MultiLevelRois": [boxes(6)] * 2, "MultiLevelScores": [(6, 1)] * 2, "MultiLevelRoIsNum": [COUNTS] * 2},
        "FpnRois RoisNum",
        post_nms_topN=5,
    ),
    case("roi_align", REGIONS, **POOLED),
    case("roi_pool", REGIONS, "Out Argmax", **POOLED),
    case("psroi_pool", REGIONS, output_channels=2, **POOLED),
    case("deformable_conv", DEFORMING | {"Mask": (2, 9, 3, 4)}, "Output", im2col_step=1, **WINDOW),
    case("deformable_conv_v1", DEFORMING, "Output", im2col_step=1, **WINDOW),
    case("grid_sampler", {"X": MAP, "Grid": (2, 6, 7, 2)}, "Output"),
    case("grid_sampler", {"X": (*MAP, 2), "Grid": (2, 6, 7, 8, 3)}, "Output"),
    case("affine_grid", {"Theta": (2, 2, 3)}, "Output", output_shape=[2, 3, 5, 6]),
    case("affine_channel", {"X": MAP, "Scale": (4,), "Bias": (4,)}, data_layout="NCHW"),
]
# The results whose number of rows depends on the data.
KEPT = {"KeepBoxesIdxs", "RpnRois", "RpnRoiProbs", "MultiFpnRois", "FpnRois", "Index"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.type)
def test_the_shapes_are_paddles(case):
    program, values = case.build()
    (op,) = program.ops
    real = run_ops([op], values, {name: program.vars[name].shape for name in op.writes})
    found, bounds = ops.output_shapes(op, program.vars), ops.largest_shapes(op, program.vars) or {}
    opened = {name: var.replace(shape=(-1,) * len(var.shape)) for name, var in program.vars.items()}
    vague = ops.output_shapes(op, opened | {n: program.vars[n] for n in op.inputs.get("Filter", ())})
    for slot, names in op.outputs.items():
        for i, shape in enumerate(real[name].shape for name in names):
            is_kept = slot in KEPT or (slot == "Out" and "BBoxes" in op.inputs)
            assert found[slot][i] == ((-1, *shape[1:]) if is_kept else shape), slot
            assert ops.shapes_agree(vague[slot][i], shape) and min(vague[slot][i]) >= -1, slot
            assert slot not in bounds or shape[0] <= bounds[slot][i][0], slot


def test_every_row_has_a_case():
    """box_clip runs only on a tensor with LoD, which these cases cannot give."""
    assert table.by_type(detection.ROWS).keys() == {case.type for case in CASES} | {"box_clip"}


@pytest.mark.parametrize("builder", detectors.BUILDERS)
def test_set_shape_leaves_open_only_the_rows_that_the_data_decides(model, builder):
    run("check", model(builder))
    job = rewrite(model(builder), "-p", "set-shape:shape=2+3+48+80")
    run("check", job)
    main = meshpass.load(job).main
    undeclared = {op.output("RpnRoisNum") for op in main.ops}  # Paddle gives it no dimensions, and set-shape adds none
    names = [name for op in main.ops for name in ops.values_written(op) if name not in undeclared]
    with paddle.static.scope_guard(paddle.static.Scope()):
        executor = paddle.static.Executor(paddle.CPUPlace())
        load = paddle.static.Program.parse_from_string
        executor.run(load((job / "startup.pdmodel").read_bytes()))
        feed = {"image": np.random.default_rng(0).normal(size=(2, 3, 48, 80)).astype("float32")}
        real = executor.run(load((job / "main.pdmodel").read_bytes()), feed, names, return_numpy=False)
    chosen = next((i for i, op in enumerate(main.ops) if op.type in ("matrix_nms", "generate_proposals_v2")), None)
    varying = set() if chosen is None else {name for op in main.ops[chosen:] for name in op.writes}
    for name, tensor in zip(names, real):
        declared, shape = main.vars[name].shape, tuple(tensor.shape())
        assert declared == shape or (name in varying and declared == (-1, *shape[1:])), name


def test_anchors_that_were_stored_for_another_size_are_refused(model):
    def stored_anchors():
        offsets = paddle.nn.Conv2D(3, 4, 8, 8)(paddle.static.data("image", [-1, 3, 16, 16])).flatten(2)
        priors = paddle.ones([4, 4])
        paddle.vision.ops.box_coder(priors, [0.1] * 4, offsets.transpose([0, 2, 1]), "decode_center_size")

    assert "box_coder (writes" in refusal("apply", model(stored_anchors), "-p", "set-shape:shape=1+3+32+32")
