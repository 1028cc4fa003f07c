"""The folder of a sharded checkpoint, in one process."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from meshpass import MeshpassError
from meshpass.runtime import Trainer, shard_files
from support import feeds, scenes
from support.commands import rewrite
from support.intruder import intrude

INDEX = "checkpoint.json"
SCALED = "amp:custom_black_list=matmul_v2,init_loss_scaling=8,incr_every_n_steps=2"


@pytest.fixture
def saved(model, tmp_path):
    trainer = Trainer(model("mlp"))
    trainer.update(feeds.batches(model("mlp"))[0])
    trainer.save(tmp_path / "saved", sharded=True)
    return tmp_path / "saved"


def shard_file(folder):
    (path,) = folder.glob("meshpass-*.safetensors")
    return path


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("name", "spec"),
    [("mlp", SCALED), ("gpt_dropout", "amp:level=o2,dtype=bfloat16"), ("lstm", "gradient-merge:steps=2")],
)
def test_it_holds_all_that_the_file_holds(model, tmp_path, name, spec):
    job, batches = rewrite(model(name), "-p", spec), feeds.batches(model(name))
    first, second = Trainer(job), Trainer(job)
    first.set_learning_rate(0.02)
    first.update(batches[0])
    first.save(tmp_path / "folder", sharded=True)
    second._seeds.seed += 1
    second.load(tmp_path / "folder")
    first.save(tmp_path / "first.npz")
    second.save(tmp_path / "second.npz")
    assert (tmp_path / "first.npz").read_bytes() == (tmp_path / "second.npz").read_bytes()
    assert second.update(batches[1]) == first.update(batches[1])


def test_safetensors_reads_every_dtype_and_shape(tmp_path):
    shapes = {"scalar": (), "empty": (0, 2), "odd": (3, 1)}
    arrays = {
        f"{dtype}/{kind}": np.arange(1, 1 + np.prod(shape)).astype(dtype).reshape(shape)
        for dtype in shard_files.DTYPES
        for kind, shape in shapes.items()
    }
    path, declared = tmp_path / "file", {name: (each.dtype.name, each.shape) for name, each in arrays.items()}
    assert shard_files.write(path, declared, arrays.get) == shard_files.digest(path)
    theirs, ours = load_file(path), shard_files.Reader(path)
    for name, array in arrays.items():
        np.testing.assert_array_equal(theirs[name], array, strict=True)
        if array.size:
            np.testing.assert_array_equal(ours.mapped(name), array, strict=True)


def test_a_new_save_removes_only_the_files_of_earlier_ones(model, saved):
    (saved / "logs").mkdir()
    for name in ("notes.txt", "model.safetensors", "rank0.safetensors", f"logs/{shard_file(saved).name}"):
        (saved / name).write_text("mine")
    mine = {path: data for path, data in contents(saved).items() if data in (b"mine", False)}
    (saved / "meshpass-0123456789abcdef-rank7.safetensors").write_text("left by a killed save")
    trainer = Trainer(model("mlp"))
    trainer.save(saved, sharded=True)
    assert contents(saved).items() >= mine.items()
    assert contents(saved).keys() - mine.keys() == {Path(INDEX), Path(shard_file(saved).name)}
    trainer.updates = 5
    trainer.load(saved)
    assert trainer.updates == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: shard_file(path).unlink(), r"cannot read .*rank0\.safetensors: No such file"),
        (lambda path: edit(shard_file(path), lambda data: data[:-1]), r"safetensors is damaged: it has [\d,]+ bytes"),
        (lambda path: edit(shard_file(path), lambda data: data[:-4] + b"junk"), "safetensors is damaged.*checksum"),
        (lambda path: (path / INDEX).unlink(), r"cannot read .*checkpoint\.json: No such file"),
        (lambda path: edit(path / INDEX, lambda data: data[:-9]), "is damaged, or is not a checkpoint"),
        (lambda path: edit(path / INDEX, lambda data: data.replace(b'"updates": 1', b'"updates": 3')), "checksum"),
        (lambda path: (path / INDEX).write_text('{"format": 2}'), "has format 2.*Upgrade"),
        (lambda path: (path / INDEX).write_text("[]"), "has the wrong form"),
    ],
)
def test_a_bad_folder_changes_nothing(model, saved, damage, message):
    trainer = Trainer(model("mlp"))
    start = trainer.state()
    damage(saved)
    with pytest.raises(MeshpassError, match=message):
        trainer.load(saved)
    assert trainer.updates == 0
    np.testing.assert_equal(trainer.state_dict(), start)


def test_another_models_checkpoint_is_refused_as_its_file_is(model, saved):
    scenes.train(model("mlp"), [], save=saved.with_suffix(".npz"))
    for other in ("line", "gpt"):
        message = scenes.loading(model(other), saved)
        assert "does not fit this job" in message
        assert message == scenes.loading(model(other), saved.with_suffix(".npz")).replace(".npz", "")


def test_after_a_load_that_fails_halfway_nothing_trains_until_one_succeeds(model, saved, monkeypatch):
    def broken(*_):
        raise OSError(5, "Input/output error")

    trainer, batch = Trainer(model("mlp")), feeds.batches(model("mlp"))[0]
    with monkeypatch.context() as patch:
        patch.setattr(shard_files.Reader, "mapped", broken)
        assert "Input/output error" in scenes.refused(trainer.load, saved)
    assert "a load failed halfway" in scenes.refused(trainer.update, batch)
    trainer.load(saved)
    trainer.update(batch)
    assert trainer.updates == 2


def test_only_a_checkpoint_of_the_same_form_is_replaced(model, saved, tmp_path):
    trainer = Trainer(model("mlp"))
    trainer.save(tmp_path / "file.npz")
    (tmp_path / INDEX).write_text(json.dumps({"format": 1, "epoch": 3}))
    before = contents(tmp_path)
    for path, sharded, message in [
        (tmp_path, True, "is not a checkpoint's index, so it is never replaced"),
        (tmp_path / "file.npz", True, "is a file, and a sharded checkpoint is a folder"),
        (tmp_path / "file.npz/below", True, "cannot write .*Not a directory"),
        (saved, False, "is a sharded checkpoint. Save with sharded=True"),
    ]:
        with pytest.raises(MeshpassError, match=message):
            trainer.save(path, sharded=sharded)
    assert contents(tmp_path) == before


def test_it_is_refused_between_micro_steps(model, saved):
    trainer = Trainer(rewrite(model("mlp"), "-p", "gradient-merge:steps=2"))
    trainer.step(feeds.batches(model("mlp"))[0])
    assert "cannot save after 1 of" in scenes.refused(lambda: trainer.save(saved, sharded=True))
    assert "cannot load after 1 of" in scenes.refused(trainer.load, saved)


def test_an_index_that_appears_during_the_write_is_kept(model, saved, monkeypatch):
    expected = contents(saved) | {Path(INDEX): b"theirs"}
    intrude(monkeypatch, saved / INDEX)
    with pytest.raises(MeshpassError, match="something else wrote to"):
        Trainer(model("mlp")).save(saved, sharded=True)
    assert contents(saved) == expected


@pytest.mark.parametrize("renamed", [False, True])
def test_an_interrupt_at_the_rename_leaves_one_checkpoint_or_the_other(model, saved, monkeypatch, renamed):
    def interrupted(path, target, replace=Path.replace):
        if renamed:
            replace(path, target)
        raise KeyboardInterrupt

    trainer = Trainer(model("mlp"))
    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer.save(saved, sharded=True)
    trainer.load(saved)
    assert trainer.updates == (0 if renamed else 1)
