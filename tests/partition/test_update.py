"""The global norm and the overflow flag, when no rank has every gradient."""

import numpy as np
import pytest

from support import feeds, models
from support.cluster import Cluster
from support.commands import passes, rewrite
from support.compare import assert_trains_alike
from support.models import owned, precision

AMP = "amp:init_loss_scaling=256,decr_every_n_nan_or_inf=1"


def scalar_sums(cluster):
    """How many one-number reductions there were in each update."""
    return sum(call.kind == "all_reduce" and np.prod(call.shape) == 1 for call in cluster.log) / feeds.STEPS


@pytest.mark.parametrize("spelling", owned.SPELLINGS)
@pytest.mark.parametrize("dtypes", [("float32",), ("float32", "float64")], ids=len)
def test_each_squared_norm_crosses_the_group_once(model, spelling, dtypes):
    serial = model(owned.clipped_by(spelling, dtypes))
    cluster = assert_trains_alike(serial, rewrite(serial, "--mesh", "dp=2", "-p", "sharding:stage=2"))
    assert scalar_sums(cluster) == len(dtypes)


@pytest.mark.parametrize("clip", models.CLIPS)
@pytest.mark.parametrize("sharding", [(), ("sharding:stage=2",)], ids=["alone", "sharded"])
def test_pieces_are_summed_and_a_replica_counts_once(model, clip, sharding):
    serial = model(models.with_optimizer("sgd", clip))
    layout = "--mesh", "dp=2,mp=2" if sharding else "mp=2", "--shard", "linear_2.w_0=-,mp"
    assert_trains_alike(serial, rewrite(serial, *layout, *passes("tensor-parallel", *sharding)))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_rank_that_owns_nothing_joins_every_collective(model, stage):
    job = rewrite(model("line"), "--mesh", "dp=4", *passes(AMP, f"sharding:stage={stage}"))
    cluster = assert_trains_alike(model("line"), job, "float16")
    assert [any(name.endswith("velocity_0") for name in rank.persistable) for rank in cluster.ranks].count(False) == 2


def test_an_owner_squares_a_gradient_of_norm_5000_in_fp32(model):
    serial, specs = model(precision.steep), passes("amp:level=o2,init_loss_scaling=1", "sharding:stage=2")
    assert_trains_alike(serial, rewrite(serial, "--mesh", "dp=2", *specs), "float16")


@pytest.mark.parametrize("specs", [(AMP, "sharding:stage=2"), ("sharding:stage=3", AMP, "gradient-merge:steps=2")])
def test_an_inf_in_one_owners_gradient_makes_every_rank_skip_and_lower_its_scale(model, specs):
    serial = model("mlp")
    cluster, batches = Cluster(rewrite(serial, "--mesh", "dp=2", *passes(*specs))), feeds.batches(serial)
    cluster.step(batches[0])
    before = cluster.state()

    def spoil(call, results):
        if call.kind == "reduce" and call.root == 1:
            results[1].flat[0] = np.inf

    cluster.on_collective = spoil
    cluster.step(batches[1])
    np.testing.assert_equal(cluster.state(), before)
    assert [rank["loss_scaling"].item() for rank in cluster.ranks] == pytest.approx([256 * 0.8] * 2)

    cluster.on_collective = None
    cluster.step(batches[2])
    after = cluster.state()["linear_0.w_0"]
    assert np.isfinite(after).all()
    assert not np.array_equal(after, before["linear_0.w_0"])
