"""Jobs as real processes under Paddle's launcher, on the CPU, with their files as they were written."""

import re
import runpy

import numpy as np
import paddle
import pytest

from meshpass.runtime import Trainer, export_layer
from support import descs, feeds, layers, scenes
from support.commands import ROOT, passes, rewrite
from support.compare import TOLERANCES, distance, serial_run
from support.launcher import launch, played
from support.models import losses as loss_models
from support.models import variants
from support.models.owned import lopsided
from support.models.parts import classify, features, linear, momentum

DP = ["data-parallel"]
STAGES = {"dp": DP} | {f"stage {n}": [*DP, f"sharding:stage={n}"] for n in (1, 2, 3)}
# Title -> model, mesh, passes
TWO = {title: ("gpt", "dp=2", specs) for title, specs in STAGES.items()} | {
    "tensor parallel": ("gpt", "mp=2", ["tensor-parallel"]),
    "merge": ("gpt", "dp=2", [*DP, "gradient-merge:steps=2"]),
    "stage 3, recompute, merge": ("gpt", "dp=2", ["recompute", *STAGES["stage 3"], "gradient-merge:steps=2"]),
    "two rings of one group": ("mlp", "dp=2", ["data-parallel:rings=2,bucket_mb=0.001"]),
    "schedule": ("schedule", "dp=2", STAGES["stage 2"]),
    "gathers": ("mlp", "mp=2", ["tensor-parallel"], "--shard", "linear_*.w_0=-,mp"),
    "legacy": ("gpt", "dp=2", STAGES["stage 2"], "--target", "legacy"),
    "loss scale": ("mlp", "dp=2", ["amp:custom_black_list=matmul_v2", *STAGES["stage 2"]]),
}
FOUR = {title: ("gpt", "dp=4", specs) for title, specs in STAGES.items()} | {
    "more ranks than parameters": ("line", "dp=4", STAGES["stage 3"]),
    "two axes": ("gpt", "dp=2,mp=2", ["tensor-parallel", "recompute", "sharding:stage=3", "gradient-merge:steps=2"]),
    "four stages": ("gpt", "pp=4", ["recompute", "pipeline:micro_batches=8"]),
    "vocabulary and sequence": ("gpt", "dp=2,mp=2", ["tensor-parallel:vocab=true,sequence=true", "sharding:stage=2"]),
    "slices": (lopsided(), "dp=4", ["sharding:stage=3,degree=2", "gradient-merge:steps=2"]),
    "degree below dp": ("mlp", "dp=4", ["sharding:stage=2,degree=2"]),
}
README = ["tensor-parallel", "amp", "recompute", "sharding:stage=2", "gradient-merge:steps=4"]
HALF = {
    "float16": ("gpt", "dp=2,mp=2", [spec.replace("amp", "amp:init_loss_scaling=256") for spec in README]),
    "bfloat16": ("llama", "dp=4", ["amp:level=o2,dtype=bfloat16", "sharding:stage=2"]),
}
# Masks come from Paddle's generator, from `seed` ops, and from counters that the ranks of a group share.
DRAWING = {
    "generator": ("gpt_dropout", "dp=4", DP),
    "seed ops": ("gpt_dropout", "dp=4", ["recompute", *DP, "gradient-merge:steps=2"]),
    "stages": ("gpt_dropout", "pp=2,dp=2", ["recompute", *DP, "pipeline:micro_batches=2"]),
    "counters": ("gpt_dropout", "dp=2,mp=2", ["tensor-parallel", *DP]),
}
EVALUATED = {
    "evaluated dropout": ("gpt_dropout", "dp=2,mp=2", FOUR["two axes"][2]),
    "evaluated stages": ("gpt_dropout", "dp=2,pp=2", ["sharding:stage=3", "pipeline:micro_batches=2"]),
    "evaluated batch norm": ("convnet", "dp=2,mp=2", ["tensor-parallel", *DP], "--shard", "linear_0.w_0=-,mp"),
}
# These start from other weights, and take another learning rate.
RESTARTED = {
    "restarted stage 1": ("finetune", "dp=2", STAGES["stage 1"]),
    "restarted stage 3": ("finetune", "dp=2", STAGES["stage 3"]),
    "restarted tensor parallel": ("gpt", "mp=2", ["tensor-parallel"]),
    "restarted fused weights": (variants.fused_and_sliced, "mp=2", ["tensor-parallel"]),
    "restarted stages": ("lstm", "pp=2", ["pipeline:micro_batches=2"]),
    "restarted rnn": ("lstm", "dp=2", STAGES["stage 2"]),
    "larger than a message": (lambda: (classify(linear(linear(features(), 1500), 1500)), momentum()), "dp=2", DP),
}
MASKED = ["ignore_index", "selection and penalty"]
RATE = 0.03


