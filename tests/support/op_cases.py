"""Forms of every op that has factors. Sizes are even, so that each dimension can be halved."""

from support.op_runner import Case, Draw

X = (-1, 4, 6)
IMAGE, IMAGE_LAST, VOLUME = (-1, 4, 6, 6), (-1, 6, 6, 4), (-1, 2, 4, 4, 4)
SIGNED, ONE = Draw(X, -2, 2), (1,)


def ids(shape, count):
    return Draw(shape, 0, count, "int64")


def flags(shape):
    return Draw(shape, 0, 2, "bool")


def each(op_types, inputs, outputs="Out", **attrs):
    return [Case(op_type, inputs, outputs, **attrs) for op_type in op_types.split()]


ELEMENTWISE = [
    *each(
        "abs asinh assign atan brelu ceil celu cos cosh elu erf exp expm1 floor gelu hard_shrink hard_sigmoid "
        "hard_swish isfinite_v2 isinf_v2 isnan_v2 leaky_relu logsigmoid mish relu relu6 round selu sigmoid sign silu "
        "sin sinh softplus softshrink softsign square stanh swish tanh tanh_shrink thresholded_relu fill_any_like "
        "fill_zeros_like",
        {"X": SIGNED},
    ),
    *each("acos asin atanh digamma erfinv lgamma log log10 log1p log2 logit reciprocal rsqrt sqrt tan", {"X": X}),
    Case("acosh", {"X": Draw(X, 2, 3)}),
    Case("pow", {"X": X}, factor=3.0),
    Case("scale", {"X": X}, scale=2.0, bias=1.0),
    Case("clip", {"X": X}, min=0.3, max=0.6),
    Case("cast", {"X": X}, in_dtype=5, out_dtype=5),
    *each("bitwise_not logical_not", {"X": flags(X)}),
    Case("dropout", {"X": X}, "Out Mask"),
    Case("rrelu", {"X": SIGNED}, "Out Noise"),
    Case("prelu", {"X": SIGNED, "Alpha": ONE}),
    Case("prelu", {"X": SIGNED, "Alpha": (4,)}, mode="channel"),
    Case("prelu", {"X": SIGNED, "Alpha": (6,)}, mode="channel", data_format="NHWC"),
    Case("prelu", {"X": SIGNED, "Alpha": (1, 4, 6)}, mode="element"),
    *each(
        "elementwise_add elementwise_div elementwise_fmax elementwise_fmin elementwise_max elementwise_min "
        "elementwise_mod elementwise_mul elementwise_pow elementwise_sub equal grad_add greater_equal greater_than "
        "less_equal less_than not_equal",
        {"X": X, "Y": (4, 1)},
    ),
    Case("elementwise_floordiv", {"X": ids(X, 9), "Y": Draw((6,), 1, 4, "int64")}),
    Case("elementwise_add", {"X": X, "Y": (4,)}, axis=1),
    Case("elementwise_mul", {"X": (4,), "Y": X}, axis=1),
    Case("elementwise_mul", {"X": (-1, 1, 6), "Y": (4, 1)}),
    Case("elementwise_mul", {"X": X, "Y": ()}),
    *each("bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor", {"X": flags(X), "Y": flags((6,))}),
    Case("where", {"Condition": flags(X), "X": X, "Y": X}),
    Case("sum", {"X": [X, X, X]}),
]

LINEAR = [
    *each("matmul matmul_v2", {"X": X, "Y": (6, 2)}),
    *each("bmm matmul matmul_v2", {"X": X, "Y": (-1, 6, 2)}),
    Case("matmul", {"X": (6, 4), "Y": (2, 6)}, transpose_X=True, transpose_Y=True, alpha=0.5),
    Case("matmul_v2", {"X": (-1, 2, 6, 4), "Y": (-1, 2, 8, 6)}, trans_x=True, trans_y=True),
    Case("matmul_v2", {"X": (-1, 2, 4, 6), "Y": (2, 6, 8)}, gradient=False),  # Paddle 2.6 fails on it on a CPU
    Case("matmul_v2", {"X": (-1, 1, 4, 6), "Y": (-1, 2, 6, 8)}),
    Case("matmul_v2", {"X": X, "Y": (6,)}),
    Case("matmul_v2", {"X": (4,), "Y": X}),
    Case("matmul_v2", {"X": (4,), "Y": (4,)}),
    Case("mul", {"X": X, "Y": (24, 2)}),
    Case("mul", {"X": X, "Y": (2, 3, 4, 2)}, x_num_col_dims=2, y_num_col_dims=2),
    *(  # The gradient op needs the forward op's workspace, so the tests of tensor-parallel cover it.
        Case("einsum", {"Operands": shapes}, "Out InnerCache*2 XShape*2", gradient=False, equation=equation)
        for equation, shapes in [
            ("bqhd,bkhd->bhqk", [(2, 4, 2, 4), (2, 6, 2, 4)]),
            ("bij,bjk->bik", [(2, 2, 4), (2, 4, 6)]),
        ]
    ),
    Case("addmm", {"Input": (4, 2), "X": (4, 6), "Y": (6, 2)}),
    Case("dot", {"X": (4, 6), "Y": (4, 6)}),
    Case("lookup_table_v2", {"Ids": ids((-1, 2), 8), "W": (8, 6)}),
    Case("lookup_table_v2", {"Ids": ids((-1, 2), 4), "W": (4, 6)}, padding_idx=1),
    Case("lookup_table", {"Ids": ids((-1, 1), 8), "W": (8, 6)}),
    Case("c_embedding", {"Ids": ids((-1, 2), 8), "W": (4, 6)}, start_index=2),
]

