"""`meshpass stats`, against figures worked out by hand and against real Paddle."""

import math

import paddle
import pytest
from paddle.jit.dy2static.program_translator import convert_to_static

from support import feeds
from support.cluster import Cluster
from support.commands import passes, refusal, report, rewrite, run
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


def merged_rows_of_tokens():
    """A language model's head, whose rows are counted by `shape` ops."""

    def forward(x):
        batch, length, width = x.shape
        hidden = paddle.tanh(linear(x.reshape([batch * length, width]), 256))
        return linear(hidden, 512).reshape([batch, length, -1])

    losses = (convert_to_static(forward)(features(32, 8)) ** 2).mean(-1)
    return paddle.masked_select(losses, losses >= 0).mean(), momentum()


def test_costs_follow_sizes_that_the_model_computes(model):
    stats = report("stats", model(merged_rows_of_tokens), "--batch", 16)
    assert stats["unknown_sizes"] == []
    assert stats["flops"] == pytest.approx(2 * 16 * 32 * (2 * 8 * 256 + 3 * 256 * 512), rel=0.02)
    real = real_peak(model(merged_rows_of_tokens), 16, steps=1)
    assert stats["peak_bytes"] == pytest.approx(real, rel=0.25)
    run("stats", model(merged_rows_of_tokens), "--batch", 16, "--max-memory", real // 2, status=1)


def open_length():
    return paddle.mean(paddle.tanh(linear(features(-1, 8), 8))), momentum()


def distinct_values():
    x = features()
    return paddle.mean(paddle.tanh(linear(x, 8))) * paddle.unique(x).mean(), momentum()


def fed_length():
    length = paddle.static.data("length", [1], "int32")
    return paddle.mean(paddle.tanh(linear(features(), 8))) * paddle.rand(length).mean(), momentum()


@pytest.mark.parametrize(
    ("builder", "tensor", "way_out"),
    [
        (open_length, "x", "-p set-shape"),
        (distinct_values, "unique_0.tmp_0", "unique, is not in the op table"),
        (fed_length, "uniform_0.tmp_0", "uniform_random, takes it from values of the run"),
    ],
)
def test_a_size_that_cannot_be_known_is_named_and_passes_no_budget(model, builder, tensor, way_out):
    serial = model(builder)
    assert tensor in report("stats", serial, "--batch", 4)["unknown_sizes"]
    messages = [
        run("stats", serial, "--batch", 4).stderr,
        run("apply", serial, "-p", "recompute", "--batch", 4).stderr,
        refusal("stats", serial, "--batch", 4, "--max-memory", "1GB"),
        refusal("apply", serial, "--batch", 4, "--max-memory", "1GB"),
        refusal("apply", serial, "-p", "recompute:budget=1GB", "--batch", 4),
    ]
    for message in messages:
        assert f"size of {tensor} [" in message and way_out in message


def test_set_shape_makes_the_sizes_known(model):
    fixed = passes("set-shape:shape=-1+5+8", "recompute:budget=1GB")
    costs = report("apply", model(open_length), *fixed, "--batch", 4, "--max-memory", "1GB")["costs"]
    assert (costs["before"]["unknown_sizes"], costs["after"]["unknown_sizes"]) == (["x"], [])


def test_startup_holds_the_state_of_each_rank(model):
    assert report("stats", model(one_matmul))["startup_peak_bytes"] == 3 * 4 * WEIGHTS + 3 * 4
    assert report("stats", model(one_matmul) / "main.pdmodel")["startup_peak_bytes"] is None
    assert "startup" in run("stats", model(one_matmul)).stdout


def wide_pair():
    return paddle.mean(linear(paddle.tanh(linear(features(256), 256)), 256)), paddle.optimizer.SGD()


def test_the_memory_limit_holds_for_startup_too(model):
    """A rank draws each weight whole, and keeps an eighth of it."""
    job = rewrite(model(wide_pair), "--mesh", "mp=8", "-p", "tensor-parallel")
    stats = report("stats", job, "--batch", 1)
    assert stats["peak_bytes"] < 4 * 256 * 256 < stats["startup_peak_bytes"]
    assert "in startup" in run("stats", job, "--batch", 1, "--max-memory", 4 * 256 * 256, status=1).stderr
    run("stats", job, "--batch", 1, "--max-memory", stats["startup_peak_bytes"])
