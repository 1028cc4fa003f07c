"""Forms of the ops of Paddle's layers."""

from dataclasses import replace

import numpy as np

from meshpass.ir import Block, DType, Program
from meshpass.simulate.kernels import convolution, images, indexing, losses, norms, pooling, resizing, slicing
from support import op_cases
from support.op_runner import Case, Draw


class Declared(Case):
    """An op whose outputs keep the dtypes given here, since Paddle infers others than its kernel writes."""

    def build(self):
        program, values = super().build()
        (block,) = program.blocks
        variables = dict(block.vars)
        for slot, dtype in (entry.split(":") for entry in self.outputs.split() if ":" in entry):
            name = block.ops[0].output(slot)
            variables[name] = replace(variables[name], dtype=DType[dtype.upper()])
        return Program((Block(0, -1, variables, block.ops),)), values


def signed(*shape):
    return Draw(shape, -1, 1)


def ids(shape, count, low=0):
    return Draw(shape, low, count, "int64")


def ints(*values):
    return np.array(values, "int32")


X, IMAGE, IMAGE_LAST, VOLUME = signed(3, 4, 5), signed(2, 4, 7, 6), signed(2, 7, 6, 4), signed(2, 2, 4, 5, 3)
NHWC, NDHWC = {"data_format": "NHWC"}, {"data_format": "NDHWC"}


def conv(op_type, image, *filter_shape, **attrs):
    return Case(op_type, {"Input": image, "Filter": Draw(filter_shape, -0.2, 0.2)}, "Output", **attrs)


CONVOLUTIONS = [
    conv("conv2d", IMAGE, 6, 2, 3, 2, groups=2, strides=[2, 3], dilations=[2, 1], paddings=[2, 1]),
    conv("conv2d", IMAGE, 3, 4, 1, 1, strides=[2, 2]),
    conv("conv2d", IMAGE, 3, 4, 3, 3, paddings=[2, 2], padding_algorithm="VALID"),
    conv("conv2d", IMAGE_LAST, 3, 4, 2, 3, strides=[1, 2], dilations=[2, 2], padding_algorithm="SAME", **NHWC),
    conv("depthwise_conv2d", IMAGE_LAST, 8, 1, 3, 3, groups=4, strides=[2, 1], paddings=[1, 0, 0, 2], **NHWC),
    conv("conv3d", VOLUME, 4, 1, 2, 3, 2, groups=2, strides=[2, 1, 1], paddings=[1, 0, 1], dilations=[1, 2, 1]),
    conv("conv3d", VOLUME, 2, 3, 2, 2, 2, paddings=[1, 0, 0, 1, 2, 0], **NDHWC),
    conv("conv2d_transpose", IMAGE, 4, 3, 3, 2, groups=2, strides=[2, 3], dilations=[2, 1], paddings=[1, 0, 2, 1]),
    conv("conv2d_transpose", IMAGE, 4, 2, 3, 3, strides=[2, 3], paddings=[1, 0], output_padding=[1, 2]),
    conv("conv2d_transpose", IMAGE_LAST, 4, 2, 3, 3, strides=[2, 2], output_size=[16, 13], **NHWC),
    conv("conv2d_transpose", IMAGE, 4, 2, 3, 3, strides=[2, 2], padding_algorithm="SAME"),
    conv("conv3d_transpose", VOLUME, 2, 2, 2, 2, 2, strides=[2, 1, 2], paddings=[1, 0, 0]),
]

