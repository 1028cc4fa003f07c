"""`verify --launch`. Each run starts several processes, so one job stands for several cases."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import paddle
import pytest

from meshpass.errors import MeshpassError
from meshpass.ir import DType
from meshpass.runtime import backend
from meshpass.verify import launched, launcher
from support.commands import refusal, report, rewrite, run
from support.launcher import skip_unless_isolated
from support.models.parts import adamw, classify, features, linear, momentum
from support.tamper import Tampered, by

REPLICATED = "--mesh", "dp=2", "-p", "data-parallel:bucket_mb=0"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    skip_unless_isolated()
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    yield
    assert os.listdir() == []


def mismatch(serial, tampered):
    options = "--launch", "--updates", 2, "--format", "json"
    found = json.loads(run("verify", serial, tampered.save(), *options, status=1).stdout)
    assert found["ok"] is False
    return found["mismatch"]


def test_a_right_job_passes_despite_dropout_overflows_and_summed_gradients(model):
    serial = model("gpt_dropout")
    passes = "-p tensor-parallel -p amp:init_loss_scaling=1e7,decr_ratio=0.1 -p gradient-merge:steps=2,avg=false"
    found = report("verify", serial, rewrite(serial, "--mesh", "mp=2", *passes.split()), "--launch")
    assert (found["ok"], found["updates"], found["mismatch"]) == (True, 3, None)
    assert f"with Paddle {backend.paddle.__version__}" in found["devices"]
    assert all(0 < error < 0.05 for error in found["errors"].values())
    assert "dropout was switched off" in found["notes"][0]
    assert any("the loss scale overflowed" in note for note in found["notes"])


def test_a_pipeline_whose_first_stage_is_all_float32_gets_the_limits_of_half(monkeypatch):
    def stop(side, spec, folder):
        raise MeshpassError(f"at {spec.bits} bits")

    monkeypatch.setattr(launched, "record", stop)
    job = rewrite("example:gpt", "--mesh", "pp=2", "-p", "amp", "-p", "pipeline:cuts=embedding_0.tmp_0")
    assert f"at {launched.LIMITS[DType.FLOAT16].bits} bits" in refusal("verify", "example:gpt", job, "--launch")


def with_a_setting():
    weights = paddle.static.data("weights", [8])
    return classify(features() * weights), momentum()


@pytest.mark.parametrize("how", [(), ("--launch",)])
def test_a_feed_that_holds_no_samples_is_the_same_on_every_replica(model, how):
    serial = model(with_a_setting)
    assert report("verify", serial, rewrite(serial, *REPLICATED), "--feeds", serial / "feeds.npz", *how)["ok"]


def test_a_wrong_scale_shows_behind_a_clip_and_adam(model, tmp_path):
    job = Tampered(rewrite(model("gpt"), *REPLICATED, "-p", "gradient-merge:steps=2"), tmp_path / "job")
    job.set("scale", by("data-parallel"), which=None, attributes={"scale": 1.0})
    found = mismatch(model("gpt"), job)
    assert (found["when"], found["problem"][:17]) == ("update 1", "the clip's factor")


def test_a_dropped_reduction_shows_as_replicas_that_drift_apart(model, tmp_path):
    job = Tampered(rewrite(model("mlp"), *REPLICATED), tmp_path / "job")
    job.drop("all_reduce")
    found = mismatch(model("mlp"), job)
    assert (found["rank"], found["problem"][:28]) == (1, "the ranks have drifted apart")


def test_batch_norm_over_several_micro_batches_cannot_be_judged(model):
    job = rewrite(model("convnet"), "-p", "gradient-merge:steps=2")
    shown = run("verify", model("convnet"), job, "--launch", status=2).stdout
    assert shown.startswith("cannot tell: ")
    assert "a right job would differ too: batch_norm" in shown


def ignores_padding():
    logits, labels = linear(features(6, 8), 4), paddle.static.data("labels", [-1, 6, 1], "int64")
    return paddle.nn.functional.cross_entropy(logits, labels, ignore_index=0), momentum()


def test_a_masked_mean_is_held_to_the_whole_batch(model, tmp_path):
    """Micro-steps that count alike are wrong for it, which shows only where their padding is uneven."""
    serial = model(ignores_padding)
    assert report("verify", serial, rewrite(serial, *REPLICATED), "--launch")["verdict"] == "equal"
    unweighted = rewrite(serial, "-p", "gradient-merge:steps=2,avg=true")
    assert run("verify", serial, unweighted, "--launch", status=1).stdout.startswith("mismatch")
    np.savez(tmp_path / "even.npz", x=np.random.default_rng(0).normal(size=(4, 6, 8)), labels=np.ones((4, 6, 1), int))
    result = run("verify", serial, unweighted, "--launch", "--feeds", tmp_path / "even.npz", status=2)
    assert result.stdout.startswith("cannot tell: the two agree on these batches")
    assert "warning: " in result.stderr


def test_weight_decay_alone_shows_nothing(model, tmp_path):
    def stuck():
        return paddle.mean(paddle.nn.functional.relu(linear(features(), 1) - 100)), adamw()

    np.savez(tmp_path / "feeds.npz", x=np.ones((4, 8)))
    options = "--launch", "--feeds", tmp_path / "feeds.npz"
    shown = run("verify", model(stuck), rewrite(model(stuck), *REPLICATED), *options, status=2).stdout
    assert "a comparison of zeros shows nothing" in shown


def test_a_failing_rank_gives_its_cause(model, tmp_path):
    job = Tampered(rewrite(model("mlp"), *REPLICATED), tmp_path / "job")
    for op in job.ops("matmul_v2", ranks=[1]):
        op.type = "no_such_op"
    message = refusal("verify", model("mlp"), job.save(), "--launch")
    assert message.startswith("error: rank 1: ")
    assert "no_such_op" in message


def test_what_this_machine_lacks_is_said_before_anything_starts(monkeypatch):
    job = rewrite("example:mlp", *REPLICATED)
    monkeypatch.setattr(launcher, "run", None)
    command = "verify", "example:mlp", job, "--launch"
    assert "and this machine has" in refusal(*command, "--batch", 10**12)
    assert "no effect without --launch" in refusal(*command[:-1], "--timeout", 5)
    monkeypatch.setattr(backend, "gpu_count", lambda: 1)
    assert "2 ranks, and Paddle has GPUs for 1" in refusal(*command)
    monkeypatch.setitem(sys.modules, "paddle", None)
    monkeypatch.delitem(sys.modules, backend.__name__)
    assert "Install meshpass[paddle]" in refusal(*command)


def test_a_command_sees_loopback_alone_unless_there_is_an_obstacle(tmp_path, monkeypatch):
    command = [sys.executable, "-c", "import os; print(os.readlink('/proc/self/ns/net'))"]
    shares_network = []
    for obstacle in (None, "there is no unshare"):
        monkeypatch.setattr(launcher, "obstacle", lambda obstacle=obstacle: obstacle)
        assert launcher.run(command, tmp_path, 60) == 0
        shares_network.append((tmp_path / "launcher.log").read_text().strip() == os.readlink("/proc/self/ns/net"))
    assert shares_network == [False, True]


def test_an_interrupt_leaves_no_rank_behind(tmp_path):
    (tmp_path / "wait.py").write_text("import os, time\nopen(f'{os.getpid()}.pid', 'w')\ntime.sleep(120)\n")
    script = "from meshpass.verify.launcher import *; run([*launcher(2), 'wait.py'], Path(), 120)"
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {script}"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stderr=subprocess.DEVNULL) as parent:
        while len(ranks := list(tmp_path.glob("*.pid"))) < 2 and parent.poll() is None:
            time.sleep(0.1)
        parent.send_signal(signal.SIGINT)
    assert [Path("/proc", rank.stem).exists() for rank in ranks] == [False, False]


def test_sigterm_leaves_no_process_and_no_folder_behind(tmp_path):
    """Through the command, since importing Paddle replaces its handler."""
    (tmp_path / "wait.py").write_text("import os, time\nopen(f'{os.getpid()}.pid', 'w')\ntime.sleep(120)\n")
    script = (
        "from meshpass.cli.main import main; from meshpass.verify import launched; "
        "from meshpass.verify.launcher import *; "
        "launched.record = lambda *_: run([*launcher(2), 'wait.py'], Path(), 120); main()"
    )
    job = rewrite("example:mlp", *REPLICATED)
    command = [sys.executable, "-c", script, "verify", "example:mlp", job, "--launch"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}) as parent:
        while len(ranks := list(tmp_path.glob("*.pid"))) < 2 and parent.poll() is None:
            time.sleep(0.1)
        parent.terminate()
    assert parent.returncode == -signal.SIGTERM
    assert [Path("/proc", rank.stem).exists() for rank in ranks] == [False, False]
    assert not list(tmp_path.glob("meshpass-*"))
