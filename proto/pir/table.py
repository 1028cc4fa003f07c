"""Each PIR op as a ProgramDesc op. row.py explains the notation, and `writing` reads the rows backwards."""

from functools import partial

from .row import Translation, by_pir_type, row

_of_input = partial(row, "X -> Out", grad="X")
_of_output = partial(row, "X -> Out", grad="Out")

_ELEMENTWISE = {
    "abs acos acosh asin asinh atan atanh cos cosh digamma erf lgamma log log10 log1p log2 logsigmoid sin sinh "
    "softsign square tan tanh_shrink": _of_input(),
    "erfinv exp expm1 reciprocal relu rsqrt sigmoid sqrt tanh": _of_output(),
    "ceil floor": row("X -> Out", grad=""),
    "round": row("X -> Out", "decimals", grad="", decimals=0),
    "sign": row("X -> Out", adjoint="scale"),
    "celu": _of_input("alpha"),
    "elu": row("X -> Out", "alpha", grad="X Out"),
    "gelu": _of_input("approximate"),
    "hardshrink=hard_shrink": _of_input("threshold"),
    "hardsigmoid=hard_sigmoid": _of_output("slope offset"),
    "hardswish=hard_swish": _of_input(threshold=6.0, scale=6.0, offset=3.0),
    "hardtanh=brelu": _of_input("t_min t_max"),
    "leaky_relu": _of_input("negative_slope=alpha/f64"),
    "logit": _of_input("eps/f64"),
    "mish": _of_input("lambda=threshold"),
    "pow": _of_input("y=factor:float"),
    "prelu": row("X Alpha -> Out", "data_format mode", grad="X Alpha"),
    "relu6": _of_output(threshold=6.0),
    "rrelu": row("X -> Out Noise", "lower upper is_test", grad="X Noise"),
    "selu": _of_output("scale alpha"),
    "silu": row("X -> Out", grad="X Out"),
    "softplus": _of_input("beta/f64 threshold/f64"),
    "softshrink": _of_input("threshold=lambda"),
    "stanh": _of_input("scale_a scale_b"),
    "swish": _of_input(beta=1.0),
    "thresholded_relu": _of_input("threshold value", value=0.0),
    "assign": row("X -> Out", adjoint="assign"),
    "assign_out_=assign": row("X _ -> Out", adjoint="assign", overwrites=1),
    "share_data": row("X -> Out"),
    "cast": row("X -> Out", "dtype=out_dtype:dtype", adjoint="cast"),
    "clip": row("X min:float|Min max:float|Max -> Out", grad="X Min Max"),
    "increment": row("X -> Out", "value=step"),
    "scale": row("X scale:float|ScaleTensor -> Out", "bias:float bias_after_scale", adjoint="scale"),
    "add_n=sum": row("X+ -> Out", adjoint="scale"),
    "add=elementwise_add subtract=elementwise_sub multiply=elementwise_mul maximum=elementwise_max "
    "minimum=elementwise_min elementwise_pow fmax=elementwise_fmax fmin=elementwise_fmin": row(
        "X Y -> Out", grad="X Y", axis=-1
    ),
    "divide=elementwise_div": row("X Y -> Out", grad="X Y Out", axis=-1),
    "floor_divide=elementwise_floordiv remainder=elementwise_mod equal not_equal greater_equal greater_than "
    "less_equal less_than": row("X Y -> Out", axis=-1),
    "bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor": row("X Y -> Out"),
    "bitwise_not logical_not isfinite=isfinite_v2 isinf=isinf_v2 isnan=isnan_v2": row("X -> Out"),
    "lerp": row("X Y Weight -> Out", grad="X Y Weight Out"),
    "where": row("Condition X Y -> Out", grad="Condition X Y -> X Y"),
}

