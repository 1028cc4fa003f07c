"""Each op's slots, in the order of Paddle 2.6's definition: inputs, then outputs.

A slot holds one variable. One that ends in ? may be empty, one in + holds one or more, and one in * any number.
"""

SIGNATURES = {
    "abs acos acosh alltoall arg_max arg_min asin asinh atan atanh barrier bernoulli bitwise_not brelu "
    "c_allgather c_allreduce_max c_allreduce_min c_allreduce_prod c_broadcast c_concat c_identity "
    "c_reduce_max c_reduce_min c_reduce_prod c_reduce_sum c_reducescatter c_split c_sync_calc_stream cast "
    "ceil celu channel_shuffle clip_by_norm cos cosh cumprod cumsum digamma elu erf erfinv exp expm1 "
    "exponential feed fetch fetch_v2 fill_any_like fill_zeros_like flip floor frobenius_norm gelu "
    "gumbel_softmax hard_shrink hard_sigmoid hard_swish increment isfinite_v2 isinf_v2 isnan_v2 "
    "leaky_relu lgamma lod_array_length log log10 log1p log2 log_softmax logical_not logit logsigmoid "
    "logsumexp maxout mean memcpy mish mp_allreduce_sum multinomial p_norm pad pixel_shuffle poisson "
    "pool2d pool3d reciprocal reduce_max reduce_mean reduce_min reduce_prod reduce_sum relu relu6 round "
    "rsqrt selu share_data sigmoid sign silu sin sinh softmax softplus softshrink softsign sqrt square "
    "squared_l2_norm stanh swish tan tanh tanh_shrink thresholded_relu transpose tril_triu": "X -> Out",
    "accuracy": "Out Indices Label -> Accuracy Correct Total",
    "adadelta": (
        "Param Grad AvgSquaredGrad AvgSquaredUpdate LearningRate MasterParam? -> ParamOut AvgSquaredGradOut "
        "AvgSquaredUpdateOut MasterParamOut?"
    ),
    "adagrad": "Param Grad Moment LearningRate MasterParam? -> ParamOut MomentOut MasterParamOut?",
    "adam adamw": (
        "Param Grad LearningRate Moment1 Moment2 Beta1Pow Beta2Pow MasterParam? SkipUpdate? Beta1Tensor? Beta2Tensor? "
        "EpsilonTensor? -> ParamOut Moment1Out Moment2Out Beta1PowOut Beta2PowOut MasterParamOut?"
    ),
    "adamax": (
        "Param Grad LearningRate Moment InfNorm Beta1Pow MasterParam? -> ParamOut MomentOut InfNormOut MasterParamOut?"
    ),
    "addmm": "Input X Y -> Out",
    "affine_channel": "X Scale Bias -> Out",
    "affine_grid": "Theta OutputShape? -> Output",
    "all_gather all_reduce broadcast reduce reduce_scatter": "x -> out",
    "anchor_generator": "Input -> Anchors Variances",
    "argsort": "X -> Out Indices",
    "assert": "Cond Data+ ->",
    "assign": "X? -> Out",
    "assign_value c_gen_nccl_id eye load randperm recv_v2 seed truncated_gaussian_random": "-> Out",
    "batch_norm": (
        "X Scale? Bias? Mean Variance MomentumTensor? -> Y MeanOut VarianceOut SavedMean? SavedVariance? ReserveSpace?"
    ),
    "bce_loss": "X Label -> Out",
    "bicubic_interp_v2 bilinear_interp bilinear_interp_v2 linear_interp_v2 nearest_interp "
    "nearest_interp_v2 trilinear_interp_v2": "X OutSize? SizeTensor* Scale? -> Out",
    "bilinear_tensor_product": "X Y Weight Bias? -> Out",
    "bitwise_and bitwise_or bitwise_xor bmm dist dot elementwise_add elementwise_div elementwise_floordiv "
    "elementwise_fmax elementwise_fmin elementwise_max elementwise_min elementwise_mod elementwise_mul "
    "elementwise_pow elementwise_sub equal grad_add greater_equal greater_than less_equal less_than "
    "logical_and logical_or logical_xor matmul matmul_v2 mul not_equal": "X Y -> Out",
    "box_clip": "Input ImInfo -> Output",
    "box_coder": "PriorBox PriorBoxVar? TargetBox -> OutputBox",
    "c_allreduce_sum": "X Cond? -> Out",
    "c_comm_init send_v2": "X ->",
    "c_comm_init_all": "->",
    "c_embedding lookup_table": "W Ids -> Out",
    "c_sync_comm_stream c_wait_comm c_wait_compute nop py_func": "X+ -> Out+",
    "check_finite_and_unscale": "X+ Scale -> Out+ FoundInfinite",
    "clip": "X Min? Max? -> Out",
    "coalesce_tensor": "Input+ -> Output+ FusedOutput",
    "collect_fpn_proposals": "MultiLevelRois+ MultiLevelScores+ MultiLevelRoIsNum* -> FpnRois RoisNum?",
    "concat": "X+ AxisTensor? -> Out",
    "conditional_block conditional_block_infer": "Cond+ Input+ -> Out+ Scope",
    "conv2d conv3d conv3d_transpose depthwise_conv2d": "Input Filter -> Output",
    "conv2d_transpose depthwise_conv2d_transpose": "Input Filter Bias? -> Output",
    "cross_entropy": "X Label -> Y",
    "cross_entropy2": "X Label -> Y XShape MatchX",
    "decayed_adagrad": "Param Grad Moment LearningRate -> ParamOut MomentOut",
    "deformable_conv": "Input Offset Filter Mask -> Output",
    "deformable_conv_v1": "Input Offset Filter -> Output",
    "density_prior_box prior_box": "Input Image -> Boxes Variances",
    "depend": "X Dep+ -> Out",
    "distribute_fpn_proposals": "FpnRois RoisNum? -> MultiFpnRois+ RestoreIndex MultiLevelRoIsNum*",
    "dpsgd": "Param Grad LearningRate -> ParamOut",
    "dropout dropout_nd": "X Seed? -> Out Mask?",
    "einsum": "Operands+ -> Out InnerCache* XShape*",
    "empty gaussian_random randint uniform_random": "ShapeTensor? ShapeTensorList* -> Out",
    "expand": "X ExpandTimes? expand_times_tensor* -> Out",
    "expand_as_v2": "X Y? -> Out",
    "expand_v2": "X Shape? expand_shapes_tensor* -> Out",
    "fake_dequantize_max_abs": "X Scale -> Out",
    "fake_quantize_dequantize_moving_average_abs_max fake_quantize_moving_average_abs_max": (
        "X InScale InAccum? InState? -> Out OutScale OutState? OutAccum?"
    ),
    "fill_constant": "ValueTensor? ShapeTensor? ShapeTensorList* -> Out",
    "fill_constant_batch_size_like shape size": "Input -> Out",
    "flash_attn": "q k v fixed_seed_offset? attn_mask? -> out softmax softmax_lse seed_offset",
    "flatten2 flatten_contiguous_range squeeze2 transpose2": "X -> Out XShape?",
    "fold unfold": "X -> Y",
    "ftrl": "Param SquaredAccumulator LinearAccumulator Grad LearningRate -> ParamOut SquaredAccumOut LinearAccumOut",
    "fused_rms_norm fused_rms_norm_ext": "x scale -> y invvar",  # PaddleNLP's custom op, and Paddle 3's
    "fused_rms_norm_quant": "x bias? residual? norm_weight norm_bias? -> out residual_out? inv_var?",  # Paddle 3's
    "fused_rotary_position_embedding": "q k? v? sin? cos? position_ids? -> out_q out_k? out_v?",
    "gather": "X Index Axis? -> Out",
    "gather_nd index_select": "X Index -> Out",
    "gen_nccl_id": "-> NCCLID",
    "generate_proposals": "Scores BboxDeltas ImInfo Anchors Variances -> RpnRois RpnRoiProbs RpnRoisNum?",
    "generate_proposals_v2": "Scores BboxDeltas ImShape Anchors Variances -> RpnRois RpnRoiProbs RpnRoisNum?",
    "grid_sampler": "X Grid -> Output",
    "group_norm layer_norm": "X Scale? Bias? -> Y Mean? Variance?",
    "gru": "Input H0? Weight Bias? -> BatchGate? BatchResetHiddenPrev? BatchHidden? Hidden",
    "huber_loss": "X Y -> Out Residual?",
    "instance_norm": "X Scale? Bias? -> Y SavedMean? SavedVariance?",
    "iou_similarity": "X Y -> Out",
    "kldiv_loss": "X Target -> Loss",
    "label_smooth": "X PriorDist? -> Out",
    "lamb": (
        "Param Grad LearningRate Moment1 Moment2 Beta1Pow Beta2Pow MasterParam? SkipUpdate? -> ParamOut Moment1Out "
        "Moment2Out Beta1PowOut? Beta2PowOut? MasterParamOut?"
    ),
    "lars_momentum merged_momentum": (
        "Param+ Grad+ Velocity+ LearningRate+ MasterParam* -> ParamOut+ VelocityOut+ MasterParamOut*"
    ),
    "linspace": "Start Stop Num -> Out",
    "load_combine": "-> Out+",
    "log_loss": "Predicted Labels -> Loss",
    "lookup_table_v2": "Ids W -> Out",
    "lrn": "X -> Out MidOut",
    "masked_select": "X Mask -> Y",
    "matrix_nms": "BBoxes Scores -> Out Index RoisNum?",
    "max_pool2d_with_index max_pool3d_with_index": "X -> Out Mask",
    "merged_adam": (
        "Param+ Grad+ LearningRate+ Moment1+ Moment2+ Beta1Pow+ Beta2Pow+ MasterParam* -> ParamOut+ Moment1Out+ "
        "Moment2Out+ Beta1PowOut+ Beta2PowOut+ MasterParamOut*"
    ),
    "meshgrid": "X+ -> Out+",
    "momentum": "Param Grad Velocity LearningRate MasterParam? -> ParamOut VelocityOut MasterParamOut?",
    "multiclass_nms": "BBoxes Scores -> Out",
    "multiclass_nms2": "BBoxes Scores -> Out Index?",
    "multiclass_nms3": "BBoxes Scores RoisNum? -> Out Index NmsRoisNum?",
    "nll_loss": "X Label Weight? -> Out Total_weight",
    "nms": "Boxes -> KeepBoxesIdxs",
    "norm": "X -> Out Norm?",
    "one_hot_v2": "X depth_tensor? -> Out",
    "pad3d": "X Paddings? -> Out",
    "pow": "X FactorTensor? -> Out",
    "prelu": "X Alpha -> Out",
    "print": "In -> Out",
    "psroi_pool roi_align": "X ROIs RoisNum? -> Out",
    "range": "Start End Step -> Out",
    "read": "Reader -> Out+",
    "read_from_array": "X I X_W? -> Out",
    "recurrent": "inputs+ initial_states+ parameters+ -> outputs+ step_scopes",
    "reduce_all reduce_amax reduce_amin reduce_any": "X AxisTensor? AxisTensorList* -> Out",
    "repeat_interleave": "X RepeatsTensor? -> Out",
    "reshape": "X Shape? ShapeTensor* -> Out",
    "reshape2": "X Shape? ShapeTensor* -> Out XShape?",
    "rms_norm": "x bias? residual? norm_weight norm_bias? -> out residual_out?",
    "rmsprop": (
        "Param MeanSquare Grad Moment LearningRate MeanGrad? MasterParam? -> ParamOut MomentOut MeanSquareOut "
        "MeanGradOut MasterParamOut?"
    ),
    "rnn": "Input PreState+ WeightList+ SequenceLength? -> Out DropoutState? State+ Reserve?",
    "roi_pool": "X ROIs RoisNum? -> Out Argmax?",
    "roll": "X ShiftsTensor? -> Out",
    "rrelu": "X -> Out Noise?",
    "save": "X -> kLookupTablePath?",
    "save_combine": "X+ -> Y?",
    "scale": "X ScaleTensor? -> Out",
    "scatter": "X Ids Updates -> Out",
    "select_input": "X+ Mask -> Out",
    "select_output": "X Mask -> Out+",
    "sequence_mask": "X MaxLenTensor? -> Y",
    "set_value": "Input ValueTensor? StartsTensorList* EndsTensorList* StepsTensorList* -> Out",
    "sgd": "Param LearningRate Grad MasterParam? -> ParamOut MasterParamOut?",
    "share_buffer": "X+ -> Out+ XOut+",
    "sigmoid_cross_entropy_with_logits": "X Label pos_weight? -> Out",
    "slice": "Input StartsTensor? EndsTensor? StartsTensorList* EndsTensorList* -> Out",
    "softmax_with_cross_entropy": "Logits Label -> Softmax Loss",
    "split": "X AxisTensor? SectionsTensorList* -> Out+",
    "stack": "X+ -> Y",
    "strided_slice": (
        "Input StartsTensor? StartsTensorList* EndsTensor? EndsTensorList* StridesTensor? StridesTensorList* -> Out"
    ),
    "sum": "X+ -> Out",
    "swiglu": "x y? -> out",  # Paddle 3's
    "take_along_axis": "Input Index -> Result",
    "tensor_array_to_tensor": "X -> Out OutIndex",
    "tile": "X RepeatTimes? repeat_times_tensor* -> Out",
    "top_k top_k_v2": "X K? -> Out Indices",
    "unbind": "X -> Out+",
    "unsqueeze2": "X AxesTensor? AxesTensorList* -> Out XShape?",
    "unstack": "X -> Y+",
    "update_loss_scaling": (
        "X+ FoundInfinite PrevLossScaling InGoodSteps InBadSteps StopUpdate? -> Out+ LossScaling OutGoodSteps "
        "OutBadSteps"
    ),
    "where": "Condition X Y -> Out",
    "where_index": "Condition -> Out",
    "while": "X+ Condition+ -> Out+ StepScopes",
    "write_to_array": "X I -> Out",
    "yolo_box": "X ImgSize -> Boxes Scores",
}
