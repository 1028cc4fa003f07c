"""Sharded checkpoints, written and read by real processes."""

import json
import os
import pickle
import re
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from meshpass.runtime import Trainer
from meshpass.verify.launcher import launcher, run
from support import feeds, scenes
from support.commands import ROOT, passes, rewrite
from support.compare import serial_run
from support.launcher import launch, skip_unless_isolated
from support.models import variants
from support.models.owned import lopsided
from support.models.parts import classify, features, linear, momentum

SCRIPT = ROOT / "tests/support/checkpoint_scenes.py"
STAGES = "pp=2,mp=2", "tensor-parallel", "pipeline:micro_batches=2"
STAGE_3 = "dp=4", "sharding:stage=3"
TWO_AXES = "dp=2,mp=2", "tensor-parallel", "sharding:stage=2"
SKIPPING = "dp=4", "data-parallel:skip=linear_0.w_0"
BFLOAT16 = "amp:level=o2,dtype=bfloat16"


def fused_attention():
    """One weight for query, key and value, which is sharded in three sections."""

    def attention(x):
        return variants.output(variants.attend(*map(variants.heads, linear(x, 3 * variants.HIDDEN).chunk(3, axis=-1))))

    return variants.layer_with(attention)


# Title -> model, the job that saves, the job that resumes
EXACT = {
    "stages to stage 3": ("gpt", STAGES, STAGE_3),
    "vocabulary to stages": ("gpt", ("dp=2,mp=2", "tensor-parallel:vocab=true", "sharding:stage=3"), STAGES),
    "sections to whole": (fused_attention, TWO_AXES, STAGE_3),
    "whole to sections": (fused_attention, STAGE_3, TWO_AXES),
    "slices": (lopsided(), STAGE_3, ("dp=4", "sharding:stage=3,degree=2")),
}
MOVES = EXACT | {
    "sliced masters": (lopsided(), ("dp=4", BFLOAT16, "sharding:stage=3"), ("dp=4", BFLOAT16, "sharding:stage=2")),
    "skip": ("mlp", SKIPPING, SKIPPING),
    "statistics": ("convnet", ("dp=4", "data-parallel"), STAGE_3),
}
WIDE = 512


def deep():
    x = features()
    for _ in range(13):
        x = linear(x, WIDE)
    return classify(x), momentum()


def job(folder, mesh, *specs):
    return rewrite(folder, "--mesh", mesh, *passes(*specs))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def four(model, folder):
    plan = {}
    for title, (name, source, target) in MOVES.items():
        serial = model(name)
        plan[title] = "moving", job(serial, *source), job(serial, *target), feeds.batches(serial), folder / title
    plan["memory"] = "measuring", job(model(deep), *STAGE_3), job(model(deep), "dp=4", "data-parallel"), folder / "deep"
    plan["faults"] = "failing", job(model("gpt"), *STAGE_3), feeds.batches(model("gpt"))[0], folder / "faults"
    (folder / "plan.pickle").write_bytes(pickle.dumps(plan))
    launch(4, folder, SCRIPT)
    results = [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(4)]
    return {title: [result[title] for result in results] for title in plan}


@pytest.mark.parametrize("title", EXACT)
def test_another_mesh_continues_the_same_losses(four, model, title):
    for rank in four[title]:
        np.testing.assert_allclose(rank["folder"]["losses"], rank["straight"], rtol=1e-5)
        np.testing.assert_allclose(rank["folder"]["losses"], serial_run(model(EXACT[title][0])).losses[1:], rtol=1e-5)
        assert rank["folder"]["updates"] == feeds.STEPS


@pytest.mark.parametrize("title", MOVES)
def test_the_folder_resumes_to_the_bit_as_the_file_does(four, title):
    for rank in four[title]:
        np.testing.assert_equal(rank["folder"]["loaded"], rank["saved"])
        np.testing.assert_equal(rank["folder"], rank["file"])


