"""Paddle 2.6.2's own passes, for rank 0 of dp=8. Prints the CPU seconds that they alone take.

python peer.py LAYERS

Left out of the figure: Paddle's import, building the model, its backward pass and its optimizer ops.
"""

# ruff: noqa: E402

import logging
import os
import sys
import time
from contextlib import ExitStack
from unittest.mock import patch

RANKS = list(range(8))
ADDRESSES = [f"127.0.0.1:{7000 + rank}" for rank in RANKS]  # Paddle wants names for the ranks; it opens none
os.environ |= {
    "PADDLE_TRAINER_ID": "0",
    "PADDLE_TRAINERS_NUM": str(len(RANKS)),
    "PADDLE_CURRENT_ENDPOINT": ADDRESSES[0],
    "PADDLE_TRAINER_ENDPOINTS": ",".join(ADDRESSES),
}

import model
import paddle
from paddle.distributed.auto_parallel.static import dist_context, parallelizer_v2, planner_v2, process_group
from paddle.distributed.fleet import auto
from paddle.static.amp import fp16_lists


class Stopwatch:
    def __init__(self):
        self.seconds = 0.0

    def counting(self, function, sign=1):
        def counted(*arguments, **options):
            start = time.process_time()
            try:
                return function(*arguments, **options)
            finally:
                self.seconds += sign * (time.process_time() - start)

        return counted


def strategy():
    chosen = auto.Strategy()
    for part in (chosen.amp, chosen.recompute, chosen.sharding, chosen.gradient_merge):
        part.enable = True
    chosen.sharding.stage, chosen.sharding.degree, chosen.gradient_merge.k_steps = 2, len(RANKS), 4
    return chosen


def parallelise(main, startup, feeds, loss):
    inputs = {"inputs": [feeds["tokens"], feeds["positions"]], "labels": [feeds["labels"]]}
    context = dist_context.DistributedContext(
        main, startup, model.AdamW(), [loss], inputs, {"loss": [loss]}, None, strategy()
    )
    planner = planner_v2.Planner("train", context)
    planner.plan()
    parallelizer_v2.Parallelizer("train", planner.completer, context).parallel(0)


def seconds(layers):
    main, startup, mesh = paddle.static.Program(), paddle.static.Program(), auto.ProcessMesh(RANKS, ["dp"])
    process_group.new_process_group(RANKS)
    with paddle.static.program_guard(main, startup):
        feeds = model.declare_feeds()
        for feed in feeds.values():
            auto.shard_tensor(feed, mesh, ["dp", None])
        loss = model.loss_of(feeds, layers, auto.recompute)
    dist_context.get_default_distributed_context().data_parallel = True

    watch, unsupported = Stopwatch(), fp16_lists._get_sys_unsupported_list
    with ExitStack() as patches:
        # A CPU build has no float16 kernels, so AMP would have nothing to do.
        as_on_a_gpu = lambda dtype: ("GPU", set(), unsupported(dtype)[2])  # noqa: E731
        patches.enter_context(patch.object(fp16_lists, "_get_sys_unsupported_list", as_on_a_gpu))
        for owner, name in ((parallelizer_v2, "append_backward"), (paddle.optimizer.Optimizer, "apply_gradients")):
            patches.enter_context(patch.object(owner, name, watch.counting(getattr(owner, name), -1)))
        watch.counting(parallelise)(main, startup, feeds, loss)
    return watch.seconds


if __name__ == "__main__":
    logging.disable(logging.INFO)
    paddle.enable_static()
    print(seconds(int(sys.argv[1])))
