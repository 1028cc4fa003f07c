"""The float dtypes for which Paddle 2.6's GPU build has kernels, where that is not all four."""

from ..ir import FLOATS, HALF, DType
from .row import GpuKernels

_WIDE = FLOATS - HALF

# The gradient op of each of these has the same kernels as the op itself.
EXCEPTIONS = {
    "conv2d conv2d_transpose conv3d conv3d_transpose": GpuKernels(cudnn_only=HALF),
    "bce_loss cross_entropy cross_entropy2 expand fake_dequantize_max_abs fill_zeros_like gumbel_softmax lookup_table "
    "matmul maxout mean share_data softmax_with_cross_entropy top_k "
    "adadelta adagrad adamax lars_momentum merged_momentum momentum rmsprop "
    "c_allreduce_min c_allreduce_prod c_reduce_max c_reduce_min c_reduce_prod c_reduce_sum": GpuKernels(
        FLOATS - {DType.BFLOAT16}
    ),
    "expand_as_v2 repeat_interleave": GpuKernels(FLOATS - {DType.FLOAT16}),
    "clip_by_norm fused_rms_norm fused_rms_norm_ext fused_rms_norm_quant rms_norm": GpuKernels(
        FLOATS - {DType.FLOAT64}
    ),
    "flash_attn": GpuKernels(HALF),
    "assign_value bilinear_interp bilinear_tensor_product depthwise_conv2d_transpose flatten2 fold frobenius_norm gru "
    "increment kldiv_loss nearest_interp nll_loss reduce_all reduce_amax reduce_amin reduce_any rnn sequence_mask "
    "sigmoid_cross_entropy_with_logits truncated_gaussian_random": GpuKernels(_WIDE),
    "fake_quantize_dequantize_moving_average_abs_max fake_quantize_moving_average_abs_max": GpuKernels(
        frozenset({DType.FLOAT16, DType.FLOAT32})
    ),
    "affine_channel affine_grid anchor_generator box_clip box_coder collect_fpn_proposals deformable_conv "
    "deformable_conv_v1 density_prior_box distribute_fpn_proposals grid_sampler iou_similarity nms prior_box "
    "psroi_pool roi_align roi_pool yolo_box": GpuKernels(_WIDE),
    "generate_proposals generate_proposals_v2 multiclass_nms3": GpuKernels(frozenset({DType.FLOAT32})),
    "decayed_adagrad ftrl log_loss lrn": GpuKernels(frozenset({DType.FLOAT32})),
    # The GPU build lists no kernel for these. They are kept out of half, and left to the CPU.
    "dpsgd matrix_nms multiclass_nms multiclass_nms2 transpose": GpuKernels(_WIDE),
}
