"""What the tests of recompute share."""

import numpy as np
import paddle

from support import descs, feeds
from support.cluster import loss_name
from support.commands import rewrite


def recomputed(serial, options=""):
    return rewrite(serial, "-p", f"recompute:{options}" if options else "recompute")


def main_ops(folder, op_type=None):
    return [op for op in descs.load(folder / "main.pdmodel").blocks[0].ops if op_type in (None, op.type)]


def replays(job):
    return [op for op in main_ops(job) if descs.attribute(op, "meshpass.recomputed")]


def replayed_types(job):
    return [op.type for op in replays(job)]


def train_whole(folder, batches):
    """The losses and the final state from Paddle's own executor, which frees values and reorders ops."""
    paddle.enable_static()
    main, startup = (
        paddle.static.Program.parse_from_string((folder / f"{name}.pdmodel").read_bytes())
        for name in ("main", "startup")
    )
    executor, scope = paddle.static.Executor(paddle.CPUPlace()), paddle.static.Scope()
    loss = loss_name(descs.load(folder / "main.pdmodel"))
    executor.run(startup, scope=scope)
    losses = [executor.run(main, batch, [loss], scope=scope)[0] for batch in batches]
    names = [variable.name for variable in startup.list_vars() if variable.persistable]
    return losses, {name: np.array(scope.find_var(name).get_tensor()) for name in names}


def assert_identical(serial, job, batches=None):
    """A replay repeats the same arithmetic, so not one bit may differ."""
    batches = batches or feeds.batches(serial)
    np.testing.assert_equal(train_whole(job, batches), train_whole(serial, batches))