_SHAPE = "shape:longs|ShapeTensor|ShapeTensorList+"
_CREATION = {
    "full=fill_constant": row("-> Out", "shape:longs/intarray value:number dtype:dtype place"),
    "full_with_tensor=fill_constant": row(f"value:number|ValueTensor {_SHAPE} -> Out", "dtype:dtype"),
    "full_like=fill_any_like": row("X value:float -> Out", "dtype:dtype place"),
    "full_batch_size_like=fill_constant_batch_size_like": row(
        "Input -> Out", "shape value:number dtype:dtype input_dim_idx output_dim_idx place"
    ),
    "full_int_array=assign_value": row("-> Out", "value=values:numbers dtype:dtype place"),
    "assign_value": row("_ -> Out", "shape values:numbers dtype:dtype place"),
    "empty": row(f"{_SHAPE} -> Out", "dtype:dtype place"),
    "eye": row("num_rows:long num_columns:long -> Out", "dtype:dtype place"),
    "arange=range": row("Start End Step -> Out", "dtype:dtype place"),
    "linspace": row("Start Stop Num -> Out", "dtype:dtype place"),
    "one_hot=one_hot_v2": row("X depth:int|depth_tensor -> Out"),
    "sequence_mask": row("X maxlen:int|MaxLenTensor -> Y", "out_dtype:dtype"),
    "shape numel=size": row("Input -> Out"),
    "uniform=uniform_random": row(f"{_SHAPE} min:float max:float -> Out", "seed dtype:dtype place"),
    "gaussian=gaussian_random": row(f"{_SHAPE} -> Out", "mean std seed dtype:dtype place"),
    "truncated_gaussian_random": row("-> Out", "shape mean std seed a b dtype:dtype place"),
    "randint": row(f"{_SHAPE} -> Out", "low high dtype:dtype place"),
    "randperm": row("-> Out", "n dtype:dtype place"),
    "bernoulli poisson": row("X -> Out"),
    "exponential_": row("X -> Out", "lam=lambda"),
    "multinomial": row("X num_samples:int -> Out", "replacement"),
    "gumbel_softmax": _of_output("temperature hard axis"),
    "dropout": row(
        "X Seed dropout_prob:float -> Out Mask", "is_test mode=dropout_implementation seed fix_seed", grad="Mask"
    ),
}

