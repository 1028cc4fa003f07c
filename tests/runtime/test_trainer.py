"""One rank, in this process: steps, state, the learning rate, and what is refused before any rank connects."""

import json
import shutil

import numpy as np
import paddle
import pytest

from meshpass import MeshpassError
from meshpass.runtime import Trainer
from support import feeds, scenes
from support.cluster import Cluster
from support.commands import manifest_of, passes, rewrite
from support.compare import serial_run
from support.models import owned
from support.models.parts import classify, features

WEIGHT = "linear_0.w_0"


def cast_by_paddle(value, dtype):
    with paddle.base.dygraph.guard():
        return paddle.to_tensor(value).astype(dtype).astype("float32").numpy()


def assert_same(state, expected):
    assert state.keys() == expected.keys()
    for name, value in state.items():
        np.testing.assert_array_equal(value, expected[name], name, strict=True)


@pytest.mark.parametrize("name", ["mlp", "convnet", "lstm", "schedule", "cond"])
def test_a_serial_folder_trains_and_resumes(model, name, tmp_path):
    serial = serial_run(model(name))
    whole = scenes.train(model(name), serial.batches)
    assert whole["losses"] == pytest.approx(serial.losses)
    scenes.train(model(name), serial.batches[:2], save=tmp_path / "saved.npz")
    resumed = scenes.train(model(name), serial.batches[2:], load=tmp_path / "saved.npz")
    assert (resumed["losses"], resumed["updates"]) == (whole["losses"][2:], 3)
    assert_same(resumed["state"], whole["state"])


def test_a_step_is_one_micro_step(model, tmp_path):
    trainer = Trainer(rewrite(model("mlp"), "-p", "gradient-merge:steps=2"))
    batch, start = feeds.batches(model("mlp"))[0], trainer.state()
    trainer.save(tmp_path / "start.npz")
    trainer.step(batch)
    assert (trainer.micro_steps, trainer.updates) == (2, 0)
    assert_same(trainer.state(), start)
    for call, argument in [(trainer.save, "never"), (trainer.load, tmp_path / "start.npz"), (trainer.set_state, {})]:
        with pytest.raises(MeshpassError, match="after 1 of an update's 2 micro-steps"):
            call(argument)
    fetched = trainer.run(batch, [WEIGHT])
    assert trainer.updates == 1
    assert not np.array_equal(fetched[WEIGHT], start[WEIGHT])
    np.testing.assert_array_equal(fetched[WEIGHT], trainer.state()[WEIGHT])


def test_a_bad_feed_is_named_and_moves_nothing(model):
    trainer, batch = Trainer(model("mlp")), feeds.batches(model("mlp"))[0]
    for feed, message in [
        ({"x": batch["x"]}, "the feed lacks label"),
        (batch | {"y": batch["x"]}, "has no variable y"),
        (batch | {"learning_rate_0": np.float32(1)}, "is state, not a feed"),
        (batch | {"x": batch["x"][:, :3]}, r"^Paddle could not run a step: [^\n]*shape[^\n]*$"),
    ]:
        with pytest.raises(MeshpassError, match=message):
            trainer.step(feed)
    assert trainer.step(batch) == pytest.approx(serial_run(model("mlp")).losses[0])
    assert trainer.updates == 1


@pytest.mark.parametrize("name", ["finetune", "lstm"])
def test_weights_and_a_rate_act_as_if_written_in_the_scope(model, name):
    trainer, oracle = Trainer(model(name)), Cluster(model(name))
    weights = {key: value * 0.5 for key, value in trainer.state().items() if key.endswith(("w_0", "w_1"))}
    trainer.set_state(weights)
    trainer.set_learning_rate(0.25)
    for key, value in (weights | {"learning_rate_0": 0.25}).items():
        oracle.ranks[0][key] = value
    for batch in feeds.batches(model(name)):
        assert trainer.step(batch) == pytest.approx(oracle.step(batch))


def test_rnn_weights_stay_views_of_their_buffer(model):
    trainer, oracle = Trainer(model("lstm")), Cluster(model("lstm"))
    (buffer,) = (name for name, value in oracle.state().items() if name not in trainer.state() and value.size > 100)
    trainer.set_state({name: np.full_like(value, 0.5) for name, value in trainer.state().items()})
    assert set(np.array(trainer._held.scope.find_var(buffer).get_tensor())) == {0.5}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_weight_goes_to_its_master_and_rounded_to_its_half_copy(model, dtype):
    value = np.random.default_rng(0).normal(size=(8, 16)).astype("float32")
    value[0, :4] = 1 + 2.0**-8, 1 + 3 * 2.0**-8, np.nan, np.inf
    found = scenes.half_copies(rewrite(model("mlp"), "-p", f"amp:level=o2,dtype={dtype}"), {WEIGHT: value})
    np.testing.assert_array_equal(found["state"][WEIGHT], value, strict=True)
    np.testing.assert_array_equal(found["own"][WEIGHT], cast_by_paddle(value, dtype))


def test_a_frozen_half_weight_reads_as_float32(model):
    value = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")
    found = scenes.half_copies(rewrite(model("finetune"), "-p", "amp:level=o2,dtype=bfloat16"), {WEIGHT: value})
    np.testing.assert_array_equal(found["state"][WEIGHT], cast_by_paddle(value, "bfloat16"), strict=True)


