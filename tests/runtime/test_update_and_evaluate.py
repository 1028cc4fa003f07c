"""One rank, in this process: whole updates, evaluation, random numbers and emulated half precision."""

import numpy as np
import paddle
import pytest
from paddle import nn

from meshpass import MeshpassError
from meshpass.ir import Var
from meshpass.runtime import Trainer
from meshpass.runtime.batches import open_sizes, sample_counts
from support import descs, feeds, scenes
from support.cluster import Cluster
from support.commands import passes, rewrite
from support.compare import TOLERANCES, serial_run
from support.models import precision
from support.models.parts import classify, cross_entropy, features, linear, momentum

MERGE = passes("gradient-merge:steps=4")


def regularised():
    """It has dropout, batch norm, and a counter that the forward pass moves and the loss reads."""
    calls = paddle.static.create_global_var([1], 0.0, "float32", persistable=True, name="calls")
    paddle.increment(calls)
    hidden = nn.Dropout(0.5)(nn.BatchNorm1D(16)(linear(features(), 16)))
    logits = paddle.assign(
        linear(hidden * calls, 8, weight_attr="head.w_0", bias_attr="head.b_0"), paddle.static.data("logits", [-1, 8])
    )
    logits.desc.set_need_check_feed(False)
    logits.stop_gradient = False
    return cross_entropy(logits), momentum()


def fixed_batch():
    x, weights = paddle.static.data("x", [4, 8]), paddle.static.data("weights", [8])
    error = linear(x * weights, 1) - paddle.static.data("y", [4, 1])
    return paddle.mean(error * error), momentum()


def noisy():
    return classify(features() + paddle.randn([8])), momentum()


def test_an_update_on_micro_batches_is_the_serial_one(model):
    trainer, serial = Trainer(rewrite(model("gpt"), *MERGE)), serial_run(model("gpt"))
    assert [trainer.update(batch) for batch in serial.batches] == pytest.approx(serial.losses, rel=1e-5)
    assert trainer.updates == len(serial.batches)


def test_a_batch_that_cannot_be_split_is_refused_before_anything_moves(model):
    trainer, serial = Trainer(rewrite(model("mlp"), *MERGE)), serial_run(model("mlp"))
    batch = serial.batches[0]
    with pytest.raises(MeshpassError, match="6 samples, which do not split into 4"):
        trainer.update({name: values[:6] for name, values in batch.items()})
    with pytest.raises(MeshpassError, match="label, x differ in their first dimension"):
        trainer.update(batch | {"x": batch["x"][:8]})
    assert trainer.update(batch) == pytest.approx(serial.losses[0])
    trainer.step(batch)
    with pytest.raises(MeshpassError, match="cannot update after 1 of an update's 4 micro-steps"):
        trainer.update(batch)


def test_with_a_fixed_batch_size_samples_are_split_and_other_feeds_are_not(model):
    random = np.random.default_rng(0)
    x, y, weights = (random.normal(size=shape).astype("float32") for shape in ((16, 8), (16, 1), (8,)))
    whole, stepped = (Trainer(rewrite(model(fixed_batch), *MERGE)) for _ in range(2))
    losses = [stepped.step({"x": xs, "y": ys, "weights": weights}) for xs, ys in zip(np.split(x, 4), np.split(y, 4))]
    assert whole.update({"x": x, "y": y, "weights": weights}) == pytest.approx(np.mean(losses))
    for short in ({"x": x, "y": y[:4]}, {"x": x[:4], "y": y[:4]}):
        with pytest.raises(MeshpassError, match="y holds one micro-batch, and update takes all 4"):
            whole.update(short | {"weights": weights})


@pytest.mark.parametrize("specs", [(), ("recompute", "gradient-merge:steps=2")])
def test_evaluate_is_the_model_in_test_mode(model, specs):
    trainer, (first, second, _) = (
        Trainer(rewrite(model(regularised), *passes(*specs))),
        feeds.batches(model(regularised)),
    )
    trainer.update(first)
    state = trainer.state()
    scale, bias, mean, variance = (state[f"batch_norm1d_0.{name}"] for name in ("w_0", "b_0", "w_1", "w_2"))
    hidden = (second["x"] @ state["linear_0.w_0"] + state["linear_0.b_0"] - mean) / np.sqrt(variance + 1e-5)
    logits = (hidden * scale + bias) * (state["calls"] + 1) @ state["head.w_0"] + state["head.b_0"]
    np.testing.assert_allclose(trainer.evaluate({"x": second["x"]}, ["logits"])["logits"], logits, rtol=1e-4, atol=1e-5)
    losses = np.log(np.exp(logits).sum(1)) - np.take_along_axis(logits, second["label"], 1)[:, 0]
    assert trainer.evaluate(second) == pytest.approx(losses.mean(), rel=1e-5)


def test_evaluate_leaves_no_trace_on_training(model):
    def trained(evaluates):
        paddle.seed(1)
        trainer, losses = Trainer(rewrite(model(regularised), "-p", "gradient-merge:steps=2")), []
        for batch in feeds.batches(model(regularised)):
            losses.append(trainer.step(batch))
            if evaluates:
                trainer.evaluate(batch)
        return losses, trainer.updates, trainer.state()

    np.testing.assert_equal(trained(True), trained(False))