_BOUNDS = "starts:indices|StartsTensor|StartsTensorList+ ends:indices|EndsTensor|EndsTensorList+"
_BOUND_SLOTS = "StartsTensor StartsTensorList EndsTensor EndsTensorList"
_REGION = "starts:longs|StartsTensorList+ ends:longs|EndsTensorList+ steps:longs|StepsTensorList+"
_REGION_AXES = "axes:longs decrease_axes:longs none_axes:longs"
_REGION_SLOTS = "StartsTensorList EndsTensorList StepsTensorList"
_LAYOUT = {
    "reshape=reshape2": row("X shape:ints|Shape|ShapeTensor+ -> Out XShape", grad="XShape"),
    "flatten=flatten_contiguous_range": row("X -> Out XShape", "start_axis stop_axis", grad="XShape"),
    "squeeze=squeeze2 unsqueeze=unsqueeze2": row("X axes:ints -> Out XShape", grad="XShape"),
    "transpose=transpose2": row("X -> Out XShape", "perm=axis", grad="XShape"),
    "expand=expand_v2": row("X shape:ints|Shape|expand_shapes_tensor+ -> Out", grad="X Shape expand_shapes_tensor"),
    "expand_as=expand_as_v2": row("X Y -> Out", "target_shape/i64", grad="X"),
    "tile": row(
        "X repeat_times:ints|RepeatTimes|repeat_times_tensor+ -> Out", grad="X RepeatTimes repeat_times_tensor"
    ),
    "broadcast_tensors": row("X+ -> Out+", grad="X"),
    "meshgrid": row("X+ -> Out+"),
    "repeat_interleave": _of_input("repeats=Repeats axis=dim output_size:long"),
    "flip": row("X -> Out", "axis", adjoint="flip"),
    "roll": row("X shifts:longs|ShiftsTensor -> Out", "axis:longs", grad="X ShiftsTensor"),
    "tril=tril_triu": row("X -> Out", "diagonal", grad="", lower=True),
    "triu=tril_triu": row("X -> Out", "diagonal", grad="", lower=False),
    "concat": row("X+ axis:int|AxisTensor -> Out", grad="X AxisTensor"),
    "stack": row("X+ -> Y", "axis", grad="X"),
    "split": row("X sections:ints|SectionsTensorList+ axis:int|AxisTensor -> Out+", adjoint="concat", num=0),
    "split_with_num=split": row("X axis:int|AxisTensor -> Out+", "num", adjoint="concat", sections=()),
    "unbind": row("X -> Out+", "axis", adjoint="stack"),
    "unstack": row("X -> Y+", "axis num", grad=""),
    "pad": row("X pad_value:float -> Out", "paddings", grad=""),
    "pad3d": row("X paddings:ints|Paddings -> Out", "mode pad_value=value/f64 data_format", grad="X Paddings"),
    "slice": row(
        f"Input {_BOUNDS} -> Out", "axes:ints/i64 infer_flags/i64 decrease_axis/i64", grad=f"Input {_BOUND_SLOTS}"
    ),
    "strided_slice": row(
        f"Input {_BOUNDS} strides:indices|StridesTensor|StridesTensorList+ -> Out",
        "axes:ints",
        grad=f"Input {_BOUND_SLOTS} StridesTensor StridesTensorList",
        decrease_axis=(),
    ),
    "set_value": row(f"Input {_REGION} -> Out", f"{_REGION_AXES} shape:longs values:numbers", grad=_REGION_SLOTS),
    "set_value_with_tensor=set_value": row(
        f"Input ValueTensor {_REGION} -> Out", _REGION_AXES, grad=f"ValueTensor {_REGION_SLOTS}"
    ),
    "embedding=lookup_table_v2": row("Ids W -> Out", "padding_idx:long sparse", grad="Ids W -> W", sparse=False),
    "gather": row("X Index axis:int|Axis -> Out", grad="X Index Axis"),
    "gather_nd": row("X Index -> Out", grad="X Index"),
    "index_sample": row("X Index -> Out", grad="X Index"),
    "index_select": row("X Index -> Out", "axis=dim", grad="X Index"),
    "take_along_axis": row("Input Index -> Result", "axis=Axis", grad="Input Index"),
    "scatter": row("X Ids Updates -> Out", "overwrite", grad="Ids Updates -> X Updates"),
    "scatter_nd_add": row("X Index Updates -> Out"),
    "put_along_axis": row("Input Index Value -> Result", "axis=Axis reduce=Reduce include_self=Include_self"),
    "index_put": row("x indices+ value -> out", "accumulate", grad="x indices value -> x value"),
    "masked_select": row("X Mask -> Y", grad="X Mask"),
    "nonzero=where_index": row("Condition -> Out"),
    "argsort": row("X -> Out Indices", "axis descending stable", grad="X Indices"),
    "topk=top_k_v2": row("X k:int|K -> Out Indices", "axis largest sorted", grad="X K Indices"),
}

_REDUCTIONS = {
    "sum=reduce_sum": row("X dim:ints -> Out", "keepdim=keep_dim dtype=out_dtype:dtype", grad="X"),
    "mean=reduce_mean": row("X dim:ints -> Out", "keepdim=keep_dim", grad="X"),
    "max=reduce_max min=reduce_min": row("X dim:ints -> Out", "keepdim=keep_dim", grad="X Out"),
    "prod=reduce_prod": row("X dim:ints -> Out", "keepdim=keep_dim reduce_all", grad="X Out"),
    "frobenius_norm": row("X dim:ints -> Out", "keep_dim reduce_all", grad="X Out"),
    "amax=reduce_amax amin=reduce_amin": row("X -> Out", "axis=dim:longs keepdim=keep_dim", grad="X Out"),
    "all=reduce_all any=reduce_any": row("X -> Out", "axis=dim:longs keepdim=keep_dim"),
    "mean_all=mean": _of_input(),
    "squared_l2_norm": row("X -> Out"),
    "logsumexp": row("X -> Out", "axis keepdim reduce_all", grad="X Out"),
    "p_norm": row("X -> Out", "porder axis epsilon keepdim asvector", grad="X Out"),
    "dist": row("X Y -> Out", "p", grad="X Y Out"),
    "clip_by_norm": row("X -> Out", "max_norm"),
    "argmax=arg_max argmin=arg_min": row("X axis:long -> Out", "keepdims flatten dtype:dtype"),
    "cumsum": row("X axis:int -> Out", "flatten exclusive reverse", grad="X"),
    "cumprod": row("X -> Out", "dim exclusive reverse", grad="X Out", exclusive=False, reverse=False),
}