def own_master():
    loss = classify(features())
    paddle.optimizer.SGD(0.1).minimize(loss)
    master = paddle.static.create_global_var([8, 8], 0.0, "float32", persistable=True, name="master")
    (op,) = (op for op in loss.block.ops if op.type == "sgd" and op.input("Param") == [WEIGHT])
    op.desc.set_input("MasterParam", [master.name])
    return loss


def test_a_master_of_the_serial_program_follows_its_weight(model):
    trainer, ones = Trainer(model(own_master)), np.ones((8, 8), "float32")
    trainer.set_state({WEIGHT: ones})
    np.testing.assert_array_equal(trainer.state()["master"], ones)
    trainer.set_state({WEIGHT: ones, "master": ones * 2})
    np.testing.assert_array_equal(trainer.state()["master"], ones * 2)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"linear_0.w": 0.0}, "no state named linear_0.w. Did you mean linear_0.w_0"),
        ({WEIGHT: np.zeros((16, 8))}, r"has the shape \[8, 16\], not \[16, 8\]"),
        ({WEIGHT: 0.0}, r"has the shape \[8, 16\], not \[\]"),
        ({WEIGHT: np.zeros((8, 16), "uint16")}, "holds float32, and the value given is uint16"),
        ({WEIGHT: [[0.0], []]}, "is not an array"),
    ],
)
def test_bad_state_is_refused_whole(model, state, message):
    trainer = Trainer(model("mlp"))
    start = trainer.state()
    with pytest.raises(MeshpassError, match=message):
        trainer.set_state({"linear_0.b_0": np.ones(16)} | state)
    assert_same(trainer.state(), start)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_paddles_own_tensors_are_taken_and_its_mode_is_left_alone(model, dtype):
    folder, value = model("mlp"), np.arange(16, dtype="float32")
    with paddle.base.dygraph.guard():
        trainer = Trainer(folder)
        trainer.set_state({"linear_0.b_0": paddle.to_tensor(value).astype(dtype)})
        assert paddle.in_dynamic_mode()
    np.testing.assert_array_equal(trainer.state()["linear_0.b_0"], value)


@pytest.mark.parametrize(
    ("name", "rate", "message"),
    [("schedule", 0.1, "a schedule of its own"), (owned.two_optimizers, 0.1, "several"), ("mlp", np.nan, "finite")],
)
def test_a_rate_that_would_not_hold_is_refused(model, name, rate, message):
    with pytest.raises(MeshpassError, match=message):
        Trainer(model(name)).set_learning_rate(rate)


def test_a_job_with_no_startup_waits_for_all_of_its_state(model, tmp_path):
    serial = serial_run(model("mlp"))
    trainer = Trainer(rewrite(model("mlp") / "main.pdmodel", "-p", "gradient-merge:steps=2"))
    trainer.set_state({name: value for name, value in serial.start.items() if name != WEIGHT})
    for call, argument in [(trainer.step, serial.batches[0]), (trainer.save, tmp_path / "saved.npz")]:
        with pytest.raises(MeshpassError, match=f"no startup gives a value to {WEIGHT}. Call load or set_state"):
            call(argument)
    trainer.set_state({WEIGHT: serial.start[WEIGHT]})
    assert [scenes.update(trainer, batch) for batch in serial.batches] == pytest.approx(serial.losses)


@pytest.mark.parametrize(
    ("ranks", "arguments", "message"),
    [
        (1, "--mesh dp=2 -p data-parallel", r"has 2 ranks \(dp=2\), and 1 were started.*--nproc_per_node 2"),
        (2, "-p recompute", "the 2 processes would each train alone"),
        (2, "--mesh dp=2 -p data-parallel", "PADDLE_MASTER is not set"),
        ("two", "-p recompute", "PADDLE_TRAINERS_NUM is 'two'"),
    ],
)
def test_what_would_run_wrongly_is_refused(model, monkeypatch, ranks, arguments, message):
    for variable in (
        "PADDLE_MASTER",
        "PADDLE_TRAINER_ENDPOINTS",
        "PADDLE_CURRENT_ENDPOINT",
    ):  # so that no socket can be opened
        monkeypatch.delenv(variable, raising=False)
    job = rewrite(model("mlp"), *arguments.split())
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", str(ranks))
    with pytest.raises(MeshpassError, match=message):
        Trainer(job)


def test_a_part_of_a_job_is_refused(model):
    with pytest.raises(MeshpassError, match="uses ring 1, which no manifest gives this rank"):
        Trainer(rewrite(model("mlp"), "--mesh", "dp=2", *passes("data-parallel")) / "rank0")
    with pytest.raises(MeshpassError, match=r"no startup initialises .* Give the whole job folder"):
        Trainer(rewrite(model("mlp"), "-p", "gradient-merge:steps=2") / "main.pdmodel")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda manifest: manifest.pop("state"), "has no state"),
        (lambda manifest: manifest["state"][WEIGHT].update(ranks=[1]), f"entry for {WEIGHT}"),
    ],
)
def test_a_damaged_manifest_is_refused(model, tmp_path, damage, message):
    job = shutil.copytree(rewrite(model("mlp"), "-p", "recompute"), tmp_path / "job")
    damage(manifest := manifest_of(job))
    (job / "meshpass.json").write_text(json.dumps(manifest))
    with pytest.raises(MeshpassError, match=message):
        Trainer(job)
