"""`meshpass plan`. The oracle is the real rewrite of every candidate."""

import functools

import paddle
import pytest

from meshpass.costs.cluster import cluster_of
from meshpass.errors import MeshpassError
from meshpass.files.load import load_job
from meshpass.planner import search, try_in_full
from meshpass.planner.candidates import Request, candidates
from support import feeds
from support.commands import refusal, report, rewrite, run
from support.compare import serial_run
from support.launcher import played
from support.models.parts import adamw, classify, features, linear, momentum

EIGHT = "--cluster", "8xA100-40GB"
PINNED = "--mesh", "pp=1", "--no-recompute", "--sharding", 0


def wide(rows=-1):
    """Two pairs for tensor-parallel, on sequences, and heavy enough that more than the launches count."""

    def builder():
        hidden = paddle.static.data("x", [rows, 2048, 512])
        for _ in range(2):
            hidden = hidden + linear(paddle.tanh(linear(hidden, 4096, bias_attr=False)), 512, bias_attr=False)
        return hidden.mean(), adamw()

    return builder


WIDE = wide()


@functools.cache
def every_trial(folder):
    job, request, trials = load_job(str(folder)), Request(cluster_of("8xA10"), 16, "bfloat16", 10**12), []
    for candidate in candidates(request):
        try:
            trials.append(try_in_full(job, request, candidate))
        except MeshpassError:
            continue
    return trials


@pytest.mark.parametrize("share", [1, 0.5, 0.1])
def test_no_candidate_is_over_two_per_cent_faster_than_the_plan(model, share):
    trials = every_trial(model(WIDE))
    memory = sorted(trial.needs for trial in trials)[int(share * (len(trials) - 1))]  # this share of them fits
    outcome = search(load_job(str(model(WIDE))), Request(cluster_of("8xA10"), 16, "bfloat16", memory), lambda _: None)
    fastest = min(trial.time.seconds for trial in trials if trial.needs <= memory)
    assert outcome.fitting(memory)[0].time.seconds <= 1.02 * fastest
    assert len(outcome.trials) < len(trials) / 3


def test_the_recipe_gives_a_sound_job_with_the_planned_figures(model, tmp_path):
    recipe, job = tmp_path / "plan.toml", tmp_path / "job"
    found = report("plan", model(WIDE), *EIGHT, "--global-batch", 64, "-o", recipe)
    best = found["plans"][0]
    assert (found["precision"], found["allowed_bytes"]) == ("bfloat16", 32 * 10**9)
    assert [plan["step_seconds"] for plan in found["plans"]] == sorted(plan["step_seconds"] for plan in found["plans"])
    after = report("apply", model(WIDE), "--recipe", recipe, *EIGHT, "-o", job)["costs"]["after"]
    assert {key: after[key] for key in ("mesh", "batch", "peak_bytes", "step_seconds")}.items() <= best.items()
    assert after["batch"] * after["micro_steps"] * after["mesh"].get("dp", 1) == 64
    assert report("check", job)["findings"] == []
    assert "--force" in refusal("plan", model(WIDE), *EIGHT, "--global-batch", 64, "-o", recipe)


def test_a_plan_for_four_devices_trains_as_real_processes(model, tmp_path):
    folder, batches = model("mlp"), feeds.batches(model("mlp"))
    size, recipe = len(next(iter(batches[0].values()))), tmp_path / "plan.toml"
    run("plan", folder, "--cluster", "4xH100", "--global-batch", size, "--precision", "float32", "-o", recipe)
    run("apply", folder, "--recipe", recipe, "-o", tmp_path / "job")
    for rank in played(4, tmp_path, {"plan": ("train", tmp_path / "job", batches, {})})["plan"]:
        assert rank["losses"] == pytest.approx(serial_run(folder).losses, rel=1e-5)


def test_pinned_choices_hold_and_the_output_names_the_precision(model):
    pins = "--mesh", "mp=2,pp=1", "--batch", 2, "--sharding", 2, "--accumulate", "replica", "--recompute"
    arguments = "plan", model(WIDE), "--cluster", "8xV100-32GB", "--global-batch", 16, *pins, "--no-vocab", "--sequence"
    (only,) = report(*arguments)["plans"]
    assert (only["mesh"], only["batch"]) == ({"dp": 4, "mp": 2}, 2)
    assert only["passes"] == [
        "tensor-parallel:sequence=true",
        "amp:dtype=float16,level=o2",
        "recompute",
        "sharding:stage=2,accumulate=replica",
        "gradient-merge:steps=2",
    ]
    assert "float16 with master weights" in run(*arguments).stdout


def test_a_micro_batch_that_the_file_fixes_is_kept(model, tmp_path):
    folder = model(wide(rows=4))
    found = report("plan", folder, *EIGHT, "--global-batch", 32, *PINNED, "-o", tmp_path / "plan.toml")
    assert {plan["batch"] for plan in found["plans"]} == {4}
    assert "\nbatch" not in (tmp_path / "plan.toml").read_text()
    assert "fixes the micro-batch at 4" in refusal("plan", folder, *EIGHT, "--global-batch", 32, "--batch", 2)


def test_a_feed_that_holds_no_samples_does_not_fix_the_micro_batch(model):
    def with_a_setting():
        gain = paddle.static.data("gain", [1])
        return (linear(paddle.static.data("x", [4, 8]), 8) * gain).mean(), momentum()

    found = report("plan", model(with_a_setting), "--cluster", "1xA10", "--global-batch", 8, *PINNED)
    assert [(plan["batch"], plan["passes"][-1]) for plan in found["plans"]] == [(4, "gradient-merge:steps=2")]


