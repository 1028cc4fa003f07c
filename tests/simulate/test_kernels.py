"""Each kernel gives what real Paddle gives, forward and gradient."""

import numpy as np
import pytest
from paddle.base import core
from simulate import cases_nn

from meshpass.simulate.kernels import (
    FAMILIES,
    FUNCTIONS,
    activations,
    control,
    creation,
    elementwise,
    layout,
    linear,
    optimizers,
    reductions,
    reshapes,
)
from meshpass.simulate.machine import RunError
from support import kernel_cases, op_cases
from support.fused_ops import COMPOSED
from support.kernel_cases import ADAM, SKIPPING, einsum, given, ints, singly
from support.kernels import NoKernelError, assert_like_paddle, op_types, simulate
from support.op_cases import ONE, SIGNED, X, optimizer
from support.op_runner import Case, run

# The families of layers have test_layer_kernels.py.
HERE = activations, control, creation, elementwise, layout, linear, optimizers, reductions, reshapes
TYPES = {op_type for family in HERE for key in family.KERNELS for op_type in key.split()}
FIXED = [case for case in op_cases.CASES if case.type in TYPES - {"empty"}] + kernel_cases.CASES
EMPTY = [Case("empty", {}, shape=[4, 6]), Case("empty", {"ShapeTensor": ints(2, 3)}, dtype=3)]

MANY = [200, 100]
DROPOUTS = [
    Case("dropout", {"X": tuple(MANY)}, "Out Mask", dropout_prob=0.3, dropout_implementation=how)
    for how in ("downgrade_in_infer", "upscale_in_train")
]
DRAWN = [
    *DROPOUTS,
    Case("uniform_random", {}, shape=MANY, min=-0.5, max=2.0, seed=1),
    Case("uniform_random", {"ShapeTensorList": singly(*MANY)}, shape=[-1, 100], seed=1),
    Case("gaussian_random", {"ShapeTensor": ints(*MANY)}, mean=1.0, std=0.5, seed=1),
    Case("truncated_gaussian_random", {}, shape=MANY, mean=1.0, std=0.5, seed=1),
    Case("randint", {}, shape=MANY, low=-3, high=4),  # given a seed, Paddle declares the wrong dtype
    Case("bernoulli", {"X": op_cases.Draw(tuple(MANY), 0.1, 0.4)}),
    Case("rrelu", {"X": op_cases.Draw(tuple(MANY), -2, 1)}, "Out Noise", lower=0.1, upper=0.7),
]
SHUFFLE = Case("randperm", {}, n=50, dtype=3)


def name(case):
    return case.type


def simulated(case, uniform=None):
    program, values = case.build()
    return simulate(program, program.blocks[0].ops[:1], values, uniform)


def by_paddle(case):
    program, values = case.build()
    op, variables = program.blocks[0].ops[0], program.blocks[0].vars
    return run([op], values, {name: variables[name].shape for name in op.writes})


@pytest.mark.parametrize("case", FIXED, ids=name)
def test_kernel_is_like_paddle(case):
    assert_like_paddle(case)


def test_every_kernel_has_a_case():
    fused = {op_type + suffix for op_type in COMPOSED for suffix in ("", "_grad")}  # in ops/test_attention.py
    assert FUNCTIONS.keys() - op_types([*FIXED, *DRAWN, SHUFFLE, *EMPTY, *cases_nn.CASES]) == fused


def test_no_op_has_two_kernels():
    types = [op_type for family in FAMILIES for key in family.KERNELS for op_type in key.split()]
    assert len(types) == len(set(types))


@pytest.mark.parametrize("case", [*DRAWN, SHUFFLE], ids=name)
def test_random_op_has_paddles_shapes_and_its_gradient_for_paddles_draw(case):
    assert_like_paddle(case, unspecified="Out Mask Noise")


@pytest.mark.parametrize("case", DRAWN, ids=name)
def test_random_op_has_paddles_distribution(case):
    core.default_cpu_generator().manual_seed(1)
    actual = simulated(case)
    for output, expected in by_paddle(case).items():
        # Kolmogorov and Smirnov's distance. By chance, it exceeds this less than once in a million.
        ours, theirs = np.sort(actual[output], None), np.sort(expected, None)
        points = np.concatenate([ours, theirs])
        gaps = np.searchsorted(ours, points, "right") - np.searchsorted(theirs, points, "right")
        assert abs(gaps).max() / ours.size < 0.027


@pytest.mark.parametrize("case", DROPOUTS, ids=name)
def test_dropout_gives_paddles_result_for_paddles_mask(case):
    expected = by_paddle(case)
    actual = simulated(case, lambda shape: np.where(expected["Mask_out0"], 0.9, 0.1))
    np.testing.assert_array_equal(actual["Mask_out0"], expected["Mask_out0"])
    np.testing.assert_allclose(actual["Out_out0"], expected["Out_out0"], 1e-6)


