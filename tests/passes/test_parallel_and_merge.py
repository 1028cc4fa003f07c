"""data-parallel and gradient-merge together."""

from collections import Counter

import numpy as np
import pytest

from support import descs, feeds
from support.cluster import Cluster
from support.commands import SHARED, contents, manifest_of, needs_shared, passes, rewrite
from support.compare import assert_trains_alike

MESH = "--mesh", "dp=2"
PARALLEL, MERGE = "data-parallel", "gradient-merge:steps=2"


@pytest.mark.parametrize("name", ["gpt", "finetune", "schedule", "cond", "while_loop"])
def test_the_job_trains_as_the_serial_program(model, name):
    assert_trains_alike(model(name), rewrite(model(name), *MESH, *passes(PARALLEL, MERGE)))


def test_the_other_order_trains_alike_with_rings_and_the_legacy_target(model):
    specs = passes(MERGE, f"{PARALLEL}:bucket_mb=0,rings=3")
    cluster = assert_trains_alike(model("mlp"), rewrite(model("mlp"), *MESH, *specs, "--target", "legacy"))
    assert {call.ring for call in cluster.log} == {1, 2, 3}


@pytest.mark.parametrize("order", [(PARALLEL, MERGE), (MERGE, PARALLEL)])
def test_only_the_updating_micro_step_sends_and_it_sends_the_unscaled_sum(model, order):
    serial = model("mlp")
    cluster, batch = Cluster(rewrite(serial, *MESH, *passes(*order))), feeds.batches(serial)[0]
    sums, calls_so_far = [], []
    cluster.on_collective = lambda call, results: sums.append(results[0].copy())
    for _ in range(4):
        cluster.micro_step(batch, split=False)
        calls_so_far.append(len(cluster.log))
    assert calls_so_far == [0, 1, 1, 2]

    # Scaling before the sum would flush tiny gradients to zero.
    alone = Cluster(serial)
    alone.step(batch)
    (rank,) = alone.ranks
    (fuse,) = (op for op in descs.every_op(cluster.ranks[0].main) if op.type == "coalesce_tensor")
    parts = descs.inputs(fuse)["Input"]
    assert len(parts) == sum(f"{name}@GRAD" in rank for name in rank.persistable)
    start = 0
    for part in parts:
        gradient = rank[part.partition("@GRAD")[0] + "@GRAD"].ravel()
        np.testing.assert_allclose(sums[0][start : start + gradient.size], 4 * gradient, rtol=1e-5)
        start += gradient.size + -gradient.size % 64  # each part is padded to 256 bytes
    assert start == sums[0].size


@pytest.mark.parametrize("name", ["gpt", "finetune", "schedule", "cond", "while_loop"])
def test_two_commands_give_the_bytes_of_one(model, name):
    in_two = rewrite(rewrite(model(name), "-p", MERGE), *MESH, "-p", PARALLEL)
    in_one = rewrite(model(name), *MESH, *passes(MERGE, PARALLEL))
    assert contents(in_two) == contents(in_one)


def test_the_programs_alone_hold_all_that_the_second_pass_needs(model):
    first = rewrite(model("schedule"), "-p", MERGE)
    in_two = rewrite(first / "main.pdmodel", "--startup", first / "startup.pdmodel", *MESH, "-p", PARALLEL)
    in_one = rewrite(model("schedule"), *MESH, *passes(MERGE, PARALLEL))
    assert contents(in_two, "*.pdmodel") == contents(in_one, "*.pdmodel")
    assert manifest_of(in_two)["micro_steps"] == 2


@needs_shared
def test_the_published_resnet_reduces_and_schedules_once_for_each_update():
    main, startup = (SHARED / f"public/train_resnet_momentum_nccl_{which}.desc" for which in ("main", "startup"))
    job = rewrite(main, "--startup", startup, *MESH, *passes(f"{PARALLEL}:bucket_mb=0", MERGE))
    program = descs.load(job / "rank1/main.pdmodel")
    (gate,) = filter(descs.has_sub_block, program.blocks[0].ops)
    update = program.blocks[descs.attribute(gate, "sub_block")].ops

    reduced = Counter(descs.inputs(op)["x"][0] for op in update if op.type == "all_reduce")
    assert (len(reduced), set(reduced.values())) == (161, {1})
    assert sum(op.type == "all_reduce" for op in descs.every_op(program)) == 161
    assert sum(op.type == "momentum" for op in update) == 161

    def ticks(ops):
        return sum(op.type == "increment" and descs.outputs(op)["Out"] == ["@LR_DECAY_COUNTER@"] for op in ops)

    assert ticks(update) == ticks(descs.every_op(program)) == 1
