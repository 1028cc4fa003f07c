"""What ranks really allocate. With -s, this prints the figures in docs/passes/pipeline.md."""

import numpy as np
import paddle
import pytest
from paddle import nn

from support.commands import report, rewrite
from support.launcher import played
from support.models.parts import features, linear, momentum

ROWS, WIDTH, LAYERS = 2048, 32, 96
SIDE, MATRICES = 528, 10  # each is just over 1 MiB


def deep():
    hidden = paddle.static.data("x", [-1, 1])
    for size in [1] + [WIDTH] * (LAYERS - 1):
        hidden = paddle.tanh(nn.Linear(size, WIDTH, bias_attr=False)(hidden))
    return hidden.mean(), momentum()


def heavy():
    hidden = features(SIDE)
    for _ in range(MATRICES):
        hidden = paddle.tanh(linear(hidden, SIDE, bias_attr=False))
    return hidden.mean(), paddle.optimizer.SGD(0.1)


def staged(model):
    return rewrite(model(deep), "--mesh", "pp=4", "-p", "pipeline:micro_batches=16")


@pytest.fixture(scope="module")
def measured(model, tmp_path_factory):
    """Paddle cannot reset its peak, so the smaller ones come first."""
    plan = {
        "split": ("peak", rewrite(model(heavy), "--mesh", "mp=4", "-p", "tensor-parallel"), []),
        "sliced": ("peak", rewrite(model(heavy), "--mesh", "dp=4", "-p", "sharding:stage=3"), []),
        "stages": ("peak", staged(model), [{"x": np.ones((16 * ROWS, 1), "float32")}] * 2),
    }
    return played(4, tmp_path_factory.mktemp("peaks"), plan)


@pytest.mark.parametrize("title", ["split", "sliced"])
def test_startup_holds_one_whole_tensor_beside_the_ranks_own_state(measured, title):
    """Paddle frees memory on another thread, so a rank may still hold the tensor before, or more on a busy machine."""
    assert MATRICES / 4 < min(measured[title]) / (4 * SIDE**2) <= MATRICES / 4 + 2.1


def test_each_stage_keeps_only_the_micro_batches_in_flight(model, measured):
    job, peaks = staged(model), measured["stages"]
    counted = [rank["peak_bytes"] for rank in report("stats", job, "--batch", ROWS)["ranks"]]
    saved = LAYERS // 4 * ROWS * WIDTH * 4  # by one micro-batch on one stage: each layer's result, in float32
    print(f"saved by a micro-batch: {saved}, peaks: {peaks}, stats: {counted}")
    # A running pass has temporaries of its own, and Paddle frees them a little late.
    for peak, estimate, in_flight in zip(peaks, counted, (4, 3, 2, 1)):
        assert in_flight - 1 < peak / saved < in_flight + 2
        assert round(estimate / saved) == in_flight
