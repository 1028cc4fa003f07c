"""ZeRO with tensors that are too large for one owner, and with accumulators that only owners keep."""

import numpy as np
import paddle
import pytest

from support import descs, feeds
from support.cluster import Cluster
from support.commands import manifest_of, passes, report, rewrite
from support.compare import assert_trains_alike
from support.models.owned import WHOLE_NORMS, lopsided
from support.models.parts import adamw, classify, features, linear, momentum

LARGE = "linear_2.w_0"  # [514, 516], and so just over 1 MiB. Only its second dimension has a factor of 4


def sound(serial, job, precision="float32"):
    cluster = assert_trains_alike(serial, job, precision)
    assert report("check", job)["findings"] == []
    assert report("verify", serial, job, "--updates", 2)["ok"]
    return cluster


def state_bytes(job):
    return [rank["parameter_bytes"] + rank["optimizer_bytes"] for rank in report("stats", job)["ranks"]]


@pytest.mark.parametrize("optimizer", WHOLE_NORMS)
def test_a_sliced_tensor_keeps_the_norm_of_the_whole(model, optimizer):
    serial = model(lopsided(optimizer))
    job = rewrite(serial, "--mesh", "dp=4", "-p", "sharding:stage=3")
    sound(serial, job)
    entry = manifest_of(job)["state"][LARGE]
    assert (entry["dims_mapping"], entry["slices"], manifest_of(job)["format"]) == ([-1, 0], 4, 2)
    assert max(state_bytes(job)) < 0.27 * state_bytes(serial)[0]


def test_a_half_gradient_is_clipped_though_its_squared_norm_overflows(model):
    class InHalf(paddle.nn.ClipGradByNorm):
        def __call__(self, pairs):
            with paddle.static.default_main_program()._optimized_guard([]):
                clipped = self._static_clip([(weight, gradient.astype("float16")) for weight, gradient in pairs])
                return [(weight, gradient.astype("float32")) for weight, gradient in clipped]

    def builder():
        zeros = paddle.nn.initializer.Constant(0)
        weight = paddle.static.create_parameter([8, 2**17], "float32", "weight", default_initializer=zeros)
        return paddle.matmul(features(), weight).sum(1).mean(), paddle.optimizer.SGD(1.0, grad_clip=InHalf(100))

    job = rewrite(model(builder), "--mesh", "dp=2", "-p", "sharding:stage=3")
    assert report("check", job)["findings"] == []
    cluster = Cluster(job)
    cluster.step({"x": np.ones([2, 8], "float32")})  # a gradient of ones, with a norm of 1024
    np.testing.assert_allclose(cluster.state()["weight"], -100 / 1024, rtol=2e-3)


@pytest.mark.parametrize(
    ("mesh", "specs", "precision"),
    [
        ("dp=2", ["sharding:stage=1"], "float32"),
        ("dp=4", ["sharding:stage=2,degree=2", "gradient-merge:steps=2"], "float32"),
        ("dp=2", ["sharding:stage=3,accumulate=replica", "gradient-merge:steps=2"], "float32"),
        ("dp=4", ["amp:level=o2,init_loss_scaling=64", "recompute", "sharding:stage=3,degree=2"], "float16"),
        ("dp=2", ["amp:level=o2,init_loss_scaling=64", "gradient-merge:steps=2", "sharding:stage=2"], "float16"),
    ],
)
def test_slices_combine_with_the_other_passes(model, mesh, specs, precision):
    job = rewrite(model(lopsided()), "--mesh", mesh, *passes(*specs))
    sound(model(lopsided()), job, precision)
    assert manifest_of(job)["state"][f"{LARGE}_moment1_0"]["slices"] == 2


def test_a_tensor_parallel_shard_is_sliced_along_another_dimension(model):
    serial = model(lambda: (classify(linear(linear(features(), 1028).tanh(), 516).tanh()), adamw(clip_norm=0.05)))
    job = rewrite(serial, "--mesh", "dp=2,mp=2", *passes("tensor-parallel", "sharding:stage=3"))
    sound(serial, job)
    assert manifest_of(job)["state"][LARGE]["dims_mapping"] == [1, 0]


def test_tensors_that_owners_can_share_evenly_stay_whole(model):
    def even():
        return classify(linear(linear(linear(features(), 520), 520), 520)), momentum()

    assert manifest_of(rewrite(model(even), "--mesh", "dp=2", "-p", "sharding:stage=3,bucket_mb=0"))["format"] == 1


def test_replicas_start_equal_whatever_they_draw(model):
    job = rewrite(model(lopsided()), "--mesh", "dp=4", "-p", "sharding:stage=2,degree=2")
    assert Cluster(job, seeded=False).state()[LARGE].shape == (514, 516)


@pytest.mark.parametrize("stage", [2, 3])
def test_only_the_owner_accumulates(model, stage):
    serial, merge = model("gpt"), "gradient-merge:steps=2"
    by_owner, by_replica = (
        rewrite(serial, "--mesh", "dp=4", *passes(f"sharding:stage={stage},accumulate={who}", merge))
        for who in ("owner", "replica")
    )

    def accumulators(job):
        programs = [descs.load(job / f"rank{rank}" / "main.pdmodel") for rank in range(4)]
        return [v.name for main in programs for v in main.blocks[0].vars if v.persistable and "@GRAD" in v.name]

    assert sorted(accumulators(by_owner) * 4) == sorted(accumulators(by_replica))
    reductions = [sum(call.kind == "reduce" for call in sound(serial, job).log) for job in (by_owner, by_replica)]
    assert reductions == [2 * 4 * feeds.STEPS, 4 * feeds.STEPS]
