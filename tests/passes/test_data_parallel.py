import numpy as np
import pytest

from support import descs, feeds, models
from support.cluster import Cluster, divide
from support.commands import passes, refusal, report, rewrite, run
from support.compare import assert_trains_alike
from support.models.parts import momentum


def parallel(serial, options="", *more, dp=2):
    return rewrite(serial, "--mesh", f"dp={dp}", "-p", f"data-parallel:{options}", *more)


def one_step(serial, job):
    cluster = Cluster(job)
    cluster.step(feeds.batches(serial)[0])
    return cluster


def trained_parameters(serial):
    reads = map(descs.inputs, descs.every_op(descs.load(serial / "main.pdmodel")))
    return [slots["Param"][0] for slots in reads if "Param" in slots]


@pytest.mark.parametrize("name", ["mlp", "finetune", "derived_weight", "gpt", "schedule", "cond", "while_loop", "lstm"])
def test_the_job_trains_as_the_serial_program(model, name):
    assert_trains_alike(model(name), parallel(model(name)))


@pytest.mark.parametrize("choice", [("adam", "norm", "l2"), ("lamb", "value", "l1"), ("sgd", "global_norm", "l1")])
def test_clip_and_decay_read_the_averaged_gradient(model, choice):
    serial = model(models.with_optimizer(*choice))
    assert_trains_alike(serial, parallel(serial, "bucket_mb=0"))


def test_more_ranks_than_parameters(model):
    assert_trains_alike(model("line"), parallel(model("line"), dp=4))


@pytest.mark.parametrize("name", ["gpt", "finetune", "derived_weight"])
def test_each_trained_parameter_is_reduced_once_and_no_other(model, name):
    serial = model(name)
    cluster = one_step(serial, parallel(serial, "bucket_mb=0"))
    ops = cluster.ranks[0].main.blocks[0].ops
    reduced = [descs.inputs(op)["x"][0] for op in ops if op.type == "all_reduce"]
    assert sorted(reduced) == sorted(f"{parameter}@GRAD" for parameter in trained_parameters(serial))
    assert len(cluster.log) == len(reduced)


