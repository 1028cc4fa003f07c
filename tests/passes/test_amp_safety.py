"""What half precision or a loss scale would silently spoil."""

import numpy as np
import pytest

from support import descs, feeds
from support.cluster import Cluster
from support.commands import passes, refusal, rewrite, run
from support.compare import assert_trains_alike
from support.half import HALF
from support.models import hooks, precision
from support.precision import Written

O1, O2 = "amp:init_loss_scaling=1024", "amp:init_loss_scaling=1024,level=o2"
BFLOAT16 = "amp:dtype=bfloat16,level=o2"
HOOKS = {name: hooks.hooked(name) for name in hooks.LINEAR_HOOKS | hooks.OTHER_HOOKS}
RECORDERS = {"during": hooks.recorded("during"), "after": hooks.recorded("after"), "copied": hooks.copied}
READERS = HOOKS | RECORDERS | {builder.__name__: builder for builder in (hooks.error_clip, hooks.partly_by_hand)}


def trained(model, builder, *arguments, **options):
    job = rewrite(model(builder), *arguments)
    assert_trains_alike(model(builder), job, "bfloat16" if BFLOAT16 in arguments else "float16", **options)
    return job


@pytest.mark.parametrize("amp", [O1, O2], ids=["o1", "o2"])
@pytest.mark.parametrize("name", READERS)
def test_whatever_reads_a_gradient_gives_the_serial_result(model, name, amp):
    assert Written(trained(model, READERS[name], "-p", amp)).heavy_dtypes() == {"float16"}


@pytest.mark.parametrize("name", ["error_clip", "partly_by_hand", "during"])
def test_check_and_verify_pass_such_a_job(model, name):
    job = rewrite(model(READERS[name]), "-p", O1)
    run("check", job)
    run("verify", model(READERS[name]), job)


@pytest.mark.parametrize("name", hooks.LINEAR_HOOKS)
def test_a_linear_hook_keeps_the_scaled_gradient(model, name):
    assert not Written(rewrite(model(HOOKS[name]), "-p", O1)).of_type("elementwise_div")


@pytest.mark.parametrize("amp", [O1, O2, "amp:use_dynamic_loss_scaling=false,init_loss_scaling=1"])
def test_a_second_backward_pass_is_scaled_and_the_first_is_not(model, amp):
    trained(model, hooks.gradient_penalty, "-p", amp)


@pytest.mark.parametrize(
    ("mesh", "specs"),
    [
        ("dp=1", [O2, "master-grad", "gradient-merge:steps=2"]),
        ("dp=1", ["gradient-merge:steps=2", O1]),
        ("dp=2", [O2, "sharding:stage=2"]),
        ("mp=2", ["tensor-parallel", O1]),
        ("dp=1", [O1, "recompute"]),
    ],
    ids=str,
)
def test_a_hook_sees_true_gradients_beside_other_passes(model, mesh, specs):
    # A hook that is not linear depends on the size of the batch, so each micro-batch is the whole one here.
    run("check", trained(model, hooks.error_clip_in_each_layer, "--mesh", mesh, *passes(*specs), split=False))


@pytest.mark.parametrize("name", ["error_clip", "unknown", "partly_by_hand", *RECORDERS])
def test_an_overflow_changes_nothing_even_where_a_hook_would_hide_it(model, name):
    cluster = Cluster(rewrite(model(READERS[name]), "-p", "amp:init_loss_scaling=1e30"))
    before = cluster.state()
    cluster.step(feeds.batches(model(READERS[name]))[0])
    np.testing.assert_equal(cluster.state(), before)


def test_an_overflow_that_only_a_clip_sees_skips_the_update(model):
    cluster = Cluster(rewrite(model(hooks.clip_of_an_overflow), "-p", "amp:init_loss_scaling=1024"))
    before = cluster.state()
    cluster.step(feeds.batches(model(hooks.clip_of_an_overflow))[0])
    np.testing.assert_equal(cluster.state(), before)


def test_a_hook_inside_a_branch_sees_true_gradients(model):
    assert Written(trained(model, hooks.error_clip_in_a_branch, "-p", O1)).of_type("clip")


def test_a_hook_on_a_float64_gradient_is_refused_with_the_way_out(model):
    message = refusal("apply", model(hooks.error_clip_in_float64), "-p", O1)
    assert "at clip" in message
    assert "dtype=bfloat16" in message


@pytest.mark.parametrize("amp", [O1, O2, BFLOAT16])
@pytest.mark.parametrize(
    "builder",
    [
        *(precision.rotary, precision.rotary_from_a_parameter, precision.rotary_from_a_range),
        *(precision.distance_bias, precision.listed_positions),
    ],
)
def test_positions_are_never_rounded(model, builder, amp):
    assert Written(trained(model, builder, "-p", amp)).heavy_dtypes() & HALF


def test_a_bounded_function_of_positions_meets_the_activations_in_half(model):
    written = Written(rewrite(model(precision.rotary), "-p", O1))
    assert written.dtypes_in("Out", "cos") == {"float32"}
    assert written.dtypes_in("X", "elementwise_mul") >= {"float16"}


@pytest.mark.parametrize("amp", [O1, O2, BFLOAT16])
@pytest.mark.parametrize(
    "builder", [precision.momentum_encoder, precision.momentum_encoder_in_a_branch, precision.state_through_a_matmul]
)
def test_state_that_the_forward_pass_moves_keeps_its_precision(model, builder, amp):
    assert "teacher" not in Written(trained(model, builder, "-p", amp)).half_state()


@pytest.mark.parametrize("amp", [O1, O2, BFLOAT16])
@pytest.mark.parametrize(
    ("builder", "least"),
    [
        (precision.least_mask, precision.LEAST),
        (precision.least_mask_stored, precision.LEAST),
        (precision.least_mask_from_float64, precision.LEAST),
        (precision.mask_of_two_factors, -1e8),
    ],
)
def test_a_mask_that_the_half_type_cannot_hold_keeps_its_value(model, builder, least, amp):
    job = trained(model, builder, "-p", amp)
    cluster, (softmax,) = Cluster(job), Written(job).of_type("softmax")
    cluster.step(feeds.batches(model(builder))[0])
    rounding = 2**-8 if (amp, least) == (BFLOAT16, -1e8) else 1e-6  # bfloat16 holds that one
    assert cluster.ranks[0][descs.inputs(softmax)["X"][0]].min() == pytest.approx(least, rel=rounding)
    assert "float32" not in Written(job).heavy_dtypes()


@pytest.mark.parametrize("amp", [O1, O2])
def test_a_stored_epsilon_is_not_rounded_to_zero(model, amp):
    trained(model, precision.stored_epsilon, "-p", amp)


@pytest.mark.parametrize("level", ["o1", "o2"])
def test_the_area_of_a_box_is_computed_in_fp32(model, level):
    trained(model, precision.box_areas, "-p", f"amp:init_loss_scaling=16,level={level}")
