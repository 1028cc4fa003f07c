"""amp and master-grad beside the other passes."""

from itertools import permutations

import numpy as np
import pytest

import meshpass
from meshpass.errors import MeshpassError
from support import descs, feeds
from support.cluster import Cluster
from support.commands import contents, passes, refusal, report, rewrite
from support.compare import assert_trains_alike
from support.models.owned import read_between_writes
from support.precision import Written

MESH = "--mesh", "dp=2"
O1 = "amp:init_loss_scaling=256"
DEFERRED, O2 = f"{O1},defer_grad_cast=true", f"{O1},level=o2"
MASTER, RECOMPUTE, PARALLEL, MERGE = "master-grad", "recompute", "data-parallel", "gradient-merge:steps=2"


@pytest.mark.parametrize(
    ("specs", "sent"),
    [
        ([O1], "float32"),
        ([DEFERRED], "float16"),
        ([DEFERRED, RECOMPUTE], "float16"),
        ([RECOMPUTE, DEFERRED], "float16"),
        ([DEFERRED, MASTER], "float32"),
        ([DEFERRED, MERGE], "float32"),
        ([MERGE, DEFERRED], "float32"),
        ([O2], "float16"),
        ([O2, MASTER], "float32"),
    ],
    ids=str,
)
def test_the_dtype_in_which_gradients_cross_the_network(model, specs, sent):
    job = rewrite(model("mlp"), *MESH, *passes(*specs, PARALLEL))
    cluster = assert_trains_alike(model("mlp"), job, "float16")
    assert {call.dtype for call in cluster.log} == {sent}


def test_a_half_sum_that_overflows_on_the_network_skips_the_update(model):
    cluster = Cluster(rewrite(model("mlp"), *MESH, *passes(DEFERRED, PARALLEL)))
    cluster.on_collective = lambda call, results: [result.fill(np.inf) for result in results]
    before = cluster.state()
    cluster.step(feeds.batches(model("mlp"))[0])
    np.testing.assert_equal(cluster.state(), before)


@pytest.mark.parametrize("amp", [O1, DEFERRED, O2])
def test_with_merge_no_gradient_cast_remains(model, amp):
    assert len(Written(rewrite(model("mlp"), *passes(amp, MASTER))).gradient_casts()) == 8
    for specs in [(amp, MERGE), (amp, MASTER, MERGE), (amp, MERGE, MASTER), (MERGE, amp, MASTER)]:
        assert Written(rewrite(model("mlp"), *passes(*specs))).gradient_casts() == [], specs


def test_many_bfloat16_gradients_are_summed_in_fp32(model):
    """A bfloat16 sum stops growing at 256 equal terms."""
    serial, steps = model("line"), 300
    job = rewrite(serial, *passes("amp:dtype=bfloat16,level=o2", f"gradient-merge:steps={steps + 1}"))
    cluster, batch = Cluster(job), feeds.batches(serial)[0]
    for _ in range(steps):
        cluster.micro_step(batch)
    (rank,) = cluster.ranks  # which has checked that main and startup agree on the dtype
    assert rank.dtype("linear_0.w_0@GRAD.merged") == "float32"
    np.testing.assert_allclose(rank["linear_0.w_0@GRAD.merged"], steps * rank["linear_0.w_0@GRAD.bfloat16"], rtol=1e-5)


def test_merge_and_amp_advance_a_schedule_once_for_each_update(model):
    for specs in [(O2, MERGE), (MERGE, O2)]:
        assert_trains_alike(model("schedule"), rewrite(model("schedule"), *passes(*specs)), "float16")


def skeleton(job):
    """What the job computes, without the marks that say who made each op."""
    return tuple((op.type, *descs.operands(op)) for op in Written(job).ops)


def test_every_order_trains_alike_or_is_refused_with_one_that_works(model, tmp_path):
    serial, trained = model("mlp"), set()
    loaded = meshpass.load(serial)
    for number, order in enumerate(permutations([O2, MASTER, RECOMPUTE, PARALLEL, MERGE])):
        if order.index(MASTER) < order.index(O2):
            with pytest.raises(MeshpassError, match="This order works: -p amp"):
                meshpass.apply(loaded, order, mesh="dp=2")
            continue
        job = tmp_path / str(number)
        meshpass.save(meshpass.apply(loaded, order, mesh="dp=2"), job)
        if (computation := skeleton(job)) not in trained:
            trained.add(computation)
            assert_trains_alike(serial, job, "float16")


def test_the_order_that_a_refusal_offers_trains_alike(model):
    message = refusal("apply", model("gpt"), *MESH, *passes(MERGE, MASTER, PARALLEL, RECOMPUTE, O2), lines=2)
    offered = message.partition("This order works: ")[2].split()
    assert_trains_alike(model("gpt"), rewrite(model("gpt"), *MESH, *offered), "float16")


@pytest.mark.parametrize("name", ["gpt", "schedule", "cond"])
@pytest.mark.parametrize("specs", [(O1, MERGE), (MERGE, O2), (O2, MASTER), (DEFERRED, RECOMPUTE)], ids=str)
def test_two_commands_give_the_bytes_of_one(model, name, specs):
    first, second = specs
    in_two = rewrite(rewrite(model(name), "-p", first), *MESH, *passes(second, PARALLEL))
    assert contents(in_two) == contents(rewrite(model(name), *MESH, *passes(first, second, PARALLEL)))


@pytest.mark.parametrize("specs", [[O1], [DEFERRED], [O2], [O2, MASTER], [O2, MASTER, MERGE]], ids=str)
def test_op_role_var_names_what_each_op_really_touches(model, specs):
    written = Written(rewrite(model("gpt"), *passes(*specs)))
    handed_over = []
    for op in written.ops:
        names = list(descs.attribute(op, "op_role_var", []))
        assert written.dtypes.keys() >= set(names)
        if op.type == "adamw":
            assert names == descs.inputs(op)["Param"] + descs.inputs(op)["Grad"]
        elif descs.attribute(op, "op_role") == 1:
            assert set(names[1::2]) <= {name for slot in op.outputs for name in slot.arguments}
            handed_over += names[::2]
    assert sorted(handed_over) == sorted(v.name for v in written.main.blocks[0].vars if v.is_parameter)


def test_a_layer_between_two_writes_reads_a_fresh_half_parameter(model):
    serial = model(read_between_writes)
    assert report("verify", serial, rewrite(serial, "-p", "amp:level=o2,dtype=bfloat16"))["ok"]
