"""Sizes at one batch size, against the shapes that real Paddle gives the same tensors."""

import paddle
import pytest

import meshpass
from meshpass import ops as table
from meshpass.analysis.sizes import Sizes
from support.commands import passes, rewrite
from support.models import traced
from support.models.parts import features, linear, momentum
from support.models.traced import open_results, real_shapes


def follow(folder, batch):
    program = meshpass.load(folder).main
    return Sizes(program, batch).follow(program.ops)


def followed_and_real(folder, batch):
    sizes = follow(folder, batch)
    names, largest = open_results(sizes.program), sizes.largest()
    assert names and sizes.unknown(names) == []
    return sizes, {name: largest[name].shape for name in names}, real_shapes(folder, names, batch)


@pytest.mark.parametrize("batch", [5, 14])
@pytest.mark.parametrize("builder", traced.EXACT)
def test_every_size_is_paddles(model, builder, batch):
    sizes, followed, real = followed_and_real(model(builder), batch)
    assert any(op.type == "shape" for op in sizes.program.ops)
    assert followed == real == {name: sizes.vars[name].shape for name in real}


def test_a_bound_is_what_paddle_has_when_all_elements_are_selected(model):
    _, followed, real = followed_and_real(model(traced.SELECTED), 5)
    assert followed == real


def test_replays_have_the_sizes_of_their_values(model):
    _, followed, real = followed_and_real(rewrite(model(traced.ATTENTION), "-p", "recompute"), 5)
    assert any("replay" in name for name in real)
    assert followed == real


@pytest.mark.parametrize("builder", [traced.ATTENTION, traced.SELECTED])
def test_casts_have_the_sizes_of_their_values(model, builder):
    serial = follow(model(builder), 5).largest()
    job = follow(rewrite(model(builder), *passes("amp:level=o2", "recompute", "gradient-merge:steps=2")), 5)
    names, largest = open_results(job.program), job.largest()
    copies = {name: largest[name].identity.stands_for for name in names if largest[name].inserted}
    assert copies and job.unknown(names) == []
    assert all(largest[name].shape == serial[value].shape for name, value in copies.items() if value in serial)


def penalised():
    x = features(6, 8)
    x.stop_gradient = False
    (slope,) = paddle.static.gradients(linear(paddle.tanh(linear(paddle.tanh(linear(x, 4)), 4)), 1).sum(), x)
    return paddle.mean(slope**2), momentum()


def test_gradients_of_gradients_have_sizes(model):
    _, followed, real = followed_and_real(model(penalised), 5)
    assert followed == real


def trained(forward):
    def builder():
        return paddle.mean(forward(linear(features(6, 8), 8))), momentum()

    return builder


def others(x, count):
    return paddle.ones([count(paddle.shape(paddle.masked_select(x, x > 0))[0])]).mean() + x.mean()


@pytest.mark.parametrize(
    "count",
    [lambda n: 1000 - n, lambda n: (n * 0 + 1000) // n, lambda n: n % 7, lambda n: paddle.scale(n, -1.0, 1000.0)],
)
def test_a_size_that_can_fall_as_another_grows_has_no_bound(model, count):
    sizes = follow(model(trained(lambda x: others(x, count))), 5)
    assert [unknown.writer.type for unknown in sizes.unknown(sizes.vars)] == ["fill_constant"]


def either(x):
    return paddle.static.nn.cond(x.mean() > 0, lambda: paddle.concat([x, x, x]), lambda: paddle.concat([x, x]))


def test_after_a_condition_a_size_is_at_most_that_of_the_larger_branch(model):
    sizes = follow(model(trained(either)), 5)
    (joined,) = table.having(sizes.program.ops, table.Trait.SELECTS)[0].writes
    assert (sizes.vars[joined].shape, sizes.largest()[joined].shape) == ((-1, 6, 8), (15, 6, 8))


def looped(step):
    def forward(x):
        start = paddle.zeros([1], "int64"), x.detach() + 1, paddle.shape(x)[:1]
        _, state, count = paddle.static.nn.while_loop(
            lambda i, *_: i < 3, lambda i, *rest: (i + 1, *step(*rest)), start
        )
        return state.mean() + paddle.ones(count).mean() + x.mean()

    return trained(forward)


@pytest.mark.parametrize(
    ("step", "writers"),
    [
        (lambda state, count: (paddle.concat([state, state]), count), {"while"}),
        (lambda state, count: (paddle.tanh(state), count + 1), {"fill_constant"}),
    ],
)
def test_what_a_loop_makes_larger_is_not_known(model, step, writers):
    sizes = follow(model(looped(step)), 5)
    assert writers <= {unknown.writer.type for unknown in sizes.unknown(sizes.vars)}


@pytest.mark.parametrize("name", ["while_loop", "convnet", "gpt"])
def test_an_ordinary_model_has_no_unknown_size(model, name):
    sizes = follow(model(name), 5)
    assert sizes.unknown(name for op in sizes.program.all_ops() for name in op.reads + op.writes) == []