_CONVOLUTION = "strides paddings padding_algorithm dilations groups data_format"
_POOL = (
    "strides/i64 paddings/i64 ceil_mode exclusive data_format pooling_type global_pooling adaptive padding_algorithm"
)
_convolution = partial(row, grad="Input Filter", use_cudnn=False)  # as a CPU build saves it. The runtime chooses anew
_LAYERS = {
    "matmul=matmul_v2": row("X Y -> Out", "transpose_x=trans_x transpose_y=trans_y", grad="X Y"),
    "mv=matmul_v2": row("X Y -> Out", grad="X Y", trans_x=False, trans_y=False),
    "bmm dot": row("X Y -> Out", grad="X Y"),
    "addmm": row("Input X Y -> Out", "beta=Beta alpha=Alpha", grad="Input X Y"),
    "bilinear=bilinear_tensor_product": row("X Y Weight Bias -> Out", grad="X Y Weight"),
    "einsum": row("Operands+ -> Out InnerCache+ XShape+", "equation", grad="InnerCache x_shape=XShape"),
    "softmax log_softmax": _of_output("axis"),
    "maxout": row("X -> Out", "groups axis", grad="X Out"),
    "conv2d conv3d depthwise_conv2d": _convolution("Input Filter -> Output", _CONVOLUTION),
    "conv2d_transpose depthwise_conv2d_transpose": _convolution(
        "Input Filter output_size:ints -> Output", f"{_CONVOLUTION} output_padding"
    ),
    "conv3d_transpose": _convolution("Input Filter -> Output", f"{_CONVOLUTION} output_padding output_size"),
    "pool2d": row("X ksize:ints -> Out", _POOL, grad="X Out", use_cudnn=False),
    "pool3d": row("X -> Out", f"kernel_size=ksize/i64 {_POOL}", grad="X Out", use_cudnn=False),
    "max_pool2d_with_index max_pool3d_with_index": row(
        "X -> Out Mask",
        "kernel_size=ksize strides paddings global_pooling adaptive ceil_mode",
        grad="X Mask",
        ceil_mode=False,
    ),
    "bicubic_interp=bicubic_interp_v2 bilinear_interp=bilinear_interp_v2 linear_interp=linear_interp_v2 "
    "nearest_interp=nearest_interp_v2 trilinear_interp=trilinear_interp_v2": row(
        "X OutSize SizeTensor+ Scale -> Out",
        "data_format=data_layout out_d out_h out_w scale:floats/f64 interp_method align_corners align_mode",
        grad="X OutSize SizeTensor Scale",
    ),
    "pixel_shuffle": row("X -> Out", "upscale_factor data_format", grad=""),
    "pixel_unshuffle": row("X -> Out", "downscale_factor data_format", grad=""),
    "grid_sample=grid_sampler": row("X Grid -> Output", "mode padding_mode align_corners", grad="X Grid"),
    "channel_shuffle": row("X -> Out", "groups data_format", grad=""),
    "unfold": row("X -> Y", "kernel_sizes strides paddings dilations", grad="X"),
    "fold": row("X -> Y", "output_sizes kernel_sizes strides paddings dilations", grad="X"),
    "batch_norm_": row(
        "X Mean Variance Scale Bias -> Y MeanOut VarianceOut SavedMean SavedVariance ReserveSpace",
        "is_test momentum epsilon data_format=data_layout use_global_stats trainable_statistics",
        grad="X Scale Bias Mean Variance MeanOut VarianceOut SavedMean SavedVariance ReserveSpace -> X Scale Bias",
    ),
    "layer_norm": row("X Scale Bias -> Y Mean Variance", "epsilon begin_norm_axis", grad="X Scale Bias Mean Variance"),
    "group_norm": row(
        "X Scale Bias -> Y Mean Variance",
        "epsilon/f64 groups data_format=data_layout",
        grad="X Scale Bias Y Mean Variance",
    ),
    "instance_norm": row(
        "X Scale Bias -> Y SavedMean SavedVariance", "epsilon", grad="X Scale Bias SavedMean SavedVariance"
    ),
    "rnn": row(
        "Input PreState+ WeightList+ SequenceLength _ -> Out DropoutState State+ Reserve",
        "dropout_prob is_bidirec input_size hidden_size num_layers mode seed is_test",
        grad="Input PreState WeightList SequenceLength Out DropoutState Reserve",
    ),
}

