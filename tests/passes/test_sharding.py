"""Owners: what each rank keeps, sends and starts with."""

import itertools
import math

import numpy as np
import paddle
import pytest

from support import collectives, descs, feeds, models
from support.cluster import Cluster
from support.commands import contents, manifest_of, passes, refusal, rewrite, run
from support.compare import assert_trains_alike
from support.models import owned
from support.peak import real_peak

STAGES = pytest.mark.parametrize("stage", [1, 2, 3])
OPTIMIZE = 2


def sharded(serial, stage, *others, dp=2, options=""):
    return rewrite(serial, "--mesh", f"dp={dp}", *passes(*others, f"sharding:stage={stage}{options}"))


def unseeded(builder, folder):
    """As users save it: the draws come from the process's generator."""
    folder.mkdir(exist_ok=True)
    for name, program in zip(("main", "startup"), models.build(models.ZOO.get(builder, builder))):
        (folder / f"{name}.pdmodel").write_bytes(program.SerializeToString())
    return folder


def ops_of(job, rank, kind):
    return [op for op in descs.every_op(descs.load(job / f"rank{rank}/main.pdmodel")) if op.type == kind]


@pytest.mark.parametrize(
    ("builder", "stage"),
    [
        *(("gpt", 3), ("transformer", 2), ("lstm", 1), ("lstm", 3), ("cond", 3), ("while_loop", 3)),
        *(("schedule", 2), ("finetune", 1), ("finetune", 3), ("derived_weight", 3)),
        *((owned.moving_average, 1), (owned.moving_average, 3), (owned.copied_start, 3)),
        *((owned.target_network, 1), (owned.target_network, 3), (owned.two_optimizers, 2)),
    ],
)
def test_the_job_trains_as_the_serial_program(model, builder, stage):
    assert_trains_alike(model(builder), sharded(model(builder), stage))


@pytest.mark.parametrize("stage", [1, 3])
def test_a_read_in_the_midst_of_the_update_sees_the_updated_parameter(model, stage):
    serial = model(owned.read_between_writes)
    cluster = assert_trains_alike(serial, sharded(serial, stage), split=False)
    np.testing.assert_array_equal(cluster.ranks[0]["seen"], cluster.ranks[1]["seen"])


@pytest.mark.parametrize(
    ("optimizer", "clip", "decay", "stage"),
    list(
        zip(models.OPTIMIZERS, *map(itertools.cycle, ([*models.CLIPS, None], [*models.DECAYS, None], [1, 2, 3, 2, 3])))
    ),
)
def test_every_optimizer_clip_and_decay(model, optimizer, clip, decay, stage):
    serial = model(models.with_optimizer(optimizer, clip, decay))
    assert_trains_alike(serial, sharded(serial, stage))


@STAGES
def test_a_degree_below_dp_adds_an_outer_ring(model, stage):
    job = sharded(model("line"), stage, dp=4, options=",degree=2")
    cluster = assert_trains_alike(model("line"), job)
    assert [[0, 2], [1, 3]] in cluster.manifest["rings"].values()
    assert [[0, 1], [2, 3]] in cluster.manifest["rings"].values()
    assert cluster.manifest["state"]["linear_0.w_0_velocity_0"]["ranks"] == [0, 2]
    Cluster(job, seeded=False).state()  # raises if the two owners start differently


@pytest.mark.parametrize("order", [1, -1])
def test_data_parallel_may_come_first_or_last_and_a_skipped_parameter_has_no_owner(model, order):
    serial, local = model("line"), "linear_0.w_0"
    parallel, batch = f"data-parallel:skip={local}", {"x": np.eye(8, dtype="float32"), "y": np.full((8, 1), 9, "f")}
    plain = Cluster(rewrite(serial, "--mesh", "dp=2", "-p", parallel))
    both = Cluster(rewrite(serial, "--mesh", "dp=2", *passes(*[parallel, "sharding:stage=3"][::order])))
    for _ in range(2):
        assert both.step(batch) == pytest.approx(plain.step(batch))
    for mine, expected in zip(both.ranks, plain.ranks):
        np.testing.assert_allclose(mine[local], expected[local], rtol=1e-5)
    assert not np.allclose(both.ranks[0][local], both.ranks[1][local])


