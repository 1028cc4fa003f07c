"""An op outside the op table may be random. Ranks agree on its results, and one that is not stays exact."""

import numpy as np
import paddle
import pytest

import meshpass
from meshpass import ops as table
from support import feeds
from support.cluster import Cluster
from support.commands import manifest_of, passes, report, rewrite
from support.compare import assert_trains_alike
from support.models.parts import cross_entropy, features, linear, momentum

TENSOR = "--mesh", "mp=2", "-p", "tensor-parallel"
EVERYTHING = "--mesh", "dp=2,mp=2", *passes("tensor-parallel", "recompute", "sharding", "gradient-merge:steps=2")
REPLICATED = [
    ("--mesh", "dp=2", "-p", "data-parallel"),
    ("--mesh", "dp=2", "-p", "sharding:stage=2"),
    ("--mesh", "dp=4", "-p", "sharding:stage=3,degree=2"),
    TENSOR,
    EVERYTHING,
]


def draw():
    """One number between 0 and 1, from an op that has no seed."""
    return paddle.distribution.Dirichlet(paddle.ones([2])).sample()[:1]


def loss_of(x, then=lambda x: x):
    return cross_entropy(then(linear(paddle.tanh(linear(x, 16)), 8)))


def mixed_input():
    return loss_of(features() * draw()), momentum()


def drawn_in_a_branch():
    x = features()
    return loss_of(paddle.static.nn.cond(paddle.sum(x * x) > 0, lambda: x * draw(), lambda: x * 2)), momentum()


def drawn_in_a_loop():
    count, x = paddle.zeros([1]), features() * 1
    _, x = paddle.static.nn.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x * draw()), [count, x])
    x.stop_gradient = True
    return loss_of(x), momentum()


def updating_with(change):
    loss, optimizer = loss_of(features()), momentum()
    optimizer.apply_gradients([(parameter, change(gradient)) for parameter, gradient in optimizer.backward(loss)])
    return loss


def drawn_for_the_update():
    return updating_with(lambda gradient: gradient * draw())


def drawn_from_the_gradient():
    return updating_with(lambda each: each * paddle.distribution.Dirichlet(paddle.abs(each) + 1).sample())


def drawn_for_both():
    factor = draw()
    loss, optimizer = loss_of(features() * factor), momentum()
    optimizer.apply_gradients([(parameter, gradient * factor) for parameter, gradient in optimizer.backward(loss)])
    return loss


def drawn_at_the_start():
    loss = loss_of(features())
    with paddle.static.program_guard(startup := paddle.static.default_startup_program()):
        for weight in startup.global_block().all_parameters():
            paddle.assign(weight * draw(), weight)
    return loss, momentum()


def drawn_in_a_startup_branch():
    loss = loss_of(features())
    with paddle.static.program_guard(startup := paddle.static.default_startup_program()):
        bias = startup.global_block().var("linear_2.b_0")  # which starts as zeros
        paddle.assign(bias + paddle.static.nn.cond(paddle.ones([1]) > 0, draw, draw), bias)
    return loss, momentum()


def steady_in_the_model():
    return loss_of(features(), lambda x: paddle.i0e(x + 2)), momentum()


def steady_and_complex():
    return loss_of(features(), lambda x: paddle.abs(paddle.fft.fft(x)) / 4), momentum()


def steady_in_the_update():
    return updating_with(lambda gradient: gradient * paddle.i0e(gradient))


def unknown_types(folder):
    programs = meshpass.load(folder).programs.values()
    return {op.type for program in programs for op in program.all_ops() if not table.is_known(op.type)}


def assert_ranks_agree(serial, arguments):
    assert unknown_types(serial)
    job = rewrite(serial, *arguments)
    assert report("check", job)["findings"] == []
    cluster = Cluster(job, seeded=False)
    start = cluster.state()
    for batch in feeds.batches(serial):
        cluster.step(batch)
    end = cluster.state()  # which requires that all the copies of a tensor are equal
    assert not np.array_equal(start["linear_0.w_0"], end["linear_0.w_0"])
    return manifest_of(job)["warnings"]


@pytest.mark.parametrize("builder", [mixed_input, drawn_in_a_branch])
def test_the_ranks_of_a_replica_take_one_draw(model, builder):
    assert assert_ranks_agree(model(builder), TENSOR) == []
    assert_ranks_agree(model(builder), EVERYTHING)


@pytest.mark.parametrize("arguments", REPLICATED)
@pytest.mark.parametrize("builder", [drawn_for_the_update, drawn_from_the_gradient, drawn_for_both, drawn_at_the_start])
def test_a_draw_leaves_the_replicas_equal(model, builder, arguments):
    assert_ranks_agree(model(builder), arguments)


def test_so_does_one_in_a_sub_block_of_startup(model):
    assert_ranks_agree(model(drawn_in_a_startup_branch), REPLICATED[0])


def test_a_draw_that_cannot_be_shared_is_a_warning(model):
    [warning] = report("apply", model(drawn_in_a_loop), *TENSOR)["warnings"]
    assert warning.startswith("tensor-parallel: dirichlet (writes ")
    assert "cannot be shared across mp" in warning


def test_recompute_does_not_repeat_a_draw(model):
    job = meshpass.load(rewrite(model(mixed_input), "-p", "recompute"))
    assert any(op.origin for op in job.main.ops)
    assert [op.type for op in job.main.ops].count("dirichlet") == 1


@pytest.mark.parametrize("arguments", REPLICATED)
@pytest.mark.parametrize("builder", [steady_in_the_model, steady_and_complex, steady_in_the_update])
def test_an_unknown_op_that_draws_nothing_stays_exact(model, builder, arguments):
    serial = model(builder)
    assert unknown_types(serial)
    job = rewrite(serial, *arguments)
    assert_trains_alike(serial, job)
    assert report("check", job)["findings"] == []
    assert not any("random" in warning for warning in manifest_of(job)["warnings"])