RESIZE = {"out_h": 9, "out_w": 8}
IMAGES = [
    Case("conv2d", {"Input": IMAGE, "Filter": (2, 4, 3, 3)}, "Output", strides=[2, 1], paddings=[1, 0, 2, 1]),
    Case("conv2d", {"Input": IMAGE, "Filter": (4, 2, 3, 3)}, "Output", groups=2, dilations=[2, 1]),
    Case("conv2d", {"Input": IMAGE_LAST, "Filter": (2, 4, 3, 3)}, "Output", data_format="NHWC", paddings=[1, 1]),
    Case("conv2d", {"Input": IMAGE, "Filter": (2, 4, 3, 3)}, "Output", strides=[4, 2], padding_algorithm="SAME"),
    Case("depthwise_conv2d", {"Input": IMAGE, "Filter": (4, 1, 3, 3)}, "Output", groups=4),
    Case("conv3d", {"Input": VOLUME, "Filter": (4, 2, 2, 2, 2)}, "Output"),
    Case("conv2d_transpose", {"Input": IMAGE, "Filter": (4, 2, 3, 3)}, "Output", strides=[2, 2], paddings=[1, 0]),
    Case("depthwise_conv2d_transpose", {"Input": IMAGE, "Filter": (4, 1, 3, 3)}, "Output", groups=4),
    Case("conv3d_transpose", {"Input": VOLUME, "Filter": (2, 4, 2, 2, 2)}, "Output"),
    Case("pool2d", {"X": IMAGE}, pooling_type="max", ksize=[3, 3], strides=[2, 2], ceil_mode=True),
    Case("pool2d", {"X": IMAGE_LAST}, pooling_type="avg", ksize=[2, 3], adaptive=True, data_format="NHWC"),
    Case("pool3d", {"X": VOLUME}, pooling_type="avg", ksize=[2, 2, 2], global_pooling=True),
    Case("max_pool2d_with_index", {"X": IMAGE}, "Out Mask", ksize=[2, 2], strides=[2, 2]),
    Case("max_pool3d_with_index", {"X": VOLUME}, "Out Mask", ksize=[2, 2, 2]),
    *each("bilinear_interp bilinear_interp_v2", {"X": IMAGE}, **RESIZE),
    *each("nearest_interp nearest_interp_v2", {"X": IMAGE}, interp_method="nearest", **RESIZE),
    Case("nearest_interp_v2", {"X": IMAGE_LAST}, interp_method="nearest", scale=[2.0, 1.5], data_layout="NHWC"),
    Case("bicubic_interp_v2", {"X": IMAGE}, interp_method="bicubic", **RESIZE),
    Case("linear_interp_v2", {"X": X}, interp_method="linear", out_w=9),
    Case("trilinear_interp_v2", {"X": VOLUME}, interp_method="trilinear", out_d=3, **RESIZE),
    Case("pad3d", {"X": VOLUME}, paddings=[1, 2, 0, 1, 0, 0], mode="reflect"),
    Case("pixel_shuffle", {"X": IMAGE}, upscale_factor=2),
    Case("channel_shuffle", {"X": IMAGE}, groups=2),
    Case("lrn", {"X": IMAGE}, "Out MidOut", n=3, alpha=0.5),
    Case("lrn", {"X": IMAGE_LAST}, "Out MidOut", n=5, alpha=0.3, beta=0.5, k=1.0, data_format="NHWC"),
    Case("maxout", {"X": IMAGE}, groups=2),
    Case("maxout", {"X": IMAGE_LAST}, groups=2, axis=-1),
    Case("maxout", {"X": Draw(IMAGE, 0.5, 0.5)}, groups=4),  # all are equal
]

