"""The checkpoint file."""

import json
import zipfile

import numpy as np
import pytest

from meshpass import MeshpassError
from meshpass.runtime import Trainer
from support import feeds, scenes
from support.commands import rewrite
from support.intruder import intrude

# Every op stays float32, so the loss scale can be watched on the CPU.
SCALED = "amp:custom_black_list=matmul_v2,init_loss_scaling=8,incr_every_n_steps=2"


@pytest.fixture
def saved(model, tmp_path):
    scenes.train(model("mlp"), feeds.batches(model("mlp")), save=tmp_path / "saved.npz")
    return tmp_path / "saved.npz"


def altered(path, changes):
    """Members are replaced by bytes, or dropped by None."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | changes
    with zipfile.ZipFile(path, "w") as archive:
        for name in (name for name, data in members.items() if data is not None):
            archive.writestr(name, members[name])


def test_numpy_alone_reads_it(model, saved):
    trainer = Trainer(model("mlp"))
    trainer.load(saved)
    with np.load(saved) as archive:
        header = json.loads(archive["checkpoint.json"])
        assert (header["format"], header["updates"], header["per_replica"]) == (1, 3, {})
        assert set(archive) == {"checkpoint.json", *(f"state/{name}" for name in trainer.state())}
        np.testing.assert_array_equal(archive["state/linear_0.w_0"], trainer.state()["linear_0.w_0"])
    trainer.save(saved.with_name("again.npz"))
    assert saved.with_name("again.npz").read_bytes() == saved.read_bytes()


def test_the_loss_scale_goes_on_where_both_jobs_have_one(model, saved):
    def scale_after_a_step(job):
        trainer = Trainer(job)
        trainer.load(saved)
        scenes.update(trainer, batches[0])
        trainer.save(saved.with_name("next.npz"))
        with np.load(saved.with_name("next.npz")) as archive:
            return {name: archive[name].item() for name in archive if name.startswith("added/")}

    batches, scaled = feeds.batches(model("mlp")), rewrite(model("mlp"), "-p", SCALED)
    names = [f"added/loss_scaling{part}" for part in ("", ".good_steps", ".bad_steps")]
    assert scale_after_a_step(scaled) == dict(zip(names, [8, 1, 0]))
    scenes.train(scaled, batches, save=saved)
    assert scale_after_a_step(rewrite(scaled, "-p", "gradient-merge:steps=2")) == dict(zip(names, [32, 0, 0]))
    assert scale_after_a_step(model("mlp")) == {}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "cannot read .*No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "is damaged, or is not a checkpoint"),
        (lambda path: np.savez(path, x=1), "is damaged, or is not a checkpoint"),
        (lambda path: altered(path, {"state/linear_0.w_0.npy": b"junk"}), "is damaged"),
        (lambda path: altered(path, {"state/linear_0.w_0.npy": None}), "does not fit this job: it lacks linear_0.w_0"),
        (lambda path: altered(path, {"checkpoint.json": b'{"format": 2}'}), "has format 2.*Upgrade"),
        (lambda path: altered(path, {"checkpoint.json": b'{"format": 1}'}), "has the wrong form"),
        (lambda path: altered(path, {"checkpoint.json": b"[]"}), "has the wrong form"),
    ],
)
def test_a_bad_file_changes_nothing(model, saved, damage, message):
    trainer = Trainer(model("mlp"))
    start = trainer.state()
    damage(saved)
    with pytest.raises(MeshpassError, match=message):
        trainer.load(saved)
    assert trainer.updates == 0
    assert all(np.array_equal(value, start[name]) for name, value in trainer.state().items())


def test_a_flipped_bit_is_noticed(model, saved):
    with np.load(saved) as archive:
        data = bytearray(saved.read_bytes())
        data[data.index(archive["state/linear_0.w_0"].tobytes())] ^= 1
    saved.write_bytes(data)
    with pytest.raises(MeshpassError, match=r"is damaged.*CRC"):
        Trainer(model("mlp")).load(saved)


def test_a_pickle_is_never_read(model, saved):
    with zipfile.ZipFile(saved, "a") as archive, archive.open("added/extra.npy", "w") as member:
        np.save(member, np.array([{}], object))
    with pytest.raises(MeshpassError, match="allow_pickle=False"):
        Trainer(model("mlp")).load(saved)


def test_another_models_checkpoint_is_refused(model, saved):
    with pytest.raises(MeshpassError, match=r"does not fit this job: the job has no state named linear_2\.b_0"):
        Trainer(model("line")).load(saved)


def test_only_a_checkpoint_is_replaced(model, tmp_path):
    np.savez(tmp_path / "data.npz", x=1)
    for path in (tmp_path / "data.npz", tmp_path):
        with pytest.raises(MeshpassError, match="is not a checkpoint, so it is never replaced"):
            Trainer(model("mlp")).save(path)


@pytest.mark.parametrize("name", ["saved.npz", "new.npz"])
def test_a_file_that_appears_during_the_write_is_kept(model, saved, monkeypatch, name):
    intrude(monkeypatch, saved.with_name(name))
    with pytest.raises(MeshpassError, match="something else wrote to"):
        Trainer(model("mlp")).save(saved.with_name(name))
    assert saved.with_name(name).read_bytes() == b"theirs"


def test_a_failed_write_leaves_the_earlier_file(model, saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(MeshpassError, match=r"cannot write .*No space left"):
        Trainer(model("mlp")).save(saved)
    assert {path.name: path.read_bytes() for path in saved.parent.iterdir()} == {saved.name: before}