def test_buckets_keep_their_limit_and_alternate_over_the_rings(model):
    serial, limit = model("mlp"), 1200
    cluster = assert_trains_alike(serial, parallel(serial, f"bucket_mb={limit / 2**20},rings=2"))
    calls = cluster.log[: len(cluster.log) // feeds.STEPS]
    parameters = trained_parameters(serial)
    assert 2 < len(calls) < len(parameters)
    assert max(call.bytes for call in calls) <= limit
    sizes = {f"{name}@GRAD": cluster.ranks[0][name].nbytes for name in parameters}
    fusing = [op for op in cluster.ranks[0].main.blocks[0].ops if op.type == "coalesce_tensor"]
    padding = sum(-sizes[name] % 256 for op in fusing for name in descs.inputs(op)["Input"])
    assert sum(call.bytes for call in calls) == sum(sizes.values()) + padding
    assert [call.ring for call in calls] == [1 + index % 2 for index in range(len(calls))]


def test_small_gradients_share_one_bucket_by_default(model):
    assert len(one_step(model("mlp"), parallel(model("mlp"))).log) == 1


@pytest.mark.parametrize(
    ("target", "types"), [("current", {"all_reduce", "broadcast"}), ("legacy", {"c_allreduce_sum", "c_broadcast"})]
)
def test_the_target_spells_the_collectives(model, target, types):
    cluster = assert_trains_alike(model("line"), parallel(model("line"), "", "--target", target))
    assert {call.type for call in cluster.log + cluster.startup_log} == types


def test_a_target_with_no_collective_to_spell_gets_one_note(model):
    assert run("apply", model("line"), "-p", "amp", "--target", "legacy").stderr.count("--target legacy") == 1


@pytest.mark.parametrize("name", ["finetune", "gpt", "lstm"])
def test_replicas_start_equal_without_seeds(model, name):
    unseeded, seeded = Cluster(parallel(model(name)), seeded=False), Cluster(model(name)).state()
    first, second = unseeded.ranks
    assert any(not np.array_equal(first[key], seeded[key]) for key in seeded)
    for key in seeded:
        np.testing.assert_array_equal(first[key], second[key], key)


def test_a_skipped_parameter_is_neither_broadcast_nor_reduced(model):
    serial, local = model("mlp"), "linear_2.w_0"
    job = parallel(serial, f"skip={local}")
    first, second = Cluster(job, seeded=False).ranks
    assert not np.array_equal(first[local], second[local])

    cluster, batch = one_step(serial, job), feeds.batches(serial)[0]
    whole = one_step(serial, serial).state()
    for rank, share in zip(cluster.ranks, divide(batch, 2)):
        alone = Cluster(serial)
        alone.step(share)
        np.testing.assert_allclose(rank[local], alone.state()[local], atol=1e-6)
        np.testing.assert_allclose(rank["linear_0.w_0"], whole["linear_0.w_0"], atol=1e-6)
    assert cluster.manifest["state"][local]["per_replica"]


def test_the_global_norm_sums_skipped_pieces_and_counts_replicas_once(model):
    serial, local = model("line"), "linear_0.w_0"
    cluster = one_step(serial, parallel(serial, f"skip={local}"))
    pieces = []
    for share in divide(feeds.batches(serial)[0], 2):
        alone = Cluster(model(unclipped_line))
        alone.step(share)
        pieces.append({name: alone.ranks[0][f"{name}@GRAD"] for name in (local, "linear_0.b_0")})
    bias = np.mean([piece["linear_0.b_0"] for piece in pieces], axis=0)
    expected = np.sqrt(sum(np.sum(piece[local] ** 2) for piece in pieces) + np.sum(bias**2))
    for rank in cluster.ranks:
        (norm,) = (descs.outputs(op)["Out"][0] for op in rank.main.blocks[0].ops if op.type == "sqrt")
        assert rank[norm].item() == pytest.approx(expected, rel=1e-5)
    cluster.state()  # raises if the replicas of the bias differ


def unclipped_line():
    return models.ZOO["line"]()[0], momentum()


def test_a_skip_that_matches_nothing_is_refused(model):
    message = refusal("apply", model("line"), "--mesh", "dp=2", "-p", "data-parallel:skip=linear_0.w0")
    assert "Did you mean linear_0.w_0?" in message


def test_a_sparse_gradient_is_refused_by_name_unless_it_is_skipped(model):
    arguments = "apply", model("sparse_embedding"), "--mesh", "dp=2", "-p"
    message = refusal(*arguments, "data-parallel")
    assert all(word in message for word in ("lookup_table_v2_grad", "embedding_0.w_0", "SELECTED_ROWS"))
    assert "all_reduce" in run(*arguments, "data-parallel:skip=embedding*").stdout


def test_batch_norm_is_warned_of_and_its_statistics_are_the_first_replicas(model):
    serial = model("convnet")
    (note,) = report("apply", serial, "--mesh", "dp=2", "-p", "data-parallel")["notes"]
    assert "batch_norm" in note
    cluster = assert_trains_alike(serial, parallel(serial), split=False)
    assert cluster.manifest["state"]["batch_norm2d_0.w_1"]["ranks"] == [0]
    assert cluster.manifest["state"]["batch_norm2d_0.w_0"]["ranks"] == [0, 1]


def test_one_replica_needs_no_change(model):
    result = report("apply", model("line"), "--mesh", "dp=1", "-p", "data-parallel")
    assert result["changes"] == []
    assert "nothing to reduce" in result["notes"][0]


def test_the_pass_is_refused_the_second_time(model):
    assert "already" in refusal("apply", model("line"), "--mesh", "dp=2", *passes("data-parallel", "data-parallel"))