RESHAPES = [
    (X, [0, 0, 2, 3]),
    (X, [-1, 6]),
    (X, [0, -1]),
    (X, [4, 24]),
    (X, [-1, 2, 2, 1, 6]),
    (X, [0, 6, 4]),
    ((-1, 6), [-1, 2, 6]),
    ((-1, -1, 8), [0, 0, 2, 4]),
    ((-1, -1, 8), [-1, 8]),
    ((2, 4, 4), [8, 0]),
    ((4, 6), [-1, 4, 6]),
    ((1, 4, 6), [2, -1]),
]
LAYOUT = [
    *(Case("reshape2", {"X": x}, "Out XShape", shape=shape) for x, shape in RESHAPES),
    Case("reshape", {"X": X}, shape=[0, 24], gradient=False),
    Case("flatten_contiguous_range", {"X": X}, "Out XShape", start_axis=1, stop_axis=-1),
    Case("flatten_contiguous_range", {"X": (-1, 1, 4, 6)}, "Out XShape", start_axis=1, stop_axis=2),
    Case("flatten2", {"X": X}, "Out XShape", axis=2),
    Case("squeeze2", {"X": (-1, 1, 2, 1)}, "Out XShape", axes=[-3]),
    Case("unsqueeze2", {"X": X}, "Out XShape", axes=[1, -1]),
    Case("transpose2", {"X": X}, "Out XShape", axis=[1, 2, 0]),
    Case("transpose", {"X": X}, axis=[2, 0, 1]),
    Case("concat", {"X": [X, (-1, 2, 6)]}, axis=1),
    Case("split", {"X": X}, "Out*3", axis=2, num=3),
    Case("split", {"X": X}, "Out*2", axis=1, sections=[1, -1]),
    Case("stack", {"X": [X, X]}, "Y", axis=-2),
    Case("unstack", {"X": X}, "Y*4", axis=1, num=4),
    Case("unbind", {"X": X}, "Out*4", axis=1),
    Case("repeat_interleave", {"X": X}, Repeats=3, dim=1),
    Case("expand_v2", {"X": (-1, 1, 6)}, shape=[-1, 4, 6]),
    Case("expand_v2", {"X": (1, 6)}, shape=[2, 4, 6]),
    Case("expand_as_v2", {"X": (1, 6)}, target_shape=[2, 4, 6]),
    Case("tile", {"X": (4, 6)}, repeat_times=[2, 1, 3]),
    Case("expand", {"X": X}, expand_times=[1, 2, 1]),
    Case("pad", {"X": X}, paddings=[0, 0, 2, 0, 0, 0]),
    Case("flip", {"X": X}, axis=[1]),
    Case("roll", {"X": X}, axis=[-1], shifts=[1]),
    Case("tril_triu", {"X": X}),
    Case("slice", {"Input": X}, axes=[2], starts=[1], ends=[-1]),
    Case("slice", {"Input": X}, axes=[1], starts=[2], ends=[3], decrease_axis=[1]),
    Case("strided_slice", {"Input": X}, axes=[2], starts=[0], ends=[9], strides=[2], infer_flags=[1]),
    Case("gather", {"X": X, "Index": ids((6,), 4)}, axis=1),
    Case("gather", {"X": (4, 6), "Index": ids((-1, 1), 4)}),
    Case("index_select", {"X": X, "Index": ids((2,), 6)}, dim=2),
    Case("gather_nd", {"X": (4, 4, 6), "Index": ids((-1, 2, 2), 4)}),
    Case("one_hot_v2", {"X": ids((-1, 2), 4)}, depth=4),
    *each("top_k top_k_v2", {"X": X}, "Out Indices", k=2),
    Case("argsort", {"X": X}, "Out Indices", axis=1),
]

AFFINE = {"Scale": (4,), "Bias": (4,)}
STATISTICS = AFFINE | {"Mean": (4,), "Variance": (4,)}
MOVED = "Y MeanOut=Mean VarianceOut=Variance SavedMean SavedVariance ReserveSpace"
NORMS = [
    *each("log_softmax softmax", {"X": X}, axis=1),
    Case("layer_norm", {"X": X, "Scale": (6,), "Bias": (6,)}, "Y Mean Variance", begin_norm_axis=2),
    Case("layer_norm", {"X": X}, "Y Mean Variance"),
    Case("batch_norm", {"X": IMAGE} | STATISTICS, MOVED),
    Case("batch_norm", {"X": IMAGE_LAST} | STATISTICS, MOVED, data_layout="NHWC"),
    Case("batch_norm", {"X": IMAGE} | STATISTICS, MOVED, use_global_stats=True),
    Case("group_norm", {"X": IMAGE} | AFFINE, "Y Mean Variance", groups=2),
    Case("instance_norm", {"X": IMAGE} | AFFINE, "Y SavedMean SavedVariance"),
    Case("norm", {"X": X}, "Out Norm", axis=1),
]