TIED = np.random.default_rng(0).integers(-2, 1, IMAGE.shape).astype("float32")
WINDOWS = [
    {"ksize": [3, 2], "strides": [2, 1], "paddings": [1, 1]},
    {"ksize": [3, 3], "strides": [3, 2], "paddings": [1, 1], "ceil_mode": True, "exclusive": False},
    {"ksize": [2, 3], "strides": [2, 2], "ceil_mode": True, "exclusive": False},
    {"ksize": [3, 3], "strides": [1, 2], "paddings": [0, 2, 1, 0], "exclusive": False},
    {"ksize": [2, 3], "strides": [2, 2], "padding_algorithm": "SAME"},
    {"ksize": [2, 2], "paddings": [1, 1], "padding_algorithm": "VALID"},
    {"ksize": [2, 2], "paddings": [1, 1], "global_pooling": True},
]
POOLING = [
    *(Case("pool2d", {"X": IMAGE}, pooling_type=kind, **attrs) for kind in ("max", "avg") for attrs in WINDOWS),
    *(Case("pool2d", {"X": IMAGE_LAST}, pooling_type=kind, **WINDOWS[0], **NHWC) for kind in ("max", "avg")),
    Case("pool2d", {"X": TIED}, pooling_type="max", **WINDOWS[0]),
    Case("pool2d", {"X": IMAGE}, pooling_type="avg", ksize=[3, 4], adaptive=True),
    Case("pool3d", {"X": VOLUME}, pooling_type="max", ksize=[2, 3, 2], strides=[1, 2, 1], paddings=[1, 1, 0]),
    Case("pool3d", {"X": VOLUME}, pooling_type="avg", ksize=[2, 3, 2], adaptive=True, **NDHWC),
    Case("max_pool2d_with_index", {"X": TIED}, "Out Mask", **WINDOWS[0]),
    Case("max_pool2d_with_index", {"X": IMAGE}, "Out Mask", ksize=[3, 4], adaptive=True),
    Case("max_pool2d_with_index", {"X": IMAGE}, "Out Mask", ksize=[1, 1], global_pooling=True),
]


def resize(method, version="_v2", image=IMAGE, inputs=None, **attrs):
    return Case(f"{method}_interp{version}", {"X": image} | (inputs or {}), interp_method=method, **attrs)


LOOSE = {"align_corners": False}
RESIZING = [
    *(
        case
        for method in ("nearest", "bilinear", "bicubic")
        for case in (
            resize(method, out_h=4, out_w=13, align_mode=0, **LOOSE),
            resize(method, scale=[1.5, 0.6], **LOOSE),
            resize(method, image=IMAGE_LAST, out_h=1, out_w=11, data_layout="NHWC"),
            resize(method, out_h=1, out_w=6, align_mode=0, **LOOSE),
            resize(method, scale=[1.1, 1.1], align_mode=0, **LOOSE),
        )
    ),
    resize("nearest", "", scale=1.5, **LOOSE),
    resize("bilinear", "", scale=1.5, align_mode=0, **LOOSE),
    resize("bilinear", inputs={"OutSize": ints(9, 4)}, **LOOSE),
    resize("bilinear", inputs={"SizeTensor": [ints(9), ints(4)]}, **LOOSE),
    resize("nearest", inputs={"Scale": np.array([1.5], "float32")}, **LOOSE),
    resize("nearest", image=VOLUME, scale=[2.0, 1.5, 2.0], **LOOSE),
    resize("linear", image=X, scale=[1.7], align_mode=0, **LOOSE),
    resize("trilinear", image=VOLUME, out_d=6, out_h=3, out_w=5, align_mode=0, **LOOSE),
]

PIXELS = [
    *(Case("pad3d", {"X": VOLUME}, paddings=[1, 2, 2, 0, 0, 1], mode=mode) for mode in ("replicate", "circular")),
    Case("pad3d", {"X": VOLUME}, paddings=[1, 2, 2, 0, 0, 1], value=1.5, **NDHWC),
    Case("pad3d", {"X": VOLUME, "Paddings": ints(0, 1, 1, 2, 1, 0)}, paddings=[0] * 6),
    Case("pixel_shuffle", {"X": signed(2, 3, 2, 8)}, upscale_factor=2, **NHWC),
    Case("channel_shuffle", {"X": IMAGE_LAST}, groups=2, **NHWC),
    Case("channel_shuffle", {"X": signed(2, 6, 2, 2)}, groups=2),
]

AFFINE = {"Scale": signed(4), "Bias": signed(4)}


def batch_norm(x, **attrs):
    given = {"X": x, "Mean": signed(4), "Variance": (4,)} | AFFINE
    return Case(
        "batch_norm", given, "Y MeanOut=Mean VarianceOut=Variance SavedMean SavedVariance ReserveSpace", **attrs
    )


