"""What Paddle 2.6 takes for an attribute that an op lacks, as those of older files do, and which ones do not count."""

import re
from typing import Any

_CONVOLUTION = {"data_format": "NCHW", "groups": 1, "padding_algorithm": "EXPLICIT"}
_TRANSPOSED = {"output_padding": (), "output_size": ()}
_POOL = {"adaptive": False, "global_pooling": False}
_WINDOWS = _POOL | {"ceil_mode": False, "exclusive": True, "padding_algorithm": "EXPLICIT"}
_PLANE = {"paddings": (0, 0), "strides": (1, 1)}
_BY_TYPES: dict[str, dict[str, Any]] = {
    "gelu": {"approximate": False},
    "hard_sigmoid": {"offset": 0.5, "slope": 0.2},
    "leaky_relu": {"alpha": 0.02},
    "prelu": {"data_format": "NCHW", "mode": "all"},
    "softplus": {"beta": 1.0, "threshold": 20.0},
    "scale": {"bias": 0.0, "bias_after_scale": True, "scale": 1.0},
    "fill_constant": {"shape": (), "value": 0.0},
    "fill_any_like": {"value": 0.0},
    "fill_constant_batch_size_like": {"input_dim_idx": 0, "output_dim_idx": 0, "value": 0.0},
    "dropout": {
        "dropout_implementation": "downgrade_in_infer",
        "dropout_prob": 0.5,
        "fix_seed": False,
        "is_test": False,
        "seed": 0,
    },
    "uniform_random gaussian_random truncated_gaussian_random": {"seed": 0},
    "squeeze2 unsqueeze2": {"axes": ()},
    "concat stack unbind gather": {"axis": 0},
    "split unstack": {"axis": 0, "num": 0},
    "expand_as_v2": {"target_shape": ()},
    "slice": {"decrease_axis": (), "infer_flags": ()},
    "set_value": {"decrease_axes": (), "none_axes": (), "shape": ()},
    "lookup_table_v2": {"padding_idx": -1},
    "scatter": {"overwrite": True},
    "argsort": {"axis": -1, "descending": False},
    "top_k_v2": {"axis": -1, "k": 1, "largest": True, "sorted": True},
    "reduce_sum reduce_mean reduce_max reduce_min reduce_amax reduce_amin reduce_all reduce_any reduce_prod": {
        "dim": (0,),
        "keep_dim": False,
        "reduce_all": False,
    },
    "p_norm": {"asvector": False, "keepdim": False},
    "arg_max arg_min": {"flatten": False, "keepdims": False},
    "cumsum": {"axis": -1, "exclusive": False, "flatten": False, "reverse": False},
    "matmul_v2": {"trans_x": False, "trans_y": False},
    "softmax log_softmax": {"axis": -1},
    "maxout": {"axis": 1},
    "conv2d depthwise_conv2d": _CONVOLUTION | _PLANE | {"dilations": (1, 1)},
    "conv2d_transpose depthwise_conv2d_transpose": _CONVOLUTION | _PLANE | _TRANSPOSED | {"dilations": (1, 1)},
    "conv3d": _CONVOLUTION | {"data_format": "NCDHW"},
    "conv3d_transpose": _CONVOLUTION | _TRANSPOSED,
    "pool2d": _WINDOWS | _PLANE | {"data_format": "NCHW"},
    "pool3d": _WINDOWS | {"data_format": "NCDHW"},
    "max_pool2d_with_index max_pool3d_with_index": _POOL,
    "bicubic_interp_v2 bilinear_interp_v2 linear_interp_v2 nearest_interp_v2 trilinear_interp_v2": {
        "align_corners": True,
        "align_mode": 1,
        "data_layout": "NCHW",
        "out_d": 0,
        "out_h": 0,
        "out_w": 0,
        "scale": (),
    },
    "pixel_shuffle": {"data_format": "NCHW"},
    "grid_sampler": {"align_corners": True, "mode": "bilinear", "padding_mode": "zeros"},
    "batch_norm": {
        "data_layout": "NCHW",
        "epsilon": 1e-5,
        "is_test": False,
        "momentum": 0.9,
        "trainable_statistics": False,
        "use_global_stats": False,
    },
    "layer_norm": {"begin_norm_axis": 1, "epsilon": 1e-5},
    "group_norm": {"data_layout": "NCHW", "epsilon": 1e-5},
    "prior_box": {"min_max_aspect_ratios_order": False},
    "box_coder": {"axis": 0, "box_normalized": True, "variance": ()},
    "yolo_box": {"clip_bbox": True, "iou_aware": False, "iou_aware_factor": 0.5, "scale_x_y": 1.0},
    "roi_align": {"aligned": False},
    "put_along_axis": {"Include_self": True, "Reduce": "assign"},
    "rnn": {"dropout_prob": 0.0, "is_test": False, "seed": 0},
    "softmax_with_cross_entropy": {"axis": -1, "ignore_index": -100, "numeric_stable_mode": True, "use_softmax": True},
}
DEFAULTS = {op_type: values for op_types, values in _BY_TYPES.items() for op_type in op_types.split()}
# Paddle 3 added these. With the values here, an op does what it did before.
ADDED: dict[str, dict[str, Any]] = {
    "argsort": {"stable": False},
    "repeat_interleave": {"output_size": -1},
    "truncated_gaussian_random": {"a": -2.0, "b": 2.0},
}

# Unless its row names it, such an attribute leaves an op's result as it is.
INERT = re.compile(
    r"""
    op_\w+ | meshpass\..+ | __@\w+@__ | is_test | data_format | data_type  # where the op came from
    | in_dtype | dtype | infer_flags | overwrite | str_value | \w+_values  # said elsewhere too
    | use_(cudnn|mkldnn|onednn|quantizer|addto) | mkldnn_data_type | onednn_data_type | workspace_size_MB
    | exhaustive_search | force_cpu | place_type | is_sparse | diag_val  # how a kernel is chosen, or a gradient made
    | entry(_config)? | table_class | remote_prefetch  # for a parameter server, which other attributes would name
    | [Ss]cale_(in|in_eltwise|out|weights|x|y) | fuse_brelu_threshold  # for oneDNN kernels that other attributes choose
    | with_quant_attr | skip_quant | quantization_type | \w+_bits | bit_length | (out|\w+\d)_threshold  # calibration
    """,
    re.VERBOSE,
)
