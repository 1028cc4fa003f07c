"""Steps that optimizer.minimize alone does not build: each is rewritten rightly, refused, or warned about."""

import paddle
import pytest

from support import compare
from support.commands import refusal, report, rewrite
from support.models.parts import features, linear

MERGE = ("-p", "gradient-merge:steps=2")
REPLICATE = ("--mesh", "dp=2", "-p", "data-parallel")


def errors():
    return linear(paddle.tanh(linear(features(), 8)), 1) - paddle.static.data("y", [-1, 1])


def partly_by_hand():
    loss, optimizer = paddle.mean(errors() ** 2), paddle.optimizer.SGD(0.1)
    pairs = optimizer.backward(loss)
    optimizer.apply_gradients(pairs[:2])
    for parameter, gradient in pairs[2:]:
        paddle.assign(parameter - 0.1 * gradient, parameter)
    return loss


def moving_average():
    loss = paddle.mean(errors() ** 2)
    paddle.optimizer.SGD(0.1).minimize(loss)
    paddle.static.ExponentialMovingAverage(0.9).update()
    return loss


def with_loss(loss):
    return lambda: (loss(errors()), paddle.optimizer.SGD(0.01))


@pytest.mark.parametrize("arguments", [MERGE, REPLICATE])
def test_an_update_by_hand_beside_an_optimizer_is_refused(model, arguments):
    assert "is part of the update but reads" in refusal("apply", model(partly_by_hand), *arguments)


def test_the_refusal_names_the_update_by_hand_and_not_the_overflow_check_before_it(model):
    message = refusal("apply", model(partly_by_hand), "-p", "amp:dtype=float16", *MERGE)
    assert "gradient-merge: scale (" in message


def test_check_does_not_take_a_master_that_is_updated_by_hand_for_an_accumulator(model):
    job = rewrite(model(partly_by_hand), "-p", "amp:dtype=float16,level=o2,init_loss_scaling=64")
    assert report("check", job)["findings"] == []
    compare.assert_trains_alike(model(partly_by_hand), job, "float16")


def test_a_moving_average_and_its_counter_move_once_for_each_update(model):
    serial = model(moving_average)
    compare.assert_trains_alike(serial, rewrite(serial, *MERGE, *REPLICATE))


@pytest.mark.parametrize(
    ("loss", "op"),
    [
        (lambda e: paddle.sum(e**2) / paddle.sum(paddle.abs(e)), "elementwise_div"),
        (lambda e: paddle.mean((e - e.mean(0)) ** 2), "elementwise_sub"),
        (lambda e: paddle.sqrt(paddle.mean(e**2)), "sqrt"),
        (lambda e: paddle.mean(paddle.amax(e**2, 0)), "reduce_amax"),
    ],
)
def test_a_loss_that_mixes_samples_is_warned_about(model, loss, op):
    (warning,) = report("apply", model(with_loss(loss)), *REPLICATE)["warnings"]
    assert warning.startswith(f"data-parallel: {op} ")


@pytest.mark.parametrize(
    "loss",
    [
        lambda e: paddle.mean(e**2) + paddle.sum(e**2),
        lambda e: 0.5 * paddle.mean(e**2) + paddle.mean(paddle.sum(e, -1)),
    ],
)
def test_a_loss_of_sums_and_means_is_exact(model, loss):
    serial = model(with_loss(loss))
    compare.assert_trains_alike(serial, rewrite(serial, *REPLICATE, "--strict"), mean_loss=False)


def test_a_job_cannot_lose_the_startup_of_its_new_state(model):
    serial = model("line")
    merged = rewrite(serial, *MERGE)
    for arguments in ([merged, "--startup", serial / "startup.pdmodel"], [merged / "main.pdmodel"]):
        assert "does not initialise it" in refusal("apply", *arguments, *REPLICATE)


def test_one_rank_does_not_become_a_job(model, tmp_path):
    rank = rewrite(model("line"), *REPLICATE) / "rank1"
    assert "one rank of a job" in refusal("apply", rank, "-o", tmp_path / "job")