@STAGES
def test_startup_makes_only_what_the_rank_keeps(model, stage):
    cluster = Cluster(sharded(model("finetune"), stage))
    for name, entry in cluster.manifest["state"].items():
        assert [number for number, rank in enumerate(cluster.ranks) if name in rank] == entry["ranks"], name
        if not name.startswith("learning_rate"):
            is_parameter = name.endswith((".w_0", ".b_0"))
            assert len(entry["ranks"]) == (2 if is_parameter and stage < 3 else 1), name


def test_ranks_with_one_seed_draw_different_values_for_different_parameters(tmp_path):
    cluster, weights = Cluster(sharded(unseeded("finetune", tmp_path), 3)), []
    for rank in cluster.ranks:
        paddle.seed(7)
        assert list(rank.run("startup")) == []
        weights += [rank[name].tobytes() for name in rank.persistable if name.endswith(".w_0")]
    assert len(set(weights)) == len(weights) == 5


@STAGES
def test_frozen_and_unused_parameters_are_in_the_state_and_never_move(model, stage):
    cluster = Cluster(sharded(model("finetune"), stage))
    before = cluster.state()
    cluster.step(feeds.batches(model("finetune"))[0])
    still = {name for name, value in cluster.state().items() if np.array_equal(value, before[name])}
    assert still - {"learning_rate_0"} == {f"linear_{layer}.{kind}_0" for layer in (0, 2) for kind in "wb"}


def test_the_rings_are_numbered_alike_whichever_rank_is_written(model):
    arguments = "--mesh", "dp=4", "-p", "sharding:stage=2,degree=2"
    whole = rewrite(model("line"), *arguments)
    for rank in (1, 2):
        alone = rewrite(model("line"), *arguments, "--rank", rank)
        assert list(manifest_of(alone)["rings"].items()) == list(manifest_of(whole)["rings"].items())
        assert sorted(contents(alone, "*.pdmodel").values()) == sorted(contents(whole / f"rank{rank}").values())


@pytest.mark.parametrize("stage", [1, 3])
def test_a_parameter_that_startup_copies_equals_its_source_without_seeds(model, stage):
    state = Cluster(sharded(model(owned.copied_start), stage, dp=4), seeded=False).state()
    np.testing.assert_array_equal(state["linear_0.w_0"], state["linear_1.w_0"])


@pytest.mark.parametrize("name", ["finetune", "gpt", "derived_weight"])
def test_each_trained_parameter_is_reduced_once_to_the_rank_that_updates_it(model, name):
    job = sharded(model(name), 2, options=",bucket_mb=0")
    serial = descs.load(model(name) / "main.pdmodel")
    trained = [descs.inputs(op)["Param"][0] for op in descs.every_op(serial) if "Param" in descs.inputs(op)]
    roots = [(descs.inputs(op)["x"][0], descs.attribute(op, "root_id")) for op in ops_of(job, 0, "reduce")]
    updates = [op for kind in ("adamw", "momentum") for op in ops_of(job, 1, kind)]
    assert sorted(gradient for gradient, _ in roots) == sorted(f"{parameter}@GRAD" for parameter in trained)
    assert {f"{descs.inputs(op)['Param'][0]}@GRAD" for op in updates} == {name for name, root in roots if root == 1}


def test_stage_3_sends_nothing_for_a_read_of_the_shape(model):
    serial = model(owned.shape_first)
    job = sharded(serial, 3)
    assert_trains_alike(serial, job)
    sent = [descs.inputs(op)["x"][0].partition(".copy")[0] for op in ops_of(job, 0, "broadcast")]
    assert sent.count("linear_0.b_0") == 1  # its gradient needs only the shape
    assert sent.count("linear_0.w_0") == 2  # for the matmul and its gradient, and not for numel


def test_stage_3_holds_each_copy_back_until_the_batch_gets_there(model):
    ops = descs.load(sharded(model("mlp"), 3) / "rank1/main.pdmodel").blocks[0].ops
    made = [i for i, op in enumerate(ops) if op.type in ("empty", "assign")]
    assert len(made) > 8
    for i in made[1:]:
        assert (ops[i - 1].type, descs.outputs(ops[i - 1])) == ("nop", descs.outputs(ops[i]))


