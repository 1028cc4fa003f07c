import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

from support import descs, feeds, models
from support.cluster import Cluster, loss_name
from support.compare import serial_run


@pytest.mark.parametrize("name", ["gpt", "schedule", "cond", "while_loop", "sparse_embedding", "lstm"])
def test_the_cluster_agrees_with_paddles_ordinary_executor(model, name):
    folder = model(name)
    main, startup = (
        paddle.static.Program.parse_from_string((folder / f"{which}.pdmodel").read_bytes())
        for which in ("main", "startup")
    )
    executor, scope = paddle.static.Executor(paddle.CPUPlace()), paddle.static.Scope()
    executor.run(startup, scope=scope)
    loss = loss_name(descs.load(folder / "main.pdmodel"))
    losses = [executor.run(main, batch, [loss], scope=scope)[0].item() for batch in feeds.batches(folder)]
    assert serial_run(folder).losses == losses


@pytest.mark.parametrize("optimizer", models.OPTIMIZERS)
def test_each_optimizer_shows_a_doubled_gradient(model, optimizer):
    builder = models.with_optimizer(optimizer)

    def doubled():
        loss, update = builder()
        return loss * 2, update

    plain, wrong = serial_run(model(builder)), serial_run(model(doubled))
    error = np.linalg.norm(wrong.end["linear_0.w_0"] - plain.end["linear_0.w_0"])
    assert error > 0.02 * plain.yardsticks["linear_0.w_0"]


def test_the_global_norm_clip_acts_on_some_steps_only(model):
    folder = model(models.with_optimizer("sgd", "global_norm"))
    cluster, clipped = Cluster(folder), set()
    (rank,) = cluster.ranks
    (norm,) = (descs.outputs(op)["Out"][0] for op in rank.main.blocks[0].ops if op.type == "sqrt")
    for batch in feeds.batches(folder):
        cluster.step(batch)
        clipped.add(rank[norm].item() > models.CLIPS["global_norm"]().clip_norm)
    assert clipped == {True, False}


def test_the_oracle_does_not_import_meshpass():
    script = "import sys, support.compare, support.models; sys.exit('meshpass' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1]).returncode == 0