def test_evaluate_names_what_it_cannot_give(model):
    trainer, batch = Trainer(model("mlp")), feeds.batches(model("mlp"))[0]
    with pytest.raises(MeshpassError, match="the feed lacks label"):
        trainer.evaluate({"x": batch["x"]})
    with pytest.raises(MeshpassError, match=r"the forward pass does not compute linear_0\.w_0@GRAD"):
        trainer.evaluate(batch, ["linear_0.w_0@GRAD"])


@pytest.mark.parametrize("builder", [regularised, noisy])
def test_random_ops_follow_paddles_seed_and_resume(model, builder, tmp_path):
    def losses(seed, count, load=None, save=None):
        paddle.seed(seed)
        trainer = Trainer(model(builder))
        if load:
            trainer.load(load)
        trainer.set_learning_rate(0.0)
        found = [trainer.update(feeds.batches(model(builder))[0]) for _ in range(count)]
        if save:
            trainer.save(save)
        return found

    straight = losses(1, 4)
    assert len({*straight, *losses(2, 4)}) == 8
    assert losses(1, 2, save=tmp_path / "saved.npz") + losses(2, 2, load=tmp_path / "saved.npz") == straight


@pytest.mark.parametrize("dtype", ["float16,init_loss_scaling=256", "bfloat16"])
def test_half_parameters_resume_exactly(model, dtype, tmp_path):
    job, batches = rewrite(model("mlp"), "-p", f"amp:level=o2,dtype={dtype}"), feeds.batches(model("mlp"))
    first = scenes.train(job, batches[:1], save=tmp_path / "saved.npz")["losses"]
    rest = scenes.train(job, batches[1:], load=tmp_path / "saved.npz")["losses"]
    assert first + rest == scenes.train(job, batches)["losses"]


def test_evaluate_warns_once_of_noise_that_has_no_test_mode(model, caplog):
    for builder in (regularised, noisy):
        trainer = Trainer(model(builder))
        for batch in feeds.batches(model(builder)):
            trainer.evaluate(batch)
    (record,) = caplog.records
    assert "gaussian_random" in record.message


@pytest.mark.parametrize(
    ("shapes", "given", "counts"),
    [
        ({"anchors": (-1, 4), "x": (-1, 4)}, [{"anchors": (8, 4), "x": (n, 4)} for n in (1, 6)], (1, 6)),
        ({"x": (5, -1, 4)}, [{"x": (5, n, 4)} for n in (2, 7)], (2, 7)),
        ({"a": (-1,), "x": (-1, -1), "y": (-1,)}, [{"a": (n,), "x": (4, n), "y": (4,)} for n in (3, 9)], (4, 4)),
        ({"x": (4, 4)}, [{"x": (4, 4)}] * 2, (1, 1)),
    ],
)
def test_samples_are_counted_by_the_feeds_that_hold_them(shapes, given, counts):
    variables = {name: Var(name, shape=shape) for name, shape in shapes.items()}
    sizes = [open_sizes({name: np.zeros(shape) for name, shape in feed.items()}, variables) for feed in given]
    assert sample_counts(sizes) == counts


def test_the_scripts_own_random_numbers_are_left_alone(model):
    trainer, generator = Trainer(model(noisy)), paddle.seed(3)
    expected = generator.random()
    paddle.seed(3)
    trainer.update(feeds.batches(model(noisy))[0])
    assert generator.random() == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "builder", ["convnet", precision.own_casts, precision.nested, precision.einsum, precision.norms]
)
def test_half_precision_is_emulated_and_says_so_once(model, builder, dtype, caplog):
    job = rewrite(model(builder), "-p", f"amp:level=o2,dtype={dtype}" + ",init_loss_scaling=256" * (dtype == "float16"))
    trainer, oracle, batches = Trainer(job), Cluster(job), feeds.batches(model(builder))
    assert [trainer.update(batch) for batch in batches] == pytest.approx([*map(oracle.step, batches)], rel=1e-5)
    assert caplog.text.count(f"{dtype} is emulated") == 1


def test_a_model_that_is_half_by_itself_updates_its_masters(model):
    folder = model(precision.stored_in("float16"))
    trainer = Trainer(folder)
    start, batch = trainer.state(), feeds.batches(folder)[0]
    assert trainer.update(batch) > trainer.update(batch)
    ops = [descs.inputs(op) for op in descs.every_op(descs.load(folder / "main.pdmodel")) if op.type == "momentum"]
    assert ops
    for (half,), (master,) in ((slots["Param"], slots["MasterParam"]) for slots in ops):
        assert not np.array_equal(trainer.state()[master], start[master])
        np.testing.assert_allclose(trainer.state()[half], trainer.state()[master], TOLERANCES["float16"][0], 1e-7)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf")])
def test_a_timeout_that_is_no_duration_is_refused(timeout):
    with pytest.raises(MeshpassError, match="timeout is in seconds"):
        Trainer("example:mlp", timeout=timeout)