@pytest.mark.parametrize("how", ["downgrade_in_infer", "upscale_in_train"])
def test_dropout_in_inference(how):
    case = Case("dropout", {"X": X}, "Out Mask", dropout_prob=0.3, is_test=True, dropout_implementation=how)
    assert_like_paddle(case)


@pytest.mark.parametrize("op_type", ["uniform_random", "gaussian_random", "truncated_gaussian_random"])
def test_a_slice_of_the_draw_gives_a_slice_of_the_result(op_type):
    draw = np.random.default_rng(0).random((4, 6))
    whole = simulated(Case(op_type, {}, shape=[4, 6]), lambda shape: draw)
    part = simulated(Case(op_type, {}, shape=[4, 3]), lambda shape: draw[:, 3:])
    np.testing.assert_array_equal(part["Out_out0"], whole["Out_out0"][:, 3:])


def test_randperm_shuffles():
    order = simulated(SHUFFLE)["Out_out0"].tolist()
    assert order != sorted(order) == list(range(50))


def test_drawn_seeds_differ_and_are_never_zero():
    seeds = [simulated(Case("seed", {}), np.full(1, u).reshape)["Out_out0"].item() for u in (1e-300, 0.5, 1 - 1e-16)]
    assert 0 < seeds[0] < seeds[1] < seeds[2]


@pytest.mark.parametrize("case", EMPTY, ids=name)
def test_empty_holds_nothing_plausible(case):
    assert_like_paddle(case, unspecified="Out")
    assert not (abs(simulated(case)["Out_out0"]) < 1e6).any()


def pinned(case):
    """The values of the case's inputs, by slot."""
    values = case.build()[1]
    return {slot: [value for name, value in values.items() if name.startswith(f"{slot}_")] for slot in case.inputs}


def assert_updates_as(case, plain):
    """For what Paddle's CPU kernels ignore, the oracle is a plain update that must come to the same."""
    actual = simulated(case)
    for output, expected in by_paddle(plain).items():
        np.testing.assert_allclose(actual[output], expected, 2e-5, 2e-6, err_msg=output)
    return actual


def takes_a_master(case):
    return "multi_precision" in core.get_op_attrs_default_value(case.type.encode())


@pytest.mark.parametrize("case", [*filter(takes_a_master, op_cases.OPTIMIZERS), SKIPPING[-1]], ids=name)
def test_a_master_copy_is_updated_in_place_of_its_parameter(case):
    inputs = pinned(case)
    inputs |= {"MasterParam": inputs["Param"], "Param": [master * 0 for master in inputs["Param"]]}
    actual = assert_updates_as(given(case, "MasterParamOut=MasterParam", {"multi_precision": True}, **inputs), case)
    np.testing.assert_array_equal(actual["MasterParam_0"], actual["Param_0"])


@pytest.mark.parametrize(
    ("case", "attr", "slot"),
    [
        (optimizer("momentum", "Velocity", mu=0.5, **kernel_cases.DECAYED), "rescale_grad", "Grad"),
        (optimizer("adamw", *ADAM, with_decay=True, coeff=0.3), "lr_ratio", "LearningRate"),
    ],
)
def test_an_attribute_that_scales_an_input(case, attr, slot):
    inputs = pinned(case)
    assert_updates_as(given(case, attrs={attr: 0.5}), given(case, **inputs | {slot: inputs[slot][0] / 2}))


@pytest.mark.parametrize(
    ("case", "form"),
    [(Case("uniform_random", {}, shape=[4, 4], diag_num=2), "diag_num"), (einsum("ii->i", (3, 3)), "diagonal")],
)
def test_a_form_that_is_not_covered_is_not_guessed(case, form):
    with pytest.raises(NoKernelError, match=form):
        assert_like_paddle(case, unspecified="Out")


def test_split_along_a_negative_axis_is_left_to_paddle():
    with pytest.raises(NoKernelError, match="negative axis"):
        simulated(Case("split", {"X": X}, "Out*2", axis=-1, num=2))


@pytest.mark.parametrize(
    ("case", "changed"),
    [
        (optimizer("adam", *ADAM), {"Grad_0": np.ones((1, 6), "float32")}),
        (Case("sum", {"X": [X, X]}), {"X_1": np.ones(6, "float32")}),
        (Case("split", {"X": SIGNED}, "Out*2", axis=2, num=2), {"X_0": np.ones((4, 4, 5), "float32")}),
        (Case("select_input", {"X": [ONE, ONE], "Mask": ints(0)}), {"Mask_0": ints(-1)}),
    ],
)
def test_operands_that_numpy_would_accept_and_paddle_would_not(case, changed):
    program, values = case.build()
    with pytest.raises(RunError, match="do not fit"):
        simulate(program, program.blocks[0].ops[:1], values | changed)