NORMS = [
    *(Case(op_type, {"X": Draw((3, 5), -20, 20)}) for op_type in ("softmax", "log_softmax")),
    Case("layer_norm", {"X": X, "Scale": signed(20)}, "Y Mean Variance", epsilon=1e-3),
    Case("layer_norm", {"X": X, "Bias": signed(5)}, "Y Mean Variance", begin_norm_axis=2),
    batch_norm(signed(6, 4), momentum=0.6, epsilon=1e-3),
    batch_norm(signed(1, 4)),
    batch_norm(IMAGE, is_test=True, trainable_statistics=True),
    Case("group_norm", {"X": IMAGE_LAST} | AFFINE, "Y Mean Variance", groups=2, data_layout="NHWC", epsilon=0.1),
    Case("group_norm", {"X": X, "Scale": signed(4)}, "Y Mean Variance", groups=1),
    Case("group_norm", {"X": X}, "Y Mean Variance", groups=2, gradient=False),  # Paddle 2.6's is wrong on a CPU
    Case("instance_norm", {"X": X}, "Y SavedMean SavedVariance", epsilon=0.1),
    Case("norm", {"X": X}, "Out Norm", axis=-1, epsilon=0.1),
    *(Case("clip_by_norm", {"X": X}, max_norm=most) for most in (0.5, 50.0)),
]

INDEXING = [
    Case("lookup_table", {"Ids": ids((9, 1), 4), "W": (4, 3)}, padding_idx=2),
    Case("lookup_table_v2", {"Ids": Draw((9,), 0, 4, "int32"), "W": (4, 3)}, padding_idx=0),
    Case("c_embedding", {"Ids": ids((5, 4), 12), "W": (4, 3)}, start_index=4),
    Case("gather", {"X": X, "Index": ids((7,), 3)}),
    Case("gather", {"X": X, "Index": ids((), 3)}),
    Case("gather", {"X": signed(1, 4, 5), "Index": ids((7,), 4), "Axis": ints(1)}),
    Case("gather_nd", {"X": X, "Index": ids((7, 3), 3)}),
    Case("gather_nd", {"X": X, "Index": ids((2,), 3)}),
    Case("index_select", {"X": X, "Index": ids((7,), 4)}, dim=-2),
    Case("take_along_axis", {"Input": X, "Index": ids((3, 6, 5), 4)}, "Result", Axis=1),
    Case("repeat_interleave", {"X": X, "RepeatsTensor": ints(2, 0, 1, 3)}, dim=1),
    Case("masked_select", {"X": X, "Mask": Draw(X.shape, 0, 2, "bool")}, "Y"),
    Case("where_index", {"Condition": Draw(X.shape, 0, 2, "bool")}),
    Case("where_index", {"Condition": np.float32([0, 2, 0, -1])}),
    Case("one_hot_v2", {"X": ids((5,), 3), "depth_tensor": ints(4)}),
    Case("top_k_v2", {"X": X}, "Out Indices", k=3, axis=1, largest=False),
    Declared("top_k", {"X": X}, "Out Indices:int64", k=2),
    Case("top_k_v2", {"X": X, "K": ints(2)}, "Out Indices"),
    Case("argsort", {"X": X}, "Out Indices", axis=0, descending=True),
]

SLICING = [
    Case("slice", {"Input": X}, axes=[0, 2], starts=[-9, -3], ends=[2, 2**31 - 1]),
    Case("slice", {"Input": X}, axes=[0, 1, 2], starts=[0, 1, 2], ends=[1, 2, 3], decrease_axis=[0, 1, 2]),
    Case("slice", {"Input": X}, axes=[1], starts=[-1], ends=[0], decrease_axis=[1], infer_flags=[-1]),
    Case("slice", {"Input": X, "StartsTensor": ints(1), "EndsTensorList": ints(3)}, axes=[1], infer_flags=[-1]),
    *(
        Case("strided_slice", {"Input": X}, axes=[2], starts=[start], ends=[end], strides=[stride], infer_flags=[1])
        for start, end, stride in [(-4, -1, 2), (2**31 - 1, -1, -1), (3, 0, -2), (-1, -4, -1)]
    ),
    *(
        Case("scatter", {"X": (4, 2), "Ids": ints(2, 0, 2), "Updates": (3, 2)}, overwrite=overwrite)
        for overwrite in (True, False)
    ),
    Case("set_value", {"Input": X, "ValueTensor": (2, 1)}, axes=[1], starts=[1], ends=[9], steps=[2]),
]

