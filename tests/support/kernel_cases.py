"""Forms of ops beyond those of `op_cases`: other attributes, broadcasting, ties, and tensors in place of attributes."""

import numpy as np

from support.op_cases import ONE, PAIR, SIGNED, X, each, flags, ids, optimizer
from support.op_runner import Case, Draw

WIDE = Draw(X, -8, 8)
BOOL, INT32, INT64, FLOAT64 = 0, 2, 3, 6
ROUND = np.arange(-8, 8, 0.5, dtype="float32").reshape(4, 8)  # lands on the corners of the activations
TIED = np.array([[1, 3, 3, 2], [0, 0, 5, 5]], "float32")


def ints(*values):
    return np.array(values, "int32")


def floats(*values):
    return np.array(values, "float32")


def singly(*values):
    return [ints(value) for value in values]


ACTIVATIONS = [
    *each("abs ceil floor hard_shrink hard_swish leaky_relu relu relu6 round sign softshrink", {"X": ROUND}),
    *each("gelu logsigmoid mish sigmoid silu softplus", {"X": Draw(X, -30, 30)}),
    *each("celu elu leaky_relu", {"X": ROUND}, alpha=0.3),
    *each("hard_shrink mish thresholded_relu", {"X": ROUND}, threshold=1.5),
    *each("isfinite_v2 isinf_v2 isnan_v2", {"X": floats(1, np.inf, -np.inf, np.nan)}),
    Case("gelu", {"X": SIGNED}, approximate=True),
    Case("gelu", {"X": Draw(X, -4, 4, "float64")}),
    Case("brelu", {"X": ROUND}, t_min=-1.0, t_max=2.0),
    Case("hard_sigmoid", {"X": WIDE}, slope=0.3, offset=0.4),
    Case("selu", {"X": SIGNED}, scale=1.5, alpha=2.0),
    Case("softplus", {"X": WIDE}, beta=2.0, threshold=3.0),
    Case("softshrink", {"X": SIGNED}, **{"lambda": 1.0}),
    Case("stanh", {"X": SIGNED}, scale_a=0.3, scale_b=2.0),
    Case("logit", {"X": X}, eps=0.3),
    Case("pow", {"X": SIGNED}, factor=2.0),
    Case("pow", {"X": X, "FactorTensor": floats(-0.5)}),
    Case("clip", {"X": ROUND, "Min": floats(-1), "Max": floats(2)}, min=0.0, max=0.0),
    Case("bitwise_not", {"X": ids(X, 9)}),
]

NEGATIVE = {"X": Draw(X, -9, 9, "int64"), "Y": np.array([-4, -3, -1, 1, 2, 5])}
ELEMENTWISE = [
    *each(
        "elementwise_fmax elementwise_fmin elementwise_max elementwise_min equal greater_equal greater_than "
        "less_equal less_than not_equal",
        {"X": TIED, "Y": floats(0, 3, 4, 2)},
    ),
    *each("elementwise_fmax elementwise_fmin", {"X": floats(np.nan, 1, 2), "Y": floats(1, np.nan, 3)}),
    *each("equal not_equal", {"X": floats(0, 0, np.inf, np.nan), "Y": floats(1e-9, 1e-7, np.inf, np.nan)}),
    *each("elementwise_div elementwise_floordiv elementwise_mod", NEGATIVE, gradient=False),
    *each("bitwise_and bitwise_or bitwise_xor", NEGATIVE),
    *each("elementwise_add elementwise_div elementwise_mul elementwise_sub", {"X": (4, 1), "Y": (2, 1, 6)}),
    *each("elementwise_add elementwise_div elementwise_sub", {"X": (), "Y": ()}),
    Case("elementwise_sub", {"X": (2, 4, 6, 2), "Y": (4, 6)}, axis=1),
    Case("elementwise_mod", {"X": SIGNED, "Y": floats(-0.7)}),
    Case("scale", {"X": X}, scale=2.0, bias=1.0, bias_after_scale=False),
    Case("scale", {"X": X, "ScaleTensor": floats(3)}),
    Case("scale", {"X": ids(X, 9)}, scale=2.5, bias=1.5, gradient=False),
    *(Case("cast", {"X": ROUND}, in_dtype=5, out_dtype=dtype, gradient=False) for dtype in (BOOL, INT32, INT64)),
    Case("cast", {"X": X}, in_dtype=5, out_dtype=FLOAT64),
    Case("cast", {"X": flags(X)}, in_dtype=BOOL, out_dtype=5, gradient=False),
    Case("sum", {"X": [X]}),
    Case("sum", {"X": [(), (), ()]}),
]