REDUCTIONS = [
    *each(
        "frobenius_norm reduce_amax reduce_amin reduce_max reduce_mean reduce_min reduce_prod reduce_sum",
        {"X": X},
        dim=[1],
    ),
    *each("reduce_mean reduce_sum", {"X": X}, dim=[0, -1], keep_dim=True),
    *each("reduce_mean reduce_sum", {"X": X}, reduce_all=True),
    *each("reduce_all reduce_any", {"X": flags(X)}, dim=[1]),
    *each("mean squared_l2_norm", {"X": X}),
    Case("cumprod", {"X": X}, dim=1),
    Case("logsumexp", {"X": X}, axis=[1]),
    *each("arg_max arg_min cumsum p_norm", {"X": X}, axis=1),
    Case("softmax_with_cross_entropy", {"Logits": X, "Label": ids((-1, 4, 1), 6)}, "Softmax Loss"),
    Case("softmax_with_cross_entropy", {"Logits": X, "Label": X}, "Softmax Loss", soft_label=True, axis=1),
    Case("cross_entropy", {"X": X, "Label": ids((-1, 4, 1), 6)}, "Y"),
    *each("bce_loss sigmoid_cross_entropy_with_logits", {"X": X, "Label": X}),
    Case("log_loss", {"Predicted": (-1, 1), "Labels": (-1, 1)}, "Loss", epsilon=1e-4),
    Case("huber_loss", {"X": X, "Y": X}, "Out Residual", delta=0.3),
    *(Case("kldiv_loss", {"X": X, "Target": X}, "Loss", reduction=how) for how in ("none", "sum")),
    *(
        Case("nll_loss", {"X": (-1, 6), "Label": ids((-1,), 6), "Weight": (6,)}, "Out Total_weight", reduction=how)
        for how in ("none", "sum")
    ),
    Case("label_smooth", {"X": X}, epsilon=0.1),
]

CREATION = [
    Case("fill_constant", {}, shape=[4, 6], value=2.0),
    Case("empty", {}, shape=[4, 6]),
    Case("fill_constant_batch_size_like", {"Input": X}, shape=[2, -1], output_dim_idx=1, value=2.0),
]


def optimizer(op_type, state="", scalars="", *, shapes=((4, 6),), **attrs):
    shaped = {slot: list(shapes) for slot in ("Param", "Grad", *state.split())}
    single = {slot: [ONE] * len(shapes) for slot in ("LearningRate", *scalars.split())}
    updated = ["Param", *state.split(), *(scalars.split() if op_type != "adamax" else ())]
    outputs = " ".join(f"{slot.removesuffix('ulator')}Out={slot}" for slot in updated)
    return Case(op_type, shaped | single, outputs, **attrs)


PAIR = ((4, 6), (2,))
OPTIMIZERS = [
    optimizer("sgd"),
    optimizer("momentum", "Velocity", mu=0.9),
    optimizer("merged_momentum", "Velocity", shapes=PAIR, mu=0.9),
    optimizer("adam", "Moment1 Moment2", "Beta1Pow Beta2Pow"),
    optimizer("adamw", "Moment1 Moment2", "Beta1Pow Beta2Pow", with_decay=True),
    optimizer("merged_adam", "Moment1 Moment2", "Beta1Pow Beta2Pow", shapes=PAIR),
    optimizer("adamax", "Moment InfNorm", "Beta1Pow"),
    optimizer("adagrad", "Moment"),
    optimizer("decayed_adagrad", "Moment"),
    optimizer("adadelta", "AvgSquaredGrad AvgSquaredUpdate"),
    optimizer("rmsprop", "Moment MeanSquare MeanGrad", momentum=0.5),
    optimizer("ftrl", "SquaredAccumulator LinearAccumulator"),
    Case("check_finite_and_unscale", {"X": list(PAIR), "Scale": ONE}, "Out*2 FoundInfinite"),
    Case(
        "update_loss_scaling",
        {"X": list(PAIR), "FoundInfinite": flags(ONE), "PrevLossScaling": ONE}
        | {slot: Draw(ONE, 0, 2, "int32") for slot in ("InGoodSteps", "InBadSteps")},
        "Out=X LossScaling=PrevLossScaling OutGoodSteps=InGoodSteps OutBadSteps=InBadSteps",
        incr_every_n_steps=2,
        decr_every_n_nan_or_inf=1,
        incr_ratio=2.0,
        decr_ratio=0.5,
    ),
]

SHAPES_ALONE = [  # ops that have no factors
    Case("fake_dequantize_max_abs", {"X": X, "Scale": ONE}, gradient=False, max_range=127.0),
    *each(
        "fake_quantize_moving_average_abs_max fake_quantize_dequantize_moving_average_abs_max",
        {"X": X, "InScale": ONE},
        "Out OutScale=InScale",
        gradient=False,
        is_test=True,
    ),
]

CASES = ELEMENTWISE + LINEAR + IMAGES + LAYOUT + NORMS + REDUCTIONS + CREATION + OPTIMIZERS