PROBABILITIES, LABELS = (6, 4), np.array([[1], [3], [0], [1], [2], [3]])
PADDED_LABELS = np.where(LABELS == 3, -100, LABELS)
FLAGS = np.array([[0, 1, -1], [1, 1, 0]], "float32")


def softmax_loss(logits, label, **attrs):
    return Case("softmax_with_cross_entropy", {"Logits": logits, "Label": label}, "Softmax Loss", **attrs)


LOSSES = [
    softmax_loss(signed(6, 4), PADDED_LABELS),
    softmax_loss(X, ids((3, 1, 5), 4), axis=1, ignore_index=2),
    softmax_loss(X, X.shape, soft_label=True),
    softmax_loss(PROBABILITIES, LABELS, use_softmax=False, ignore_index=1),
    softmax_loss(PROBABILITIES, PROBABILITIES, use_softmax=False, soft_label=True),
    Case("cross_entropy", {"X": PROBABILITIES, "Label": PADDED_LABELS}, "Y"),
    Case("cross_entropy", {"X": PROBABILITIES, "Label": LABELS[:, 0]}, "Y", ignore_index=1),
    Case("cross_entropy", {"X": PROBABILITIES, "Label": PROBABILITIES}, "Y", soft_label=True),
    Case("cross_entropy2", {"X": PROBABILITIES, "Label": LABELS}, "Y XShape MatchX", ignore_index=1),
    Case("nll_loss", {"X": signed(6, 4), "Label": PADDED_LABELS[:, 0]}, "Out Total_weight"),
    Case("nll_loss", {"X": signed(6, 4), "Label": LABELS[:, 0], "Weight": (4,)}, "Out Total_weight", ignore_index=1),
    # Reduced over images, it can hang Paddle 2.6 on a CPU.
    Case("nll_loss", {"X": IMAGE, "Label": ids((2, 7, 6), 4), "Weight": (4,)}, "Out Total_weight", reduction="none"),
    Case("sigmoid_cross_entropy_with_logits", {"X": signed(2, 3), "Label": FLAGS}, ignore_index=-1, normalize=True),
    Case("sigmoid_cross_entropy_with_logits", {"X": Draw((2, 3), -30, 30), "Label": (2, 3)}),
    Case("bce_loss", {"X": np.array([0, 1, 0, 1, 0.5], "float32"), "Label": np.array([0, 0, 1, 1, 1], "float32")}),
    Case("huber_loss", {"X": X, "Y": X}, "Out Residual", delta=0.7),
    *(Case("kldiv_loss", {"X": X, "Target": X}, "Loss", reduction=how) for how in ("mean", "batchmean", "none")),
    Case("label_smooth", {"X": PROBABILITIES, "PriorDist": (1, 4)}, epsilon=0.2),
    Declared(
        "accuracy", {"Out": (6, 2), "Indices": ids((6, 2), 4), "Label": LABELS}, "Accuracy Correct:int32 Total:int32"
    ),
]

LSTM = Case(
    "rnn",
    {"Input": X, "PreState": [signed(1, 4, 2)] * 2, "WeightList": [signed(8, 5), signed(8, 2), signed(8), signed(8)]},
    "Out State*2 Reserve DropoutState:uint8",
    mode="LSTM",
    input_size=5,
    hidden_size=2,
)

FAMILIES = convolution, images, indexing, losses, norms, pooling, resizing, slicing
TYPES = {op_type for family in FAMILIES for key in family.KERNELS for op_type in key.split()}


def has_an_oracle(case):
    """Paddle misdeclares the indices of top_k, leaves frozen statistics unwritten, and errs in an inner gather."""
    inner_gather = case.type == "gather" and case.attrs.get("axis")
    return not (case.type == "top_k" or case.attrs.get("use_global_stats") or inner_gather)


OF_THE_TABLE = [case for case in op_cases.CASES if case.type in TYPES and has_an_oracle(case)]
PLAIN = OF_THE_TABLE + CONVOLUTIONS + POOLING + RESIZING + PIXELS + NORMS + INDEXING + SLICING + LOSSES
CASES = [*PLAIN, LSTM]