CONTROL = [
    Case("increment", {"X": ONE}, step=0.5, gradient=False),
    Case("increment", {"X": ids(ONE, 9)}, "Out=X", gradient=False),
    Case("memcpy", {"X": X}, dst_place_type=0, gradient=False),
    Case("share_data", {"X": X}, gradient=False),
    *(Case("select_input", {"X": [(4, 6), (4, 6)], "Mask": ints(i)}, gradient=False) for i in (0, 1)),
    *(Case("select_output", {"X": (4, 6), "Mask": ints(i)}, "Out*2", gradient=False) for i in (0, 1)),
]

CREATION = [
    *(Case("fill_constant", {}, shape=[2], value=1.0, str_value=text) for text in ("0.25", "-inf", "nan", "1e-3")),
    Case("fill_constant", {}, shape=[], dtype=INT64, str_value=str(2**40 + 1)),
    Case("fill_constant", {}, shape=[1], dtype=BOOL, str_value="1"),
    Case("fill_constant", {}, shape=[1], dtype=INT32, str_value="3.0"),
    Case("fill_constant", {"ValueTensor": floats(3), "ShapeTensor": ints(2, 3)}, str_value="1"),
    Case("fill_constant", {"ShapeTensorList": singly(2, 3)}, shape=[-1, 3], value=2.0),
    Case("fill_any_like", {"X": X}, value=3.0, dtype=INT64),
    Case("assign_value", {}, shape=[2, 2], dtype=5, fp32_values=[1.0, 2.0, 3.5, 4.0]),
    Case("assign_value", {}, shape=[2], dtype=INT64, int64_values=[1, 2**40]),
    Case("assign_value", {}, shape=[2], dtype=INT32, int32_values=[1, -2]),
    Case("assign_value", {}, shape=[2], dtype=BOOL, bool_values=[0, 1]),
    Case("range", {"Start": ints(9), "End": ints(0), "Step": ints(-2)}),
    Case("range", {"Start": floats(0), "End": floats(2), "Step": floats(0.3)}),
    Case("linspace", {"Start": floats(1), "Stop": floats(2), "Num": ints(4)}, dtype=5),
    Case("eye", {}, num_rows=3),
    Case("eye", {}, num_rows=2, num_columns=3, dtype=INT64),
    Case("sequence_mask", {"X": ids((4,), 5)}, "Y", out_dtype=INT64),
    Case("sequence_mask", {"X": ids((4,), 5), "MaxLenTensor": ints(7)}, "Y", out_dtype=5),
    *each("shape size", {"Input": X}),
    Case("seed", {}, "Out:int32", seed=7),
    *(
        Case("dropout", {"X": X}, "Out Mask", dropout_prob=1.0, dropout_implementation=how)
        for how in ("downgrade_in_infer", "upscale_in_train")
    ),
    Case("rrelu", {"X": SIGNED}, "Out Noise", is_test=True),
]

