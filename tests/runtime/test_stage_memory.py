"""What a pipeline's stages really allocate. With -s, this prints the figures in docs/passes/pipeline.md."""

import numpy as np
import paddle
from paddle import nn

from support.commands import report, rewrite
from support.launcher import played
from support.models.parts import momentum

ROWS, WIDTH, LAYERS = 2048, 32, 96


def deep():
    hidden = paddle.static.data("x", [-1, 1])
    for size in [1] + [WIDTH] * (LAYERS - 1):
        hidden = paddle.tanh(nn.Linear(size, WIDTH, bias_attr=False)(hidden))
    return hidden.mean(), momentum()


def test_each_stage_keeps_only_the_micro_batches_in_flight(model, tmp_path):
    job = rewrite(model(deep), "--mesh", "pp=4", "-p", "pipeline:micro_batches=16")
    peaks = played(4, tmp_path, {"peak": ("peak", job, {"x": np.ones((16 * ROWS, 1), "float32")})})["peak"]
    counted = [rank["peak_bytes"] for rank in report("stats", job, "--batch", ROWS)["ranks"]]
    saved = LAYERS // 4 * ROWS * WIDTH * 4  # by one micro-batch on one stage: each layer's result, in float32
    print(f"saved by a micro-batch: {saved}, peaks: {peaks}, stats: {counted}")
    # A running pass has temporaries of its own, and Paddle frees them a little late.
    for peak, estimate, in_flight in zip(peaks, counted, (4, 3, 2, 1)):
        assert in_flight - 1 < peak / saved < in_flight + 2
        assert round(estimate / saved) == in_flight