def job(model, name, mesh, specs, *more):
    return rewrite(model(name), "--mesh", mesh, *passes(*specs), *more)


def masks_of(folder):
    ops = descs.every_op(descs.load(folder / "main.pdmodel"))
    return [descs.outputs(op)["Mask"][0] for op in ops if op.type == "dropout"]


def other_weights(folder):
    random, start = np.random.default_rng(1), serial_run(folder).start
    names = [name for name in Trainer(folder).state() if re.search(r"\.[wb]_\d+$", name)]
    assert names
    return {name: start[name] + random.normal(0, 0.01, start[name].shape).astype("float32") for name in names}


def training(model, cases):
    return {title: ("train", job(model, *case), feeds.batches(model(case[0])), {}) for title, case in cases.items()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.fixture(scope="module")
def two(model, saved, tmp_path_factory):
    gpt, mlp, convnet = (feeds.batches(model(name)) for name in ("gpt", "mlp", "convnet"))
    plan = training(model, TWO)
    for title, (*scene, _) in training(model, RESTARTED).items():
        plan[title] = *scene, {"state": other_weights(model(RESTARTED[title][0])), "rate": RATE}
    plan["save"] = "train", job(model, *TWO["stage 2"]), gpt[:1], {"save": saved / "gpt.npz"}
    plan["resume split"] = "train", job(model, *TWO["tensor parallel"]), gpt[1:], {"load": saved / "gpt.npz"}
    skipping = job(model, "mlp", "dp=2", ["data-parallel:skip=linear_0.w_0"])
    plan["skip"] = "train", skipping, mlp, {}
    plan["skip, save"] = "train", skipping, mlp[:1], {"save": saved / "skip.npz"}
    plan["skip, resume"] = "train", skipping, mlp[1:], {"load": saved / "skip.npz"}
    plan["skip, none"] = "loading", job(model, "mlp", "dp=2", DP), saved / "skip.npz"
    weights = other_weights(model("convnet"))
    plan["statistics"] = "fetch_after", job(model, "convnet", "dp=2", DP), weights, convnet[0], list(weights)
    for stage in (1, 3):
        half = job(model, "line", "dp=2", ["amp:level=o2", *DP, f"sharding:stage={stage}"])
        plan[f"half {stage}"] = "half_copies", half, other_weights(model("line"))
    sliced = job(model, lopsided(), "dp=2", ["amp:level=o2", "sharding:stage=2"])
    plan["half of a slice"] = "half_copies", sliced, other_weights(model(lopsided()))
    plan["not owned"] = "fetching", job(model, *TWO["stage 3"]), gpt[0], "linear_0.w_0"
    plan["mistakes"] = "mistakes", job(model, "mlp", "dp=2", DP), mlp[0]
    plan["two jobs"] = "starting", job(model, *TWO["stage 1"]), job(model, *TWO["stage 2"])
    return played(2, tmp_path_factory.mktemp("two"), plan)


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    return {
        name: loss_models.export(loss_models.model(loss_models.WEIGHTED[name]), tmp_path_factory.mktemp("m") / "m")
        for name in MASKED
    }


@pytest.fixture(scope="module")
def four(model, two, saved, masked, tmp_path_factory):
    plan = training(model, FOUR | HALF)
    for name, folder in masked.items():
        plan[name] = "train", job(masked.get, name, *FOUR["two axes"][1:]), feeds.batches(folder), {}
        staged = job(masked.get, name, "pp=2,dp=2", [*DP, "pipeline:micro_batches=2"])
        plan[f"{name} in stages"] = "train", staged, feeds.batches(folder), {}
    plan["resume"] = "train", job(model, *FOUR["stage 3"]), feeds.batches(model("gpt"))[1:], {"load": saved / "gpt.npz"}
    plan["skip"] = "loading", job(model, "mlp", "dp=4", ["data-parallel:skip=linear_0.w_0"]), saved / "skip.npz"
    plan["misrouted"] = "misrouting", job(model, *FOUR["two axes"])
    for title, case in DRAWING.items():
        folder = model(case[0])
        plan[title] = "drawing", job(model, *case), feeds.batches(folder), masks_of(folder), saved / f"{title}.npz"
    for title, case in EVALUATED.items():
        plan[title] = "evaluating", job(model, *case), feeds.batches(model(case[0]))
    with paddle.base.dygraph.guard():
        export_layer(*layers.decoder(), saved / "layer")
    plan["layer"] = "training_a_layer", job(lambda name: saved / name, "layer", *FOUR["two axes"][1:])
    return played(4, tmp_path_factory.mktemp("four"), plan)


def assert_alike(ranks, folder, losses, state, precision="float32"):
    loss_tolerance, tolerance = TOLERANCES[precision]
    for rank in ranks:
        np.testing.assert_allclose(rank["losses"], losses, rtol=loss_tolerance)
        assert rank["updates"] == feeds.STEPS
        assert rank["state"].keys() == state.keys()
        for name, value in rank["state"].items():
            assert (value.shape, value.dtype) == (state[name].shape, state[name].dtype), name
            rounding = np.finfo("float32").eps * distance(value, 0)
            assert distance(value, state[name]) <= tolerance * serial_run(folder).yardsticks[name] + rounding, name


def assert_like_serial(ranks, folder, first=0):
    serial = serial_run(folder)
    assert_alike(ranks, folder, serial.losses[first:], serial.end)


@pytest.mark.parametrize("title", TWO)
def test_two_processes_match_the_serial_run(two, model, title):
    assert_like_serial(two[title], model(TWO[title][0]))


@pytest.mark.parametrize("title", FOUR)
def test_four_processes_match_the_serial_run(four, model, title):
    assert_like_serial(four[title], model(FOUR[title][0]))


@pytest.mark.parametrize("name", MASKED)
def test_every_rank_gets_the_masked_mean_of_the_whole_batch(four, masked, name):
    assert_like_serial(four[name], masked[name])
    assert_like_serial(four[f"{name} in stages"], masked[name])


@pytest.mark.parametrize("precision", HALF)
def test_half_precision_trains_and_really_rounds(four, model, precision):
    serial = serial_run(model(HALF[precision][0]))
    assert_alike(four[precision], model(HALF[precision][0]), serial.losses, serial.end, precision)
    assert not np.allclose(four[precision][0]["losses"], serial.losses, rtol=1e-6, atol=0)


@pytest.mark.parametrize("title", DRAWING)
def test_under_one_seed_no_mask_repeats_between_replicas_or_steps(four, title):
    replicas = four[title][:2] if title == "stages" else four[title][:: 2 if title == "counters" else 1]
    masks = [mask.tobytes() for rank in replicas for step in rank["masks"] for mask in step.values()]
    assert len(set(masks)) == len(masks) > 8


def test_the_ranks_of_a_replica_share_the_masks_of_what_they_share(four, model):
    first, second = (rank["masks"][1] for rank in four["counters"][:2])
    serial = Trainer(model("gpt_dropout")).run(feeds.batches(model("gpt_dropout"))[0], list(first))
    whole = [name for name in first if first[name].shape == serial[name].shape]
    assert whole
    assert [name for name in first if np.array_equal(first[name], second[name])] == whole


@pytest.mark.parametrize("title", DRAWING)
def test_a_resumed_run_gives_the_losses_of_one_that_never_stopped(four, title):
    for rank in four[title]:
        assert rank["resumed"] == rank["straight"]


@pytest.mark.parametrize("title", EVALUATED)
def test_evaluate_gives_every_rank_the_loss_of_the_saved_model(four, model, title):
    folder = model(EVALUATED[title][0])
    serial = Trainer(folder)
    serial.set_state(four[title][0]["before"])
    for rank in four[title]:
        assert rank["loss"] == pytest.approx(serial.evaluate(feeds.batches(folder)[1]), rel=1e-5)
        np.testing.assert_equal(rank["after"], rank["before"])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (
            "dies",
            r"rank 0 waited for rank 2 in a step's all_reduce among the ranks \[0, 1, 2\], and that rank has stopped",
        ),
        ("skips", r"rank 0 waited 5 s for rank 2 in save\."),
    ],
)
def test_the_others_stop_and_say_what_they_waited_for(model, tmp_path, how, message):
    batch = {name: values[:6] for name, values in feeds.batches(model("line"))[0].items()}
    for rank in played(3, tmp_path, {how: ("leaving", job(model, "line", "dp=3", DP), batch, how)})[how][:2]:
        assert re.match(message, rank["message"])
        assert rank["later"]
    assert not (tmp_path / "never.npz").exists()


