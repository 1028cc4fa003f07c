import json

import numpy as np
import pytest

from support import descs, feeds
from support.cluster import Cluster
from support.commands import invoke, manifest_of, passes, refusal, report, rewrite, run
from support.compare import assert_trains_alike, serial_run
from support.models import variants, with_optimizer

SPLIT = "--mesh", "mp=2", "-p", "tensor-parallel"


def shards(*specs):
    return [word for spec in specs for word in ("--shard", spec)]


def split_weights(job):
    state = manifest_of(job)["state"]
    return {name for name, entry in state.items() if name.endswith(".w_0") and max(entry["dims_mapping"]) >= 0}


def ops_of(cluster, op_type):
    return [op for op in descs.every_op(cluster.ranks[0].main) if op.type == op_type]


@pytest.mark.parametrize(
    ("builder", "weights", "sums"),  # the sums of one step: forward, backward, and one for a clip
    [
        ("transformer", 16, 9),
        ("convnet", 3, 1),
        (variants.masked_post_norm, 6, 3),
        (variants.fused_by_head, 4, 5),
        (variants.fused_in_thirds, 4, 5),
        (variants.fused_and_indexed, 4, 5),
        (variants.fused_and_sliced, 4, 5),
        (variants.fused_and_split_by_head, 4, 5),
        (variants.one_weight_in_thirds, 4, 5),
        (variants.gate_with_up, 4, 5),
        (variants.joined_branches, 5, 5),
        (variants.measured_heads, 6, 5),
        (variants.with_einsum, 6, 5),
        (variants.inferred_heads, 6, 5),
        (variants.grouped_queries, 6, 5),
        (variants.interleaved_groups, 6, 5),
        (variants.one_key_head, 4, 7),
        (variants.inferred_batch, 6, 5),
        (variants.run_time_sizes, 6, 5),
        (variants.fixed_batch, 6, 5),
        (variants.parallel_branches, 6, 3),
        (variants.residual_without_norms, 4, 4),
        (variants.old_mul, 2, 1),
    ],
)
def test_the_pairs_that_it_finds_train_alike_and_gather_nothing(model, builder, weights, sums):
    job = rewrite(model(builder), *SPLIT)
    cluster = assert_trains_alike(model(builder), job)
    assert len(split_weights(job)) == weights
    assert [call.type for call in cluster.log] == ["all_reduce"] * sums * feeds.STEPS
    assert report("check", job)["findings"] == []


def test_it_prints_its_choice_and_the_weights_that_stay_whole(model):
    notes = run("apply", model(variants.heads_in_the_batch), *SPLIT).stderr
    assert "linear_2.w_0 and linear_8.w_0 are no pair, because reshape2 (writes reshape2_6.tmp_0) needs " in notes
    assert "by column linear_10.w_0=-,mp, then by row linear_12.w_0=mp,-" in notes
    assert "58% of the weights' elements are in no pair and stay whole: linear_0.w_0 [16, 16], " in notes


def test_a_projection_does_not_take_the_weight_of_the_pair_behind_it(model):
    assert split_weights(rewrite(model(variants.projected_then_fused), *SPLIT)) == {"linear_2.w_0", "linear_4.w_0"}


def test_a_size_that_the_axis_does_not_divide_is_named(model):
    notes = run("apply", model(variants.grouped_queries), "--mesh", "mp=4", "-p", "tensor-parallel").stderr
    assert "are no pair, because " in notes
    assert "which mp=4 does not divide" in notes


@pytest.mark.parametrize("builder", [variants.fused_and_sliced, variants.fused_and_indexed, variants.measured_heads])
def test_fused_and_measured_layers_combine_with_the_other_passes(model, builder):
    others = passes("amp:level=o2,init_loss_scaling=64", "recompute", "sharding:stage=3", "gradient-merge:steps=2")
    job = rewrite(model(builder), "--mesh", "dp=2,mp=2", "-p", "tensor-parallel", *others)
    assert_trains_alike(model(builder), job, "float16")
    assert report("check", job)["findings"] == []
    assert json.loads(invoke("verify", model(builder), job, "--format", "json").stdout)["mismatch"] is None


def test_only_a_job_with_sections_has_the_second_format(model):
    fused = manifest_of(rewrite(model(variants.fused_and_sliced), *SPLIT))
    assert (fused["format"], fused["state"]["linear_2.w_0"]["sections"]) == (2, [[1], [2, 1, 1]])
    assert manifest_of(rewrite(model(variants.fused_by_head), *SPLIT))["format"] == 1


