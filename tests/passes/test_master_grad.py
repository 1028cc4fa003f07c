"""master-grad on models that are half by themselves. Its work after amp is in test_amp_combined.py."""

from itertools import cycle, permutations

import numpy as np
import pytest

from support import descs, feeds
from support.cluster import Cluster
from support.commands import passes, refusal, rewrite, run
from support.compare import TOLERANCES, distance, serial_run
from support.models import CLIPS, DECAYS, OPTIMIZERS
from support.models.precision import stored_in
from support.precision import Written

MASTER, MERGE = "master-grad", "gradient-merge:steps=2"
WEIGHTS = "create_parameter_0.w_0", "create_parameter_1.w_0"
UPDATE = "adamw", "global_norm", "l2"


def assert_trains_as_fp32(model, dtype, update, *arguments):
    """The oracle is the same model built in fp32."""
    twin = serial_run(model(stored_in("float32", *update)))
    job = rewrite(model(stored_in(dtype, *update)), *arguments)
    cluster, (loss_tolerance, tolerance) = Cluster(job), TOLERANCES[dtype]
    np.testing.assert_allclose([cluster.step(batch) for batch in twin.batches], twin.losses, rtol=loss_tolerance)
    for name in WEIGHTS:
        master = cluster.state()[name]
        assert distance(master, twin.end[name]) < tolerance * twin.yardsticks[name]
        assert cluster.ranks[0].dtype(name) == dtype
        np.testing.assert_allclose(cluster.ranks[0][name], master, rtol=2**-7, atol=2**-24)
    return cluster, Written(job)


@pytest.mark.parametrize("update", list(zip(OPTIMIZERS, cycle(CLIPS), cycle(DECAYS))), ids="-".join)
def test_the_whole_update_goes_to_fp32(model, update):
    _, written = assert_trains_as_fp32(model, "float16", update, "-p", MASTER)
    assert written.dtypes_in("X", "squared_l2_norm", "clip_by_norm", "clip") == {"float32"}


def test_bfloat16_gradients_are_reduced_in_fp32(model):
    cluster, _ = assert_trains_as_fp32(model, "bfloat16", UPDATE, "--mesh", "dp=2", *passes(MASTER, "data-parallel"))
    assert {call.dtype for call in cluster.log} == {"float32"}


@pytest.mark.parametrize("order", list(permutations([MASTER, MERGE])), ids=str)
def test_with_merge_the_accumulator_takes_the_half_gradient(model, order):
    _, written = assert_trains_as_fp32(model, "float16", UPDATE, *passes(*order))
    assert written.gradient_casts() == []


@pytest.mark.parametrize("order", list(permutations([MASTER, MERGE, "amp:init_loss_scaling=256"])), ids=str)
def test_amp_adds_loss_scaling_in_any_order(model, order):
    cluster, written = assert_trains_as_fp32(model, "float16", UPDATE, *passes(*order))
    assert written.dtypes_in("X", "check_finite_and_unscale") == {"float32"}
    before, batch = cluster.state(), feeds.batches(model(stored_in("float32", *UPDATE)))[0]
    cluster.step(batch | {"x": batch["x"] * 1e6})
    np.testing.assert_equal(cluster.state(), before)


@pytest.mark.parametrize("specs", [(MASTER, "recompute"), ("recompute", MASTER)], ids=str)
def test_each_cast_follows_its_gradients_writer(model, specs):
    written = Written(rewrite(model("mlp"), *passes("amp:level=o2", *specs)))
    ops = written.main.blocks[0].ops
    position = {}
    for index, op in enumerate(ops):
        for name in (name for slot in op.outputs for name in slot.arguments):
            position.setdefault(name, index)
    assert len(written.gradient_casts()) == 8
    for source, target in written.gradient_casts():
        assert position[target] == position[source] + 1
        assert descs.attribute(ops[position[target]], "op_role") == 1


def test_a_second_time_changes_nothing_and_says_so(model):
    result = run("apply", model(stored_in("float16", *UPDATE)), *passes(MASTER, MASTER))
    assert "fp32 already" in result.output


def test_half_parameters_with_no_master_are_refused(model):
    serial = model(stored_in("float16", multi_precision=False))
    assert "multi_precision=True" in refusal("apply", serial, "-p", MASTER)


def test_an_fp32_program_is_refused(model):
    assert "Put -p amp before" in refusal("apply", model("mlp"), "-p", MASTER)