_DETECTION = {
    "prior_box": row(
        "Input Image -> Boxes Variances",
        "min_sizes:floats max_sizes:floats aspect_ratios:floats variances:floats flip clip step_w step_h offset "
        "min_max_aspect_ratios_order",
    ),
    "box_coder": row("PriorBox PriorBoxVar TargetBox -> OutputBox", "code_type box_normalized axis variance:floats"),
    "yolo_box": row(
        "X ImgSize -> Boxes Scores",
        "anchors class_num conf_thresh downsample_ratio clip_bbox scale_x_y iou_aware iou_aware_factor",
    ),
    "nms": row("Boxes -> KeepBoxesIdxs", "threshold=iou_threshold"),
    "multiclass_nms3": row(
        "BBoxes Scores RoisNum -> Out Index NmsRoisNum",
        "score_threshold nms_top_k keep_top_k nms_threshold normalized nms_eta background_label",
    ),
    "matrix_nms": row(
        "BBoxes Scores -> Out Index RoisNum",
        "score_threshold nms_top_k keep_top_k post_threshold use_gaussian gaussian_sigma background_label normalized",
    ),
    "roi_align": row("X ROIs RoisNum -> Out", "pooled_height pooled_width spatial_scale sampling_ratio aligned"),
    "deformable_conv": row(
        "Input Offset Filter Mask -> Output", "strides paddings dilations deformable_groups groups im2col_step"
    ),
}

_FUSED = {
    "flash_attn": row(
        "q k v fixed_seed_offset attn_mask -> out softmax softmax_lse seed_offset",
        "dropout causal return_softmax is_test rng_name",
        grad="q k v attn_mask out softmax_lse seed_offset",
    ),
    "fused_rotary_position_embedding": row(
        "q k v sin cos position_ids -> out_q out_k out_v",
        "use_neox_rotary_style time_major rotary_emb_base",
        grad="sin cos position_ids",
    ),
    "rms_norm": row("x scale -> y invvar", "normalized_shape:longs epsilon:double", grad="x scale invvar"),
    "fused_rms_norm_ext": row("x scale -> y invvar", "epsilon", grad="x scale invvar"),
    "fused_rms_norm_quant": row(
        "x bias residual norm_weight norm_bias -> out residual_out inv_var",
        "epsilon begin_norm_axis quant_scale quant_round_type quant_max_bound quant_min_bound",
        grad="x bias residual norm_weight norm_bias inv_var -> x norm_weight norm_bias",
    ),
    "swiglu": row("x y -> out", grad="x y"),
}

_LOSSES = {
    "cross_entropy_with_softmax=softmax_with_cross_entropy": row(
        "Logits Label -> Softmax Loss",
        "soft_label use_softmax numeric_stable_mode ignore_index axis",
        grad="Label Softmax",
    ),
    "nll_loss": row(
        "X Label Weight -> Out Total_weight", "ignore_index:long reduction", grad="X Label Weight Total_weight"
    ),
    "bce_loss": row("X Label -> Out", grad="X Label"),
    "sigmoid_cross_entropy_with_logits": row(
        "X Label pos_weight -> Out", "normalize ignore_index", grad="X Label pos_weight"
    ),
    "huber_loss": row("X Y -> Out Residual", "delta", grad="Residual"),
    "kldiv_loss": row("X Target -> Loss", "reduction log_target", grad="X Target", log_target=False),
    "log_loss": row("Predicted Labels -> Loss", "epsilon", grad="Predicted Labels"),
    "label_smooth": row("X PriorDist -> Out", "epsilon", grad=""),
    "accuracy": row("Out Indices Label -> Accuracy Correct Total"),
}