def test_sections_can_be_given_and_annotated(model):
    serial, specs = model(variants.fused_in_thirds), shards("linear_2.w_0=-,mp:3", "linear_4.w_0=mp,-")
    annotated = rewrite(serial, "--mesh", "mp=2", *specs, "-p", "annotate")
    assert "{-, mp:3}" in run("diff", serial, annotated, "--full").stdout
    cluster = assert_trains_alike(serial, rewrite(annotated, *SPLIT))
    assert {call.type for call in cluster.log} == {"all_reduce"}


@pytest.mark.parametrize("sections", ["mp:0", "mp:", "mp:1+", "mp:a", "mp:1000", "mp:5"])
def test_sections_that_make_no_sense_are_refused(model, sections):
    assert "sections" in refusal(
        "apply", model(variants.fused_in_thirds), *SPLIT, *shards(f"linear_2.w_0=-,{sections}")
    )


def test_shards_can_add_to_the_search_and_override_it(model):
    serial, search = model(variants.grouped_queries), ("--mesh", "mp=2", "-p", "tensor-parallel:search=true")
    job = rewrite(serial, *search, *shards("linear_0.w_0=-,mp", "linear_10.w_0=-,-"))
    assert split_weights(job) >= {f"linear_{number}.w_0" for number in (0, 2, 4, 6, 8)}
    assert "linear_10.w_0" not in split_weights(job)
    assert_trains_alike(serial, job)


def test_lamb_is_exact_and_says_what_it_costs(model):
    serial = model(variants.chain)
    assert_trains_alike(serial, rewrite(serial, *SPLIT))
    assert "lamb needs whole tensors" in run("apply", serial, *SPLIT).stderr
    assert "needs whole tensors" not in run("apply", model(variants.biased_pair), *SPLIT).stderr


@pytest.mark.parametrize(
    ("builder", "specs"),
    [
        (variants.fused_in_thirds, ["linear_2.w_0=-,mp", "linear_4.w_0=mp,-"]),
        (variants.fused_and_indexed, ["linear_2.w_0=-,mp", "linear_4.w_0=mp,-"]),
        (variants.fused_in_thirds, ["linear_2.w_0=-,mp:2+1", "linear_4.w_0=mp:2,-"]),
        (variants.fused_and_sliced, ["linear_2.w_0=mp:4,-", "linear_4.w_0=-,mp:3+1"]),
        (variants.biased_pair, ["*.w=mp,-", "down.b=mp", "up.w_velocity_0=-,mp"]),
        ("lstm", ["linear_0.w_0=mp,-"]),
        ("cond", ["linear_*.w_0=-,mp"]),
        ("while_loop", ["linear_*.w_0=mp,-"]),
    ],
)
def test_layouts_that_disagree_are_resharded(model, builder, specs):
    cluster = assert_trains_alike(model(builder), rewrite(model(builder), *SPLIT, *shards(*specs)))
    assert "all_gather" in {call.type for call in cluster.log}


def test_a_weight_that_a_sub_block_reads_stays_whole_with_a_note(model):
    notes = run("apply", model("while_loop"), *SPLIT, *shards("linear_*.w_0=mp,-")).stderr
    assert "linear_0.w_0 stays whole, because while" in notes


def test_the_column_bias_is_split_and_the_row_bias_is_added_once(model):
    serial = model(variants.biased_pair)
    for rank in assert_trains_alike(serial, rewrite(serial, *SPLIT)).ranks:
        assert (rank["up.b"].shape, rank["up.b_velocity_0"].shape, rank["down.b"].shape) == ((8,), (8,), (8,))
        assert (rank["up.w"].shape, rank["down.w"].shape) == ((8, 8), (8, 8))


def test_dropout_masks_agree_on_replicated_values_and_differ_on_parts(model):
    serial = model(variants.two_dropouts)
    cluster, batch = Cluster(rewrite(serial, *SPLIT)), feeds.batches(serial)[0]
    on_parts, on_replicas = (descs.outputs(op)["Mask"][0] for op in ops_of(cluster, "dropout"))
    first, second = cluster.ranks
    seen = set()
    for _ in range(3):
        cluster.step(batch)
        assert np.array_equal(first[on_replicas], second[on_replicas])
        assert not np.array_equal(first[on_parts], second[on_parts])
        seen.add(first[on_replicas].tobytes())
    assert len(seen) == 3
    cluster.state()  # which requires that replicas are equal