SHAPED = "Out XShape"
LAYOUT = [
    Case("reshape2", {"X": X, "ShapeTensor": singly(0, -1, 3)}, SHAPED, shape=[0, -1, 3]),
    Case("reshape2", {"X": X, "Shape": ints(8, 12)}, SHAPED),
    Case("reshape2", {"X": ONE}, SHAPED, shape=[]),
    Case("flatten_contiguous_range", {"X": ()}, SHAPED, start_axis=0, stop_axis=-1),
    Case("squeeze2", {"X": (2, 1, 3, 1)}, SHAPED),
    Case("squeeze2", {"X": (2, 1, 3, 1)}, SHAPED, axes=[0, 1]),
    Case("unsqueeze2", {"X": X}, SHAPED, axes=[2, 0]),
    Case("unsqueeze2", {"X": X, "AxesTensor": ints(0, 2)}, SHAPED),
    Case("unsqueeze2", {"X": X, "AxesTensorList": singly(0, 2)}, SHAPED),
    Case("transpose2", {"X": X}, SHAPED, axis=[-1, 0, 1]),
    Case("concat", {"X": [X, (-1, 4, 2), X], "AxisTensor": ints(-1)}),
    Case("split", {"X": X, "AxisTensor": ints(2)}, "Out*2", num=2),
    Case("split", {"X": X, "SectionsTensorList": singly(1, -1, 2)}, "Out*3", axis=2, sections=[-1, -1, 2]),
    Case("stack", {"X": [(), ()]}, "Y"),
    Case("expand_v2", {"X": (4, 1), "Shape": ints(2, -1, 3)}),
    Case("expand_v2", {"X": (4, 1), "expand_shapes_tensor": singly(2, 4, 3)}, shape=[-2, 4, 3]),
    Case("expand_as_v2", {"X": (4, 1), "Y": (2, 4, 6)}, target_shape=[2, 4, 6]),
    Case("tile", {"X": X}, repeat_times=[2]),
    Case("tile", {"X": (4, 6), "RepeatTimes": ints(2, 3)}),
    Case("tile", {"X": (4, 6), "repeat_times_tensor": singly(2, 3)}, repeat_times=[-1, 3]),
    Case("pad", {"X": (4, 6)}, paddings=[1, 2, 0, 3], pad_value=2.0),
    Case("roll", {"X": X}, shifts=[5]),
    Case("roll", {"X": X, "ShiftsTensor": ints(1, -2)}, axis=[1, 2]),
    Case("tril_triu", {"X": X}, lower=True, diagonal=-1),
    Case("tril_triu", {"X": X}, diagonal=2),
]


def einsum(equation, *shapes):
    count = len(shapes)
    return Case("einsum", {"Operands": list(shapes)}, f"Out InnerCache*{count} XShape*{count}", equation=equation)


LINEAR = [
    Case("matmul_v2", {"X": X, "Y": (2, 6)}, trans_y=True),
    Case("matmul_v2", {"X": X, "Y": (4, 2)}, trans_x=True),
    Case("matmul_v2", {"X": (2, 4), "Y": X}),
    Case("matmul", {"X": X, "Y": X}, transpose_Y=True, alpha=0.25),
    Case("matmul", {"X": (4, 6), "Y": (6,)}),
    Case("addmm", {"Input": (1, 2), "X": (4, 6), "Y": (6, 2)}, Alpha=0.5, Beta=2.0),
    Case("dot", {"X": (6,), "Y": (6,)}),
    Case("bilinear_tensor_product", {"X": (4, 3), "Y": (4, 5), "Weight": (2, 3, 5), "Bias": (1, 2)}),
    einsum("bqhd,bkhd->bhqk", (2, 3, 2, 4), (2, 5, 2, 4)),
    einsum("...ij,...jk->...ik", (2, 3, 4), (2, 4, 5)),
    einsum("ij,jk->k", (3, 4), (4, 5)),
    einsum("ijk->ki", (2, 3, 4)),
]

REDUCTIONS = [
    *each("reduce_amax reduce_amin reduce_max reduce_min", {"X": TIED}, dim=[-1], keep_dim=True),
    *each("reduce_max reduce_mean reduce_sum", {"X": X}, dim=[]),
    *each("reduce_mean reduce_sum", {"X": ()}, dim=[]),
    *each("arg_max arg_min", {"X": TIED}, axis=-1, keepdims=True, dtype=INT32),
    Case("arg_max", {"X": X}, axis=0, flatten=True),
    Case("reduce_sum", {"X": flags(X)}, dim=[1], in_dtype=BOOL, out_dtype=INT64, gradient=False),
    Case("reduce_sum", {"X": ids(X, 9)}, dim=[1, 2], gradient=False),
    Case("logsumexp", {"X": WIDE}, axis=[0, 2], keepdim=True),
    *(Case("p_norm", {"X": SIGNED}, porder=order, axis=-1, keepdim=True) for order in (0.0, 1.0, 3.0, np.inf, -np.inf)),
    Case("p_norm", {"X": SIGNED}, asvector=True),
    Case("cumsum", {"X": X}, axis=1, exclusive=True, reverse=True),
    Case("cumsum", {"X": X}, flatten=True),
]

