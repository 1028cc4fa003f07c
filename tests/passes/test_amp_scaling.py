"""Loss scaling, and steps that overflow."""

from itertools import cycle

import numpy as np
import pytest

from support import descs, feeds
from support.cluster import Cluster
from support.commands import passes, rewrite
from support.compare import assert_trains_alike
from support.models import CLIPS, DECAYS, OPTIMIZERS, precision, with_optimizer
from support.precision import Written

O2, MERGE = "amp:init_loss_scaling=256,level=o2", "gradient-merge:steps=2"
STATIC = "amp:use_dynamic_loss_scaling=false,init_loss_scaling="
UPDATES = list(zip(OPTIMIZERS, cycle(CLIPS), cycle(DECAYS)))


def overflowing(batch):
    """One sample holds a value that fp32 can, and float16 cannot."""
    x = batch["x"].copy()
    x[0, 0] = 1e6
    return batch | {"x": x}


def assert_skips_and_goes_on(serial, job):
    """After a good step and an overflow, the job must be where it would be with the good step alone."""
    first, second, _ = feeds.batches(serial)
    disturbed, calm = Cluster(job), Cluster(job)
    for cluster in (disturbed, calm):
        cluster.step(first)
    disturbed.step(overflowing(second))
    before = calm.state()
    np.testing.assert_equal(disturbed.state(), before)
    for cluster in (disturbed, calm):
        cluster.step(second)
    np.testing.assert_equal(disturbed.state(), calm.state())
    assert not np.array_equal(calm.state()["linear_0.w_0"], before["linear_0.w_0"])
    return disturbed


@pytest.mark.parametrize("update", UPDATES, ids="-".join)
def test_every_optimizer_gets_unscaled_gradients_and_sits_out_an_overflow(model, update):
    serial = model(with_optimizer(*update))
    assert_trains_alike(serial, rewrite(serial, "-p", O2), "float16")
    assert_skips_and_goes_on(serial, rewrite(serial, "-p", O2))


@pytest.mark.parametrize("amp", ["amp:init_loss_scaling=256", O2, f"{STATIC}1"])
@pytest.mark.parametrize("order", [1, -1], ids=["amp first", "merge first"])
def test_an_overflow_in_one_micro_step_of_one_replica_is_skipped_by_all_and_cleared(model, amp, order):
    job = rewrite(model("mlp"), "--mesh", "dp=2", *passes(*[amp, "data-parallel", MERGE][::order]))
    assert_skips_and_goes_on(model("mlp"), job)


@pytest.mark.parametrize("order", [1, -1], ids=["amp first", "merge first"])
def test_all_replicas_move_the_scale_once_for_each_update(model, order):
    specs = [f"{O2},decr_every_n_nan_or_inf=1,decr_ratio=0.5", "data-parallel", MERGE][::order]
    cluster = Cluster(rewrite(model("mlp"), "--mesh", "dp=2", *passes(*specs)))
    cluster.step(overflowing(feeds.batches(model("mlp"))[0]))
    assert [rank["loss_scaling"].item() for rank in cluster.ranks] == [128, 128]


def scales(model, options, overflows):
    cluster = Cluster(rewrite(model("mlp"), "-p", f"amp:init_loss_scaling=256,{options}"))
    batch, seen = feeds.batches(model("mlp"))[0], []
    for overflow in overflows:
        cluster.step(overflowing(batch) if overflow else batch)
        seen.append(cluster.ranks[0]["loss_scaling"].item())
    return seen


def test_the_scale_grows_and_shrinks_as_the_options_say(model):
    options = "incr_every_n_steps=3,incr_ratio=4,decr_ratio=0.5"
    assert scales(model, options, [0, 0, 0, 1, 0, 1, 1]) == [256, 256, 1024, 1024, 1024, 1024, 512]


@pytest.mark.parametrize("options", ["stop_update=true,incr_every_n_steps=1", "use_dynamic_loss_scaling=false"])
def test_a_frozen_or_static_scale_stays(model, options):
    assert scales(model, options, [0, 1, 1, 1]) == [256] * 4


def test_a_scale_that_is_too_large_shrinks_until_training_starts(model):
    amp = "amp:init_loss_scaling=1e10,decr_every_n_nan_or_inf=1,decr_ratio=0.001"
    cluster, batch = Cluster(rewrite(model("mlp"), "-p", amp)), feeds.batches(model("mlp"))[0]
    losses = [cluster.step(batch) for _ in range(4)]
    assert losses[0] == losses[1] == losses[2] > losses[3]


@pytest.mark.parametrize("scale", [128, 1])
def test_a_static_scale_trains_and_skips_and_1_adds_no_scaling_op(model, scale):
    job = rewrite(model("mlp"), "-p", f"{STATIC}{scale}")
    assert_trains_alike(model("mlp"), job, "float16")
    assert_skips_and_goes_on(model("mlp"), job)
    scaling = Written(job).of_type("elementwise_mul", "check_finite_and_unscale", "update_loss_scaling")
    assert [op.type for op in scaling] == ([] if scale == 1 else ["elementwise_mul", "check_finite_and_unscale"])


@pytest.mark.parametrize(
    ("builder", "dtype"), [(precision.half_loss, "float16"), (precision.stored_in("float64"), "float64")]
)
def test_a_loss_that_is_not_fp32_is_cast(model, builder, dtype):
    job = rewrite(model(builder), "-p", "amp:init_loss_scaling=256")
    cluster, written = assert_trains_alike(model(builder), job, "float16"), Written(job)
    assert written.dtypes[cluster.loss] == dtype
    (scaled,) = written.of_type("elementwise_mul")
    assert (cluster.loss, descs.inputs(scaled)["X"][0]) in written.casts()