def test_a_layer_that_each_rank_builds_anew_gets_back_the_weights_of_dynamic_training(four):
    for rank in four["layer"]:
        assert rank["unmatched"] == ([], [])
        for key, value in four["layer"][0]["dynamic"].items():
            np.testing.assert_allclose(rank["weights"][key], value, atol=2e-5, err_msg=key)


def test_ranks_know_their_replica(two):
    assert [[rank["replica"] for rank in two[title]] for title in ("dp", "tensor parallel")] == [[0, 1], [0, 0]]


def test_a_checkpoint_of_two_ranks_in_stage_2_resumes_on_four_in_stage_3(four, model):
    assert_like_serial(four["resume"], model("gpt"), first=1)


def test_it_also_resumes_split_and_serial(two, model, saved):
    assert_like_serial(two["resume split"], model("gpt"), first=1)
    serial = scenes.train(model("gpt"), feeds.batches(model("gpt"))[1:], load=saved / "gpt.npz")
    assert_like_serial([serial], model("gpt"), first=1)


@pytest.mark.parametrize("title", RESTARTED)
def test_weights_and_the_learning_rate_reach_every_rank(two, model, title):
    folder = model(RESTARTED[title][0])
    serial = scenes.train(folder, feeds.batches(folder), other_weights(folder), RATE)
    assert not np.allclose(serial["losses"], serial_run(folder).losses, rtol=1e-4)
    assert_alike(two[title], folder, serial["losses"], serial["state"])