def test_where_nothing_fits_it_gives_a_memory_that_would(model, tmp_path):
    def plan(memory, status):
        (tmp_path / "small.toml").write_text(f'devices = 2\ndevice = "T4"\nmemory = "{memory}"')
        cluster = "--cluster", tmp_path / "small.toml", "--headroom", 0
        return run("plan", model(WIDE), *cluster, "--global-batch", 2, "-o", tmp_path / "plan.toml", status=status)

    words = plan("1MB", 1).stderr
    assert "nothing fits in 1.00 MB" in words
    assert not (tmp_path / "plan.toml").exists()
    least = float(words.partition("The least found is ")[2].partition(" MB")[0])
    plan(f"{least - 0.01}MB", 1)
    plan(f"{least + 0.01}MB", 0)


def test_one_device_in_float32_gets_a_recipe_too(tmp_path):
    arguments = "--cluster", "1xT4", "--global-batch", 4, "--precision", "float32", "-o", tmp_path / "plan.toml"
    run("plan", "example:mlp", *arguments)
    assert report("apply", "example:mlp", "--recipe", tmp_path / "plan.toml")["changes"] == []


def test_the_warnings_of_the_best_plan_are_shown(model):
    def normalised():
        return classify(paddle.nn.BatchNorm1D(8)(features())), momentum()

    done = run("plan", model(normalised), *EIGHT, "--global-batch", 16, "--mesh", "dp=8")
    assert "warning: " in done.stderr
    assert "batch_norm" in done.stderr
    header, _, *rows = done.stdout.splitlines()[3:]
    assert header.endswith("warnings")
    assert [row.split()[-1] for row in rows] == ["1"] * 3


def test_a_program_that_merges_micro_batches_is_refused():
    merging = rewrite("example:mlp", "-p", "gradient-merge:steps=4")
    assert "already merges micro-batches" in refusal("plan", merging, *EIGHT, "--global-batch", 8)


def test_a_program_with_collectives_of_its_own_is_refused(model):
    def communicating():
        hidden = linear(features(), 8)
        ends = {"inputs": {"X": hidden}, "outputs": {"Out": hidden}}
        hidden.block.append_op(type="c_allreduce_sum", attrs={"ring_id": 0}, **ends)
        return hidden.mean(), momentum()

    assert "already has a mesh" in refusal("plan", model(communicating), *EIGHT, "--global-batch", 8)


def test_float32_says_that_it_keeps_mixed_precision():
    arguments = "plan", rewrite("example:mlp", "-p", "amp"), "--cluster", "1xT4", "--global-batch", 1
    assert "already in mixed precision" in refusal(*arguments)
    assert "values in half precision" in run(*arguments, "--precision", "float32").stderr


def test_a_refusal_of_recompute_leaves_the_other_candidates():
    replaying = rewrite("example:mlp", "-p", "recompute")
    done = run("plan", replaying, "--cluster", "2xT4", "--global-batch", 1, "--mesh", "mp=2", "--no-sequence")
    assert "tensor-parallel amp" in done.stdout
    assert done.stderr.count("left out") == done.stderr.count("left out replaying activations") == 1


def test_a_model_that_the_passes_refuse_still_fits_one_device(model):
    def sparse():
        words = paddle.nn.Embedding(16, 8, sparse=True)(paddle.static.data("x", [-1], "int64"))
        return classify(words), paddle.optimizer.SGD(0.1)

    done = run("plan", model(sparse), "--cluster", "1xT4", "--global-batch", 4, "--precision", "float32")
    assert done.stderr.count("left out") == done.stderr.count("sparse=False") == 1
    assert done.stdout.splitlines()[5].split()[:3] == ["one", "device", "4"]


def test_a_model_without_layers_to_split_is_planned(model):
    done = run("plan", model("line"), "--cluster", "2xT4", "--global-batch", 2)
    assert "data-parallel" in done.stdout
    assert done.stderr.count("found no pair") == 1
    assert "no embedding and no output layer" in done.stderr


@pytest.mark.parametrize("holding_four", [lambda x: x.reshape([4, 8]), lambda x: x + paddle.ones([4, 8])])
def test_a_micro_batch_that_a_constant_fixes_is_kept(model, holding_four):
    folder = model(lambda: (classify(holding_four(linear(features(), 8))), momentum()))
    arguments = "plan", folder, "--cluster", "2xT4", "--mesh", "dp=2", *PINNED[2:], "--global-batch"
    assert {plan["batch"] for plan in report(*arguments, 16)["plans"]} == {4}
    assert "would have to be one of 1, 3" in refusal(*arguments, 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--mesh", "dp=3"), "no mesh of 8 devices takes a global batch of 8 with dp=3"),
        (("--mesh", "tp=2"), "no tp"),
        (("--mesh", "dp=1", "--sharding", 2), "Sharding needs dp"),
        (("--sharding", 1, "--accumulate", "replica"), "only at stage 2 or 3"),
        (("-o", "plan.json"), "must end in .toml"),
        (("--force",), "nothing to replace"),
        (("--cluster", "8xT4", "--precision", "bfloat16"), "has no bfloat16"),
        (
            ("--cluster", "64xT4", "--mesh", "pp=64"),
            "every candidate, such as amp:dtype=float16,level=o2 pipeline",
        ),
    ],
)
def test_what_cannot_be_planned_is_refused(arguments, message):
    assert message in refusal("plan", "example:mlp", *EIGHT, "--global-batch", 8, *arguments)
