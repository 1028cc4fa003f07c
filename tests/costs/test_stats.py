"""`meshpass stats`, against figures worked out by hand and against real Paddle."""

import math

import paddle
import pytest

from support import feeds
from support.cluster import Cluster
from support.commands import passes, report, rewrite, run
from support.models.parts import classify, features, linear, momentum
from support.peak import real_peak
from support.tamper import Tampered

WEIGHTS = 100 * 200


def one_matmul():
    return paddle.mean(linear(features(100), 200, bias_attr=False)), paddle.optimizer.Adam()


def rows_merged():
    rows = features(32, 8).reshape([-1, 8])
    for _ in range(10):
        rows = paddle.tanh(linear(rows, 8))
    return classify(rows.reshape([-1, 32, 8])), momentum()


def test_one_matmul(model):
    stats = report("stats", model(one_matmul), "--batch", 50)
    (rank,) = stats["ranks"]
    assert (stats["parameters"], stats["ops_by_type"]["matmul_v2"]) == (WEIGHTS, 1)
    assert stats["ops_by_role"] == {"forward": 2, "backward": 3, "optimize": 1}
    assert (rank["parameter_bytes"], rank["gradient_bytes"]) == (4 * WEIGHTS, 4 * WEIGHTS)
    assert rank["optimizer_bytes"] == 2 * 4 * WEIGHTS + 3 * 4  # moments, beta powers and the learning rate
    assert stats["flops"] == pytest.approx(2 * (2 * 50 * WEIGHTS) + 12 * WEIGHTS, rel=0.01)


def test_masters_count_as_optimizer_state_and_accumulators_as_gradients(model):
    job = rewrite(model(one_matmul), *passes("amp:level=o2,dtype=bfloat16", "gradient-merge:steps=2"))
    (rank,) = report("stats", job)["ranks"]
    assert (rank["parameter_bytes"], rank["gradient_bytes"]) == (2 * WEIGHTS, (4 + 2) * WEIGHTS)
    assert rank["optimizer_bytes"] == pytest.approx(3 * 4 * WEIGHTS, abs=32)


def test_an_all_reduce_sends_twice_the_share_of_the_other_ranks(model):
    job = rewrite(model(one_matmul), "--mesh", "dp=4", *passes("data-parallel", "gradient-merge:steps=8"))
    ring = {"collectives": 1, "payload_bytes": 4 * WEIGHTS, "sent_bytes": 6 * WEIGHTS}
    assert [rank["rings"] for rank in report("stats", job)["ranks"]] == [{"1": ring}] * 4


def test_the_traffic_is_what_crosses_the_rings_in_a_real_update(model):
    pipeline = passes("tensor-parallel", "recompute", "sharding:stage=3", "gradient-merge:steps=2")
    job = rewrite(model("gpt"), "--mesh", "dp=2,mp=2", *pipeline)
    cluster = Cluster(job)
    cluster.step(feeds.batches(model("gpt"))[0])
    for rank in report("stats", job, "--batch", feeds.BATCH // 4)["ranks"]:
        calls = [call for call in cluster.log if rank["rank"] in call.group]
        assert sum(ring["collectives"] for ring in rank["rings"].values()) == len(calls)
        assert sum(ring["payload_bytes"] for ring in rank["rings"].values()) == sum(
            4 * math.prod(c.shape) for c in calls
        )


def test_the_peak_is_the_fullest_ranks(model):
    stats = report("stats", rewrite(model("mlp"), "--mesh", "dp=4", "-p", "sharding:stage=3"))
    peaks = [rank["peak_bytes"] for rank in stats["ranks"]]
    assert stats["peak_bytes"] == max(peaks) > min(peaks)


def test_an_open_size_need_not_be_the_batch(model):
    peak = report("stats", model(rows_merged), "--batch", 256)["peak_bytes"]
    assert peak == pytest.approx(real_peak(model(rows_merged), 256, steps=1), rel=0.2)


def test_it_says_which_ops_it_could_not_cost(model, tmp_path):
    edited = Tampered(model("while_loop"), tmp_path / "edited")
    edited.ops("matmul_v2")[0].type = "my_matmul"
    assert report("stats", edited.save())["uncosted"].keys() >= {"my_matmul", "while"}
    assert "1 my_matmul" in run("stats", edited.folder).stderr