_ADAM = (
    "Param Grad LearningRate Moment1 Moment2 Moment2Max Beta1Pow Beta2Pow MasterParam SkipUpdate "
    "beta1:float|Beta1Tensor beta2:float|Beta2Tensor epsilon:float|EpsilonTensor "
    "-> ParamOut Moment1Out Moment2Out Moment2MaxOut Beta1PowOut Beta2PowOut MasterParamOut"
)
_ADAM_ATTRS = "lazy_mode min_row_size_to_use_multithread:long multi_precision use_global_beta_pow"
_OPTIMIZERS = {
    "sgd_": row("Param LearningRate Grad MasterParam -> ParamOut MasterParamOut", "multi_precision"),
    "momentum_": row(
        "Param Grad Velocity LearningRate MasterParam -> ParamOut VelocityOut MasterParamOut",
        "mu use_nesterov regularization_method regularization_coeff multi_precision rescale_grad",
    ),
    "adam_": row(_ADAM, _ADAM_ATTRS, amsgrad=False),
    "adamw_": row(_ADAM, f"{_ADAM_ATTRS} lr_ratio coeff with_decay", amsgrad=False),
    "adamax_": row(
        "Param Grad LearningRate Moment InfNorm Beta1Pow MasterParam -> ParamOut MomentOut InfNormOut MasterParamOut",
        "beta1 beta2 epsilon multi_precision",
    ),
    "adagrad_": row(
        "Param Grad Moment LearningRate MasterParam -> ParamOut MomentOut MasterParamOut", "epsilon multi_precision"
    ),
    "adadelta_": row(
        "Param Grad AvgSquaredGrad AvgSquaredUpdate LearningRate MasterParam "
        "-> ParamOut AvgSquaredGradOut AvgSquaredUpdateOut MasterParamOut",
        "rho epsilon multi_precision",
    ),
    "rmsprop_": row(
        "Param MeanSquare Grad Moment LearningRate MeanGrad MasterParam "
        "-> ParamOut MomentOut MeanSquareOut MeanGradOut MasterParamOut",
        "epsilon decay momentum centered multi_precision",
    ),
    "lamb_": row(
        "Param Grad LearningRate Moment1 Moment2 Beta1Pow Beta2Pow MasterParam SkipUpdate "
        "-> ParamOut Moment1Out Moment2Out Beta1PowOut Beta2PowOut MasterParamOut",
        "weight_decay beta1 beta2 epsilon always_adapt multi_precision",
    ),
}

TRANSLATIONS = by_pir_type(
    _ELEMENTWISE | _CREATION | _LAYOUT | _REDUCTIONS | _LAYERS | _DETECTION | _FUSED | _LOSSES | _OPTIMIZERS
)
OPTIMIZERS = frozenset(by_pir_type(_OPTIMIZERS))
# Paddle 3 registers these as ProgramDesc ops too. Paddle 2.6 lacks them, or has another op of that name.
NOT_IN_PADDLE2 = frozenset({"swiglu", "rms_norm", "fused_rms_norm_ext", "fused_rms_norm_quant"})
# What these ProgramDesc ops do in Paddle 2.6, and what they do in Paddle 3.3.
DIFFERENT_AT_TIES = {
    "argsort": ("may list equal values in one order", "may use another"),
    "hard_shrink": ("gives 0 at its threshold", "keeps the value"),
    "round": ("takes a half away from zero", "takes it to the even number"),
}


def translation_of(op_type: str) -> Translation | None:
    """An op that works in place may share the row of the one that does not."""
    return TRANSLATIONS.get(op_type) or TRANSLATIONS.get(op_type.removesuffix("_"))