def test_statistics_reach_every_replica(two, model):
    weights = other_weights(model("convnet"))
    serial = scenes.fetch_after(model("convnet"), weights, feeds.batches(model("convnet"))[0], list(weights))
    for fetched in two["statistics"]:
        for name in weights:
            np.testing.assert_allclose(fetched[name], serial[name], rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(("stage", "copies"), [(1, 2), (3, 1)])
def test_owners_get_masters_and_every_holder_the_half_copy(two, model, stage, copies):
    ranks = two[f"half {stage}"]
    for name, value in other_weights(model("line")).items():
        np.testing.assert_array_equal(ranks[1]["state"][name], value, strict=True)
        held = [rank["own"][name] for rank in ranks if name in rank["own"]]
        assert len(held) == copies
        for copy in held:
            np.testing.assert_array_equal(copy, copy.astype("float16"))
            np.testing.assert_allclose(copy, value, rtol=2.0**-10, atol=2.0**-24)


def test_each_replica_resumes_with_its_own_values(two):
    first, second = two["skip"][0]["state"]["linear_0.w_0"]
    assert distance(first, second) > 0
    for whole, resumed in zip(two["skip"], two["skip, resume"]):
        assert resumed["losses"] == whole["losses"][1:]


def test_such_values_do_not_resume_on_another_mesh(two, four):
    for message in two["skip, none"] + four["skip"]:
        assert "replicas have values of their own for linear_0.w_0" in message


def test_every_rank_gets_the_error_and_training_goes_on(two, model):
    for rank in two["mistakes"]:
        assert "no state named nonsense" in rank["unknown"]
        assert "cannot write notes.txt/checkpoint.npz" in rank["unwritable"]
        assert "rank 0 called save and rank 1 state" in rank["out of step"]
        assert "rank 0 called save and rank 1 update" in rank["skipped"]
        assert "rank 0 has 2 samples and rank 1 has 3" in rank["unequal"]
        assert rank["loss"] == pytest.approx(serial_run(model("mlp")).losses[0])


def test_a_parameter_that_a_rank_lacks_cannot_be_fetched_there(two):
    (message,) = filter(None, two["not owned"])
    assert "holds no value of linear_0.w_0" in message


def test_ranks_with_different_jobs_are_refused(two):
    assert all("rank 1 has another job" in message for message in two["two jobs"])


def test_a_ring_that_paddle_sends_elsewhere_is_noticed(four):
    assert re.match(r"Paddle \S+ sends ring 2 to the ranks \[0, 2\], not \[0, 1\]", four["misrouted"][0])
    assert all(four["misrouted"])


def test_the_readmes_job_learns_as_four_processes(tmp_path):
    readme = rewrite("example:gpt", "--mesh", "dp=2,mp=2", *passes(*README))
    printed = launch(4, tmp_path, ROOT / "examples/train.py", readme, "--updates", 8)
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first - 0.3
    assert printed.count("float16 is emulated") == 1
    assert "emulated" not in (tmp_path / "log/workerlog.1").read_text()


def test_the_example_script_resumes_on_another_job(tmp_path, monkeypatch, capsys):
    def losses(*arguments, job="example:gpt"):
        monkeypatch.setattr("sys.argv", ["train.py", str(job), *arguments])
        runpy.run_path(script, run_name="__main__")
        printed = capsys.readouterr().out
        return {int(update): float(loss) for update, loss in re.findall(r"update (\d+): loss (\S+)", printed)}

    script, checkpoint = str(ROOT / "examples/train.py"), str(tmp_path / "gpt.npz")
    expected = losses("--updates", "6")
    assert expected[6] < expected[1] - 0.3
    losses("--updates", "3", "--save", checkpoint)
    merged = rewrite("example:gpt", "-p", "gradient-merge:steps=2")
    assert list(losses("--updates", "5", "--resume", checkpoint, "--save", checkpoint, job=merged)) == [4, 5]
    assert losses("--updates", "6", "--resume", checkpoint) == {6: pytest.approx(expected[6], abs=2e-4)}


def test_a_whole_half_parameter_and_its_sliced_master_both_get_new_weights(two, model):
    given = other_weights(model(lopsided()))
    for rank in two["half of a slice"]:
        for name, value in given.items():
            np.testing.assert_array_equal(rank["state"][name], value)
            np.testing.assert_allclose(rank["own"][name], value, rtol=2**-10, atol=2**-24)