def without_collectives(rank, folder):
    """One rank, to run alone. Its collectives work in place and in order, and so do the `nop`s put for them."""
    folder.mkdir()
    for name in ("main", "startup"):
        program = descs.load(rank / f"{name}.pdmodel")
        turn = descs.declare(program.blocks[0], "turn", descs.Kind.FP32)
        program.blocks[0].vars[-1].persistable = True
        for op in program.blocks[0].ops:
            if op.type in collectives.KINDS:
                source, target = collectives.source_and_target(op)
                op.CopyFrom(descs.new_op("nop", {"X": [source, turn]}, {"Out": [target, turn]}))
        (folder / f"{name}.pdmodel").write_bytes(program.SerializeToString())
    return folder


def test_the_real_peak_at_stage_3_is_less_than_the_serial_weights_alone(tmp_path):
    job = sharded(unseeded(owned.wide, tmp_path / "serial"), 3, dp=8, options=",bucket_mb=0")
    # One step: in later ones the peak depends on how Paddle's threads take turns.
    assert real_peak(without_collectives(job / "rank0", tmp_path / "alone"), batch=8, steps=1) < 12 * 2**20  # of 16


@STAGES
def test_op_role_var_is_true_on_every_rank(model, stage):
    job = sharded(model("gpt"), stage)
    for rank in range(2):
        block = descs.load(job / f"rank{rank}/main.pdmodel").blocks[0]
        declared, announced = {variable.name for variable in block.vars}, []
        for op in block.ops:
            names, reads = list(descs.attribute(op, "op_role_var", [])), descs.inputs(op)
            assert declared >= set(names), descs.describe(op)
            if "Param" in reads:
                assert names == reads["Param"] + reads["Grad"]
            elif not descs.attribute(op, "op_role") & OPTIMIZE:
                assert set(names[1::2]) <= {name for slot in op.outputs for name in slot.arguments}
                announced += names[::2]
        assert sorted(announced) == sorted(n for n in manifest_of(job)["state"] if n.endswith((".w_0", ".b_0")))


def deep_gpt_weights():
    """The parameters of a GPT with 24 layers and a hidden size of 1024. Nothing is allocated."""
    width = 1024
    layer = [[width, width]] * 4 + [[width, 4 * width], [4 * width, width], [4 * width]] + [[width]] * 9
    shapes = [[8192, width], [1024, width], *layer * 24, [width], [width]]
    loss = paddle.add_n([paddle.static.create_parameter(shape, "float32").mean() for shape in shapes])
    return loss, paddle.optimizer.Momentum()


def test_owners_are_balanced_by_size(model):
    job = sharded(model(deep_gpt_weights), 1, dp=8)
    sizes = []
    for rank in range(8):
        variables = descs.load(job / f"rank{rank}/main.pdmodel").blocks[0].vars
        sizes.append(sum(math.prod(descs.tensor_of(v).dims) for v in variables if "velocity" in v.name))
    assert 0 < max(sizes) <= 1.05 * np.mean(sizes)


def test_a_degree_of_1_is_plain_data_parallelism_and_says_so(model, tmp_path):
    result = run("apply", model("line"), "--mesh", "dp=2", "-p", "sharding:degree=1", "-o", tmp_path / "job")
    assert "every replica keeps everything" in result.stderr
    assert_trains_alike(model("line"), tmp_path / "job")


@pytest.mark.parametrize(
    ("builder", "specs", "message"),
    [
        ("line", ["sharding:stage=4"], "stage"),
        ("line", ["sharding:degree=3"], "degree=3 does not divide dp=4"),
        ("line", ["sharding", "sharding:stage=2"], "Give the pass once"),
        ("sparse_embedding", ["sharding"], "sparse (SELECTED_ROWS) gradient for embedding_0.w_0"),
        (owned.reads_velocity, ["sharding"], "needs linear_0.w_0_velocity_0 on ranks that do not own it"),
    ],
)
def test_refusals_name_the_cause(model, builder, specs, message):
    assert message in refusal("apply", model(builder), "--mesh", "dp=4", *passes(*specs))