@pytest.mark.parametrize("title", MOVES)
def test_safetensors_and_the_index_give_each_element_once(four, folder, title):
    index = json.loads((folder / title / "checkpoint.json").read_text())
    files = {path.name: load_file(path) for path in (folder / title).glob("*.safetensors")}
    assert files.keys() == index["files"].keys()
    for name, expected in four[title][0]["saved"].items():
        entry = index["tensors"].pop(f"state/{name}")
        whole, times = np.zeros(entry["shape"], entry["dtype"]), np.zeros(entry["shape"], int)
        for shard in entry["shards"]:
            place = np.ix_(*(np.concatenate([np.arange(*span) for span in dim]) for dim in shard["spans"]))
            whole[place] = files[shard["file"]].pop(f"state/{name}")
            times[place] += 1
        np.testing.assert_array_equal(whole, expected, strict=True)
        assert (times == 1).all()
    assert not any(files.values())


@pytest.mark.parametrize(("title", "spans"), [("sections to whole", 3), ("slices", 1), ("sliced masters", 1)])
def test_the_cases_do_cut_tensors(four, folder, title, spans):
    tensors = json.loads((folder / title / "checkpoint.json").read_text())["tensors"].values()
    assert spans in {len(dim) for each in tensors if len(each["shards"]) > 1 for dim in each["shards"][0]["spans"]}


def test_one_process_resumes_from_the_files_of_four(four, model, folder):
    resumed = scenes.train(model("gpt"), feeds.batches(model("gpt"))[1:], load=folder / "stages to stage 3")
    np.testing.assert_allclose(resumed["losses"], serial_run(model("gpt")).losses[1:], rtol=1e-5)


def test_values_of_each_replica_do_not_resume_on_another_mesh(four, model, folder):
    assert "replicas have values of their own for linear_0.w_0" in scenes.loading(model("mlp"), folder / "skip")


def test_a_rank_handles_one_tensor_at_a_time(four):
    """The model has 24 tensors of the largest size. A rank writes six of them, and reads all."""
    largest = WIDE * WIDE * 4
    for shards_while_saving, bytes_while_loading in four["memory"]:
        assert shards_while_saving == 1
        assert largest <= bytes_while_loading < 2.5 * largest


def test_one_ranks_fault_reaches_all_and_changes_nothing(four):
    first = four["faults"][0]
    assert all(rank == first for rank in four["faults"])
    assert first["files kept"]
    assert first["state kept"]
    expected = {
        "full": r"cannot write .*rank2\.safetensors: No space left",
        "not shared": "rank 2 does not find the folder .* a disk that all ranks share",
        "two forms": r"rank 0 called save\(sharded=True\) and rank 2 save\.",
        "truncated": r"rank3\.safetensors is damaged: it has [\d,]+ bytes",
    }
    for fault, pattern in expected.items():
        assert re.search(pattern, first["messages"][fault])


@pytest.mark.parametrize("victim", [1, 0])
def test_a_rank_killed_in_mid_save_leaves_the_earlier_checkpoint_whole(model, tmp_path, victim):
    skip_unless_isolated()
    serial, saved = model("mlp"), tmp_path / "saved"
    batches = feeds.batches(serial)
    plan = {"dying": ("dying", job(serial, "dp=2", "sharding:stage=3"), batches, saved, victim)}
    (tmp_path / "plan.pickle").write_bytes(pickle.dumps(plan))
    status = run([*launcher(2, os.environ.get("LAUNCH_PYTHON", sys.executable)), str(SCRIPT)], tmp_path, 300)
    assert status not in (0, None)
    assert (tmp_path / "killed").exists()

    trainer = Trainer(serial)
    trainer.load(saved)
    assert trainer.updates == 1
    np.testing.assert_allclose([trainer.update(each) for each in batches[1:]], serial_run(serial).losses[1:], rtol=1e-5)
    trainer.save(saved, sharded=True)
    assert len(list(saved.glob("*.safetensors"))) == 1
