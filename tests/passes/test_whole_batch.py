"""Replicas and micro-steps make the update of the whole batch, or a warning names the op that keeps them from it."""

import functools

import paddle
import pytest

from meshpass.runtime import Trainer
from support import compare
from support.commands import passes, refusal, report, rewrite, run
from support.models import losses
from support.models.losses import MEANS, MIXING, SEVERAL_COUNTS, WEIGHTED

REPLICAS = ["--mesh", "dp=4", *passes("data-parallel")]
MICRO_STEPS = passes("gradient-merge:steps=4")
BOTH = ["--mesh", "dp=2", *passes("gradient-merge:steps=2", "sharding:stage=2")]
EVERY_LOSS = MEANS | WEIGHTED | SEVERAL_COUNTS | {name: loss for name, (loss, _) in MIXING.items()}


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    @functools.cache
    def export(name):
        return losses.export(losses.model(EVERY_LOSS.get(name, name)), tmp_path_factory.mktemp("loss") / "serial")

    return export


def warnings(serial, *arguments):
    return report("apply", serial, *arguments, "--stat")["warnings"]


def assert_exact(serial, *arguments, precision="float32"):
    job = rewrite(serial, "--strict", *arguments)
    compare.assert_trains_alike(serial, job, precision, mean_loss=False)
    assert report("check", job)["findings"] == []


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_needs_no_weights(serial, name):
    job = rewrite(serial(name), "--strict", *BOTH)
    compare.assert_trains_alike(serial(name), job)


@pytest.mark.parametrize("split", [REPLICAS, MICRO_STEPS, BOTH], ids=["replicas", "micro-steps", "both"])
@pytest.mark.parametrize("name", WEIGHTED)
def test_shares_make_the_serial_update(serial, name, split):
    assert_exact(serial(name), *split)


@pytest.mark.parametrize("name", SEVERAL_COUNTS)
def test_terms_with_counts_of_their_own_are_exact_across_replicas_alone(serial, name):
    assert_exact(serial(name), *REPLICAS)
    (warning,) = warnings(serial(name), *MICRO_STEPS)
    assert "elementwise_div" in warning or "reduce_mean" in warning
    assert "more replicas" in warning


@pytest.mark.parametrize("split", [REPLICAS, MICRO_STEPS], ids=["replicas", "micro-steps"])
@pytest.mark.parametrize("name", MIXING)
def test_a_loss_that_mixes_samples_gets_one_warning_that_names_the_op(serial, name, split):
    (warning,) = warnings(serial(name), *split)
    assert MIXING[name][1] in warning.partition("(")[0]


def test_forward_state_differs_under_micro_steps_alone(serial):
    (warning,) = warnings(serial(losses.annealed), *MICRO_STEPS)
    assert "increment" in warning
    assert_exact(serial(losses.annealed), *REPLICAS)


@pytest.mark.parametrize("name", ["ignore_index", "masked_select", "masked mean and penalty", "sum and penalty"])
@pytest.mark.parametrize(
    ("pipeline", "precision"),
    [
        ("amp:level=o2,init_loss_scaling=256 recompute data-parallel tensor-parallel", "float16"),
        ("tensor-parallel gradient-merge:steps=2 recompute amp:init_loss_scaling=256 sharding:stage=3", "float16"),
        ("amp:level=o2,dtype=bfloat16 gradient-merge:steps=2 sharding:stage=1 tensor-parallel", "bfloat16"),
    ],
)
def test_weights_combine_with_every_pass(serial, name, pipeline, precision):
    assert_exact(serial(name), "--mesh", "dp=2,mp=2", *passes(*pipeline.split()), precision=precision)


def test_micro_steps_send_no_counts(serial):
    job = rewrite(serial("ignore_index"), *BOTH)
    each_step = [op for op in compare.descs.load(job / "rank0/main.pdmodel").blocks[0].ops if op.type[-6:] == "reduce"]
    assert {op.type for op in each_step} == {"reduce"}  # of gradients, to their owners. A count would be all-reduced


@pytest.mark.parametrize(("name", "avg", "gain"), [("sum", "true", 0.25), ("mean", "false", 4), ("sum", "false", 1)])
def test_an_explicit_avg_is_honoured(serial, name, avg, gain):
    job = rewrite(serial(name), "--strict", *passes(f"gradient-merge:steps=4,avg={avg}"))
    compare.assert_trains_alike(serial(lambda t: EVERY_LOSS[name](t) * gain), job, mean_loss=False)


def test_an_explicit_avg_on_a_masked_mean_is_warned_of(serial):
    (warning,) = warnings(serial("ignore_index"), *passes("gradient-merge:steps=4,avg=true"))
    assert "Leave avg out" in warning


def test_a_merged_job_is_not_weighted_a_second_time(serial):
    merged = rewrite(serial("ignore_index"), *MICRO_STEPS)
    assert "in one command" in refusal("apply", merged, *REPLICAS)
    job = rewrite(merged, *passes("amp:init_loss_scaling=256"))
    compare.assert_trains_alike(serial("ignore_index"), job, "float16", mean_loss=False)


@pytest.mark.parametrize("batch", [1, 8])
def test_a_sum_over_a_fixed_batch_size_is_not_taken_for_a_sum(tmp_path, batch):
    def builder(reduce):
        x = paddle.static.data("x", [batch, 4, 8])
        each = paddle.nn.Linear(8, 2)(x.reshape([batch * 4, 8])).square()
        return reduce(each), paddle.optimizer.SGD(0.1)

    mean = losses.models.export(functools.partial(builder, paddle.mean), tmp_path / "mean")
    run("apply", mean, "--strict", *REPLICAS)
    scaled = losses.models.export(functools.partial(builder, lambda each: each.sum() / batch / 2), tmp_path / "scaled")
    (warning,) = warnings(scaled, *REPLICAS)
    assert "may be the batch size" in warning


@pytest.mark.parametrize("name", WEIGHTED)
def test_update_and_evaluate_return_the_loss_of_the_whole_batch(serial, name):
    trainer, expected = Trainer(rewrite(serial(name), *MICRO_STEPS)), compare.serial_run(serial(name))
    assert trainer.evaluate(expected.batches[0]) == pytest.approx(expected.losses[0], rel=1e-5)
    assert [trainer.update(batch) for batch in expected.batches] == pytest.approx(expected.losses, rel=1e-5)