ADAM = "Moment1 Moment2", "Beta1Pow Beta2Pow"
BETAS = {"beta1": 0.6, "beta2": 0.8, "epsilon": 0.1}


def given(case, outputs="", attrs=None, **inputs):
    """The case with more outputs, attributes and inputs."""
    return Case(case.type, case.inputs | inputs, f"{case.outputs} {outputs}", **case.attrs | (attrs or {}))


def loss_scaling(found, good, bad, scale=8.0, **inputs):
    return Case(
        "update_loss_scaling",
        {"X": [floats(1, np.inf), (2,)], "FoundInfinite": np.array([found]), "PrevLossScaling": floats(scale)}
        | {"InGoodSteps": ints(good), "InBadSteps": ints(bad)}
        | inputs,
        "Out=X LossScaling=PrevLossScaling OutGoodSteps=InGoodSteps OutBadSteps=InBadSteps",
        incr_every_n_steps=3,
        decr_every_n_nan_or_inf=2,
        incr_ratio=4.0,
        decr_ratio=0.25,
    )


DECAYED = {"regularization_method": "l2_decay", "regularization_coeff": 0.3}
SKIPPING = [
    optimizer("adam", *ADAM),
    optimizer("adamw", *ADAM, with_decay=True),
    optimizer("lamb", *ADAM, weight_decay=0.1),
]
OPTIMIZERS = [
    optimizer("momentum", "Velocity", mu=0.5, use_nesterov=True, **DECAYED),
    optimizer(
        "merged_momentum",
        "Velocity",
        shapes=PAIR,
        mu=0.5,
        use_nesterov=True,
        regularization_method=["", "l2_decay"],
        regularization_coeff=[0.0, 0.3],
    ),
    given(optimizer("merged_momentum", "Velocity", shapes=PAIR, mu=0.5), LearningRate=ONE),
    optimizer("lars_momentum", "Velocity", mu=0.5, lars_coeff=0.1, lars_weight_decay=[0.2], epsilon=0.1),
    optimizer("adam", *ADAM, **BETAS),
    optimizer("adam", *ADAM, use_global_beta_pow=True),
    given(optimizer("adam", *ADAM), Beta1Tensor=ONE, Beta2Tensor=ONE, EpsilonTensor=ONE),
    optimizer("adamw", *ADAM, **BETAS),
    optimizer("adamw", *ADAM, with_decay=True, coeff=0.3),
    optimizer("merged_adam", *ADAM, shapes=PAIR, **BETAS),
    *(optimizer("lamb", *ADAM, weight_decay=decay, **BETAS) for decay in (0.0, 0.2)),
    optimizer("lamb", *ADAM, weight_decay=0.0, always_adapt=True),
    *(given(case, SkipUpdate=np.array([skip])) for case in SKIPPING for skip in (False, True)),
    optimizer("adamax", "Moment InfNorm", "Beta1Pow", **BETAS),
    optimizer("adagrad", "Moment", epsilon=0.1),
    optimizer("decayed_adagrad", "Moment", decay=0.5, epsilon=0.1),
    optimizer("adadelta", "AvgSquaredGrad AvgSquaredUpdate", rho=0.5, epsilon=0.1),
    optimizer("rmsprop", "Moment MeanSquare MeanGrad", centered=True, decay=0.5, epsilon=1.0, momentum=0.5),
    *(
        Case("check_finite_and_unscale", {"X": [(2,), floats(1, bad), (2,)], "Scale": ONE}, "Out=X FoundInfinite")
        for bad in (np.inf, np.nan)
    ),
    *(loss_scaling(found, steps, steps) for found in (False, True) for steps in (0, 1, 2)),
    loss_scaling(True, 0, 1, scale=2.0),
    loss_scaling(False, 2, 0, scale=2e38),
    loss_scaling(True, 1, 1, StopUpdate=np.array([True])),
]

CASES = ACTIVATIONS + ELEMENTWISE + CONTROL + CREATION + LAYOUT + LINEAR + REDUCTIONS + OPTIMIZERS
