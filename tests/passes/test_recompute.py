"""A job with replays trains exactly as the serial program does."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional

from support import descs, feeds
from support.cluster import Cluster
from support.commands import passes, refusal, rewrite
from support.compare import assert_trains_alike
from support.models.parts import WIDTH, classify, features, linear, momentum
from support.replays import assert_identical, main_ops, recomputed, replayed_types, replays


def around(middle, x=None):
    """`middle` in the one segment that ends at the checkpoint `sin_0.tmp_0`."""
    x = paddle.tanh(linear(features() if x is None else x, WIDTH))
    return classify(paddle.sin(paddle.tanh(linear(middle(x), WIDTH)))), momentum()


def one_segment(serial):
    return recomputed(serial, "checkpoints=sin_0.tmp_0")


def last_op():
    return paddle.static.default_main_program().global_block().ops[-1]


@pytest.mark.parametrize("name", ["finetune", "derived_weight", "llama", "transformer", "resnet18", "cond"])
def test_the_job_trains_as_the_serial_program(model, name):
    job = recomputed(model(name))
    assert replays(job)
    assert_identical(model(name), job)


def recurrent():
    def middle(x):
        states, _ = nn.GRU(WIDTH, WIDTH)(x)
        return states.mean(axis=1)

    return around(middle, features(3, WIDTH))


def looping():
    def middle(x):
        layer, start, end = nn.Linear(WIDTH, WIDTH), paddle.full([1], 0, "int64"), paddle.full([1], 3, "int64")
        return paddle.static.nn.while_loop(lambda i, _: i < end, lambda i, x: (i + 1, layer(x)), [start, x * 2])[1]

    return around(middle)


@pytest.mark.parametrize(("builder", "once"), [(recurrent, "rnn"), (looping, "while")])
def test_stateful_ops_run_once_and_their_neighbours_are_replayed(model, builder, once):
    job = one_segment(model(builder))
    assert "tanh" in replayed_types(job)
    assert len(main_ops(job, once)) == 1
    assert_identical(model(builder), job)


def test_only_what_the_backward_pass_needs_is_replayed(model):
    def builder():
        def middle(x):
            paddle.exp(x).sum()  # a metric
            return x

        return around(middle)

    assert sorted(replayed_types(one_segment(model(builder)))) == sorted(["matmul_v2", "elementwise_add", "tanh"] * 2)


def test_an_op_whose_input_is_overwritten_later_is_not_replayed(model):
    def builder():
        def middle(x):
            gain = paddle.static.create_global_var([1], 1.0, "float32", persistable=True)
            offset = paddle.full([1], 0.5)
            x = x * paddle.sqrt(gain) + paddle.cos(offset)
            paddle.increment(gain)
            paddle.increment(offset)
            return x + offset

        return around(middle)

    job = one_segment(model(builder))
    assert "elementwise_mul" in replayed_types(job)
    assert {"sqrt", "cos", "increment", "fill_constant"}.isdisjoint(replayed_types(job))
    assert_identical(model(builder), job)


def test_a_gradient_stands_in_for_an_input_that_gives_only_its_shape(model):
    adds = main_ops(recomputed(model("mlp")), "elementwise_add_grad")
    assert any(descs.inputs(op)["X"] == descs.inputs(op)["Out@GRAD"] for op in adds)


def test_no_gradient_stands_in_for_an_input_that_may_be_broadcast(model):
    def builder():
        row = paddle.static.data("row", [-1, WIDTH], "float32")
        return around(lambda x: x + linear(row, WIDTH))

    serial = model(builder)
    batches = [{**batch, "row": batch["row"][:1]} for batch in feeds.batches(serial)]
    assert_identical(serial, one_segment(serial), batches)


def masks(cluster):
    dropouts = [op for op in cluster.ranks[0].main.blocks[0].ops if op.type == "dropout"]
    drawn = {False: [], True: []}
    for op in dropouts:
        mask = cluster.ranks[0][descs.outputs(op)["Mask"][0]]
        drawn[bool(descs.attribute(op, "meshpass.recomputed"))].append(mask.tobytes())
    return drawn[False], drawn[True]


def test_dropout_draws_one_mask_for_both_runs_and_a_new_one_at_each_step(model):
    serial = model("gpt_dropout")
    cluster, seen = Cluster(recomputed(serial)), []
    for batch in feeds.batches(serial):
        cluster.step(batch)
        first, again = masks(cluster)
        assert again and set(again) <= set(first)
        seen += first
    assert len(set(seen)) == len(seen)


def seeded_by(make_seed):
    def middle(x):
        seed = make_seed()
        x = functional.dropout(x, 0.5)
        last_op().desc.set_input("Seed", [seed.name])
        return x

    return around(middle)


def constant_seed():
    return seeded_by(lambda: paddle.full([1], 7, "int32"))


def seed_op():
    def make_seed():
        block = paddle.static.default_main_program().global_block()
        seed = block.create_var(name="own_seed", dtype="int32", shape=[1], stop_gradient=True)
        block.append_op(type="seed", outputs={"Out": seed}, attrs={"seed": 7})
        return seed

    return seeded_by(make_seed)


def fixed_seed():
    def middle(x):
        x = functional.dropout(x, 0.5)
        last_op()._set_attr("fix_seed", True)
        last_op()._set_attr("seed", 7)
        return x

    return around(middle)


@pytest.mark.parametrize("builder", [constant_seed, seed_op, fixed_seed])
def test_a_dropout_that_has_a_seed_keeps_it(model, builder):
    job = one_segment(model(builder))
    assert "dropout" in replayed_types(job)
    assert len(main_ops(job, "seed")) == len(main_ops(model(builder), "seed"))
    assert_identical(model(builder), job)


@pytest.mark.parametrize(
    "make_seed",
    [lambda: paddle.full([1], 0, "int32"), lambda: paddle.static.data("seed", [1], "int32")],
    ids=["zero", "fed"],
)
def test_the_mask_of_a_seed_that_may_be_zero_is_kept(model, make_seed):
    job = one_segment(model(lambda: seeded_by(make_seed)))
    assert "tanh" in replayed_types(job)
    assert len(main_ops(job, "dropout")) == 1


def test_what_other_random_ops_draw_is_kept(model):
    def builder():
        return around(lambda x: functional.rrelu(x * paddle.exp(paddle.randn([WIDTH]))))

    serial = model(builder)
    job = one_segment(serial)
    assert "exp" in replayed_types(job)
    assert len(main_ops(job, "gaussian_random")) == len(main_ops(job, "rrelu")) == 1


def test_running_statistics_move_once(model):
    serial = model("convnet")
    job = recomputed(serial, "checkpoints=pool2d_*")
    assert replayed_types(job).count("batch_norm") == 2
    assert_identical(serial, job)


@pytest.mark.parametrize(("then_trains", "replayed"), [(True, 1), (False, 2)])
def test_a_frozen_norm_is_replayed_only_if_nothing_moves_its_statistics(model, then_trains, replayed):
    def builder():
        def middle(x):
            norm = nn.BatchNorm1D(WIDTH, momentum=0.5)
            for training in (False, then_trains):
                x = functional.batch_norm(x, norm._mean, norm._variance, norm.weight, norm.bias, training, 0.5)
            return x

        return around(middle)

    job = one_segment(model(builder))
    assert_identical(model(builder), job)
    assert replayed_types(job).count("batch_norm") == replayed


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    ("other", "precision"),
    [
        ("gradient-merge:steps=2", "float32"),
        ("amp:init_loss_scaling=256", "float16"),
        ("amp:level=o2,dtype=bfloat16", "bfloat16"),
    ],
)
def test_it_works_before_and_after_other_passes(model, other, precision, order):
    job = rewrite(model("gpt"), *passes(*order(["recompute", other])))
    assert "softmax" in replayed_types(job)
    assert_trains_alike(model("gpt"), job, precision)


@pytest.mark.parametrize("order", [list, reversed])
def test_a_replay_under_amp_gives_the_values_of_the_first_run(model, order):
    serial, amp = model("gpt"), "amp:init_loss_scaling=256"
    plain, job = (Cluster(rewrite(serial, *passes(*specs))) for specs in ([amp], order([amp, "recompute"])))
    for cluster in (plain, job):
        cluster.step(feeds.batches(serial)[0])
    np.testing.assert_equal(job.state(), plain.state())


def test_a_second_recompute_is_refused(model):
    assert "is a replay already" in refusal("apply", recomputed(model("mlp")), "-p", "recompute")
