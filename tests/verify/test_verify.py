"""`meshpass verify` passes what real Paddle trains alike, and says when it cannot tell."""

import json
import shlex
import subprocess
import sys

import numpy as np
import paddle
import pytest

from meshpass.files.load import Stored
from meshpass.ir import DType
from meshpass.ir.numbers import rounded
from meshpass.simulate.machine import Machine
from meshpass.simulate.ranks import run_together
from support import descs, feeds, half, models
from support.cluster import Cluster
from support.commands import SHARED, needs_shared, passes, refusal, report, rewrite, run
from support.models.parts import classify, features, linear, momentum
from support.tamper import Tampered

REPLICATE = "--mesh", "dp=2", "-p", "data-parallel"
WITHOUT_PADDLE = "import sys; sys.modules['paddle'] = None; from meshpass.cli.main import main; main()"


def without_paddle(*arguments):
    return subprocess.run([sys.executable, "-c", WITHOUT_PADDLE, *map(str, arguments)], capture_output=True, text=True)


def uncommon():
    return classify(paddle.linalg.matrix_power(linear(features(8), 4).reshape([-1, 2, 2]), 2)), momentum()


@pytest.mark.parametrize("name", sorted(models.ZOO.keys() - {"sparse_embedding", "while_loop"}))
def test_the_zoo_verifies_with_no_help_from_paddle(model, name):
    job = rewrite(model(name), *REPLICATE, "-p", "gradient-merge:steps=2")
    verdict = report("verify", model(name), job, "--updates", 2)
    assert verdict["ok"]
    assert not any("Paddle ran" in note for note in verdict["notes"])


@pytest.mark.parametrize("name", ["gpt", "llama", "transformer", "convnet", "lstm", "gru", "cond", "schedule"])
def test_the_simulator_trains_as_paddle_does(model, name):
    """From Paddle's own initial values, since the two draw other random numbers."""
    real, main = Cluster(model(name)), Stored(str(model(name))).programs(0)["main"]
    machine = Machine(0, lambda *_: pytest.fail("nothing here is random"), rounds=False)
    machine.values = real.state()
    for batch in feeds.batches(model(name)):
        machine.forget_temporaries(main)
        machine.values |= batch
        run_together([machine.play(main)], {})
        assert machine.values[real.loss].item() == pytest.approx(real.step(batch), rel=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_values_are_rounded_for_real(dtype):
    random = np.random.default_rng(0)
    values = np.float32([*random.normal(size=999) * 10.0 ** random.integers(-9, 9, 999), 0, np.inf, np.nan, 257, 259])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(rounded(values, DType[dtype.upper()]), half.rounded(values, dtype))


@pytest.mark.parametrize(
    ("spec", "overflows"), [("amp", True), ("amp:level=o2,init_loss_scaling=256", True), ("amp:dtype=bfloat16", False)]
)
def test_a_float16_job_is_also_tried_on_an_overflow(model, spec, overflows):
    shown = run("verify", model("gpt"), rewrite(model("gpt"), "-p", spec)).stdout
    assert shown.startswith("verified")
    assert ("a step that overflows changes nothing" in shown) == overflows


def test_a_static_scale_that_always_overflows_is_a_mismatch(model):
    job = rewrite(model("mlp"), "-p", "amp:init_loss_scaling=1e9,use_dynamic_loss_scaling=false")
    assert "every update is skipped" in run("verify", model("mlp"), job, status=1).stdout


def test_summed_micro_steps_are_meant_to_differ(model):
    assert report("verify", model("mlp"), rewrite(model("mlp"), "-p", "gradient-merge:steps=2,avg=false"))["ok"]


def test_a_mismatch_names_the_first_tensor_its_op_and_its_rank(tmp_path):
    job = Tampered(rewrite("example:gpt", *REPLICATE), tmp_path / "job")
    job.set("layer_norm", which=1, ranks=[1], attributes={"epsilon": 1.0})
    (name,) = descs.outputs(job.ops("layer_norm", which=1, ranks=[1])[0])["Y"]
    mismatch = json.loads(run("verify", "example:gpt", job.save(), "--format", "json", status=1).stdout)["mismatch"]
    assert (mismatch["when"], mismatch["tensor"], mismatch["rank"]) == ("update 1", name, 1)
    assert "layer_norm(" in mismatch["op"]
    assert "export.py" in mismatch["source"]


def test_a_job_of_another_model_is_a_mismatch(model):
    run("verify", model("mlp"), rewrite(model("gpt"), *REPLICATE), status=1)


def test_feeds_come_from_a_file(model, tmp_path):
    serial, job = model("gpt"), rewrite(model("gpt"), *REPLICATE)
    assert report("verify", serial, job, "--feeds", serial / "feeds.npz") != report("verify", serial, job)
    given = dict(np.load(serial / "feeds.npz"))
    for arrays, words in [
        ({"other": np.zeros(1)}, "but the feeds are"),
        ({name: array[:, :3] for name, array in given.items()}, "splits into 2 micro-batches"),
        ({name: array + 0.5 for name, array in given.items()}, "but the variable is int64"),
        ({name: array + 1000 for name, array in given.items()}, "the serial program does not run"),
        ({name: array.astype(object) for name, array in given.items()}, "cannot read the feeds"),
    ]:
        np.savez(tmp_path / "feeds.npz", **arrays)
        assert words in refusal("verify", serial, job, "--feeds", tmp_path / "feeds.npz")


def test_an_op_with_no_kernel_is_run_by_paddle_or_named(model):
    serial, job = model(uncommon), rewrite(model(uncommon), "-p", "recompute")
    assert "matrix_power has no kernel here, so Paddle ran it" in report("verify", serial, job)["notes"]
    result = without_paddle("verify", serial, job)
    assert (result.returncode, result.stdout) == (2, "")
    assert "no kernel for the op matrix_power" in result.stderr


def test_what_cannot_be_run_is_never_a_pass(model):
    assert "while_grad" in refusal("verify", model("while_loop"), rewrite(model("while_loop"), *REPLICATE))
    job = rewrite(model("mlp"), *REPLICATE)
    assert "needs the startup" in refusal("verify", model("mlp") / "main.pdmodel", job)
    assert "The serial program comes first" in refusal("verify", job, model("mlp"))
    assert "too large to simulate: it would take about" in refusal("verify", model("mlp"), job, "--batch", 10**9)


def test_apply_writes_only_what_it_has_verified(model, tmp_path):
    assert report("apply", model("mlp"), *REPLICATE, "--verify", "-o", tmp_path / "job")["verify"]["ok"]
    overflowing = "amp:init_loss_scaling=1e9,use_dynamic_loss_scaling=false"
    run("apply", model("mlp"), *passes(overflowing), "--verify", "-o", tmp_path / "bad", status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["job"]


def test_it_needs_no_paddle():
    assert without_paddle("apply", "example:gpt", *REPLICATE, "-p", "amp", "--verify").returncode == 0


@needs_shared
def test_the_sample_with_every_pass(tmp_path):
    arguments = "--mesh dp=2,mp=2 -p tensor-parallel -p amp:level=o2 -p master-grad -p recompute -p sharding:stage=3"
    assert report("apply", SHARED / "programs/gpt_dropout", *shlex.split(arguments), "--verify")["verify"]["ok"]