def test_a_dropout_with_a_fixed_seed_keeps_its_mask(model):
    assert_trains_alike(model("gpt_fixed_dropout"), rewrite(model("gpt_fixed_dropout"), *SPLIT))


def test_the_clip_sums_pieces_and_counts_a_replica_once(model):
    serial = model(variants.clipped_pair)
    job = rewrite(serial, *SPLIT, *shards("up.w=-,mp", "down.w=-,-"))
    assert [manifest_of(job)["state"][name]["dims_mapping"] for name in ("up.w", "down.w")] == [[-1, 0], [-1, -1]]
    assert_trains_alike(serial, job)

    cluster = Cluster(job)
    cluster.step(feeds.batches(serial)[0])
    velocities = [values.ravel() for name, values in cluster.state().items() if "velocity" in name]
    assert np.linalg.norm(np.concatenate(velocities)) == pytest.approx(0.01, rel=1e-5)


def test_a_tied_embedding_is_split_by_rows(model):
    cluster = assert_trains_alike(model("gpt"), rewrite(model("gpt"), *SPLIT, *shards("embedding_0.w_0=mp,-")))
    for number, rank in enumerate(cluster.ranks):
        (lookup,) = (op for op in descs.every_op(rank.main) if op.type == "c_embedding")
        assert descs.attribute(lookup, "start_index") == 12 * number
        assert rank["embedding_0.w_0"].shape == rank["embedding_0.w_0_moment1_0"].shape == (12, 16)
    assert not any(call.shape[-2:] == (12, 16) for call in cluster.log), "the table or its gradient is sent"


def test_startup_yields_slices_of_the_serial_values(model):
    serial = model(variants.biased_pair)
    job = rewrite(serial, "--mesh", "a=2,b=2", *shards("up.w=a,b"), "-p", "tensor-parallel")
    whole = serial_run(serial).start["up.w"]
    for rank, part in zip(Cluster(job).ranks, [whole[:4, :8], whole[:4, 8:], whole[4:, :8], whole[4:, 8:]]):
        np.testing.assert_array_equal(rank["up.w"], part)


@pytest.mark.parametrize("seeded", [True, False])
def test_after_startup_replicas_are_equal_and_parts_are_not(model, seeded):
    job = rewrite(model(variants.biased_pair), "--mesh", "dp=2,mp=2", "-p", "tensor-parallel", "-p", "data-parallel")
    ranks = Cluster(job, seeded).ranks
    assert len({rank["down.b"].tobytes() for rank in ranks}) == 1
    parts = [rank["up.w"].tobytes() for rank in ranks]
    assert parts[0] == parts[2] != parts[1] == parts[3]


def test_query_key_and_value_share_one_backward_sum(model):
    cluster = Cluster(rewrite(model("gpt"), *SPLIT))
    roles = [descs.attribute(op, "op_role") for op in ops_of(cluster, "all_reduce")]
    assert (roles.count(0), roles.count(1)) == (4, 4)  # two layers, each with attention and an MLP


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("mlp", ["--mesh", "dp=2"], "no axis other than dp"),
        ("mlp", ["--mesh", "mp=3"], "found no pair of column and row matmuls that mp=3 divides"),
        ("lstm", ["--mesh", "mp=2"], "Say what to split with --shard"),
        ("mlp", ["--mesh", "mp=2,sp=2"], "nothing is split along sp"),
        ("mlp", ["--mesh", "dp=2,mp=2", "--shard", "linear_0.w_0=dp,mp"], "linear_0.w_0 is mapped to dp"),
    ],
)
def test_refusals(model, name, arguments, words):
    assert words in refusal("apply", model(name), *arguments, "-p", "tensor-parallel")


def test_a_half_parameter_is_split_as_its_master_is(model):
    """A checkpoint writes one shard to both. Here only the decay, which reads the master, asks for a split."""
    serial = model(with_optimizer("adam", decay="l2"))
    ops = descs.every_op(descs.load(serial / "main.pdmodel"))
    (decay,) = (op for op in ops if op.type == "scale" and descs.inputs(op)["X"] == ["linear_0.w_0"])
    given = shards(f"{descs.outputs(decay)['Out'][0]}=-,mp")
    job = rewrite(serial, *given, "-p", "amp:level=o2,init_loss_scaling=64", *SPLIT)
    rank = assert_trains_alike(serial, job, "float16").ranks[0]
    assert rank["linear_0.w_0"].shape == rank["linear_0.w_0.master"].shape
