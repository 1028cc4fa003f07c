"""Failures in mid-write, links, and streams that close."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from meshpass.files import save
from meshpass.files.atomic import staged
from support.commands import contents, invoke, refusal, rewrite, run
from support.inference import saved

MAIN = "from meshpass.cli.main import main; main()"
# The child signals itself after the first call of a function, so the moment is exact.
SIGNALLED = """
import os, signal
from meshpass.files import {module} as module
signal.signal(signal.SIGINT, signal.default_int_handler)
real = module.{function}
def then_signal(*arguments):
    real(*arguments)
    os.kill(os.getpid(), {number})
module.{function} = then_signal
"""
# The same, after a given number of renames.
SIGNALLED_IN_RENAMES = """
import itertools, os, pathlib
count = itertools.count(1)
def then_signal(path, target):
    os.replace(path, target)
    if next(count) == {renames}:
        os.kill(os.getpid(), {number})
pathlib.Path.rename = pathlib.Path.replace = then_signal
"""
PARALLEL = "--mesh", "dp=2", "-p", "data-parallel"
HALF = "-p", "amp:level=o2"


def child(arguments, prelude="", **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-c", f"{prelude}\n{MAIN}", *map(str, arguments)], text=True, **options)


@pytest.fixture(params=["folder", "file", "weights"])
def replacing(request, model, tmp_path):
    """A command that would replace what is in `tmp_path`. The model with weights replaces itself."""
    if request.param == "weights":
        shutil.copytree(saved("loop").parent, tmp_path, dirs_exist_ok=True)
        return "apply", tmp_path / "model", *HALF, "-o", tmp_path / "model.pdmodel", "--force"
    out = tmp_path / {"folder": "job", "file": "one.pdmodel"}[request.param]
    run("apply", model("line"), "-o", out)
    return "apply", model("line"), *PARALLEL, "--rank", 0, "-o", out, "--force"


def test_a_full_disk_changes_nothing(replacing, tmp_path):
    before, names = contents(tmp_path), set(tmp_path.iterdir())
    done = child(replacing, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)))
    assert (done.returncode, done.stderr[:19], done.stderr.count("\n")) == (2, "error: cannot write", 1)
    assert (contents(tmp_path), set(tmp_path.iterdir())) == (before, names)


def test_all_of_the_output_is_on_the_disk_before_it_takes_its_place(replacing, tmp_path, monkeypatch):
    def entries():
        return {(stat.st_ino, stat.st_size) for stat in (path.stat() for path in tmp_path.rglob("*"))}

    def fsync(descriptor):
        assert before.items() <= contents(tmp_path).items()
        synced.add((os.fstat(descriptor).st_ino, os.fstat(descriptor).st_size))

    before, old, synced = contents(tmp_path), entries(), set()
    monkeypatch.setattr(os, "fsync", fsync)
    run(*replacing)
    assert synced
    assert synced == entries() - old


@pytest.mark.parametrize(("number", "status"), [(errno.EIO, 2), (errno.EINVAL, 0)])
def test_a_failed_sync_changes_nothing_unless_the_mount_has_none(replacing, tmp_path, monkeypatch, number, status):
    def fsync(descriptor):
        raise OSError(number, os.strerror(number))

    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", fsync)
    run(*replacing, status=status)
    assert (contents(tmp_path) == before) == bool(status)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_signal_in_mid_write_changes_nothing(replacing, tmp_path, number, status):
    before, names = contents(tmp_path), set(tmp_path.iterdir())
    done = child(replacing, SIGNALLED.format(module="save", function="_write", number=int(number)))
    assert (done.returncode, done.stderr) == (status, "")
    assert (contents(tmp_path), set(tmp_path.iterdir())) == (before, names)


def test_a_kill_in_mid_write_leaves_only_a_hidden_folder(replacing, tmp_path):
    before = contents(tmp_path)
    assert child(replacing, SIGNALLED.format(module="save", function="_write", number=9)).returncode == -9
    assert list(tmp_path.glob(".meshpass-*"))
    assert {name: data for name, data in contents(tmp_path).items() if not name.startswith(".meshpass-")} == before
    run(*replacing)


def delete_after_writing(monkeypatch, count, folder, pattern):
    """Deletes the folders that match once `count` files are written."""
    real, written = save._write, []

    def write(path, content):
        real(path, content)
        written.append(path)
        for found in list(folder.glob(pattern)) if len(written) == count else []:
            shutil.rmtree(found)

    monkeypatch.setattr(save, "_write", write)


@pytest.mark.parametrize("pattern", [".meshpass-*", ".meshpass-*/new", ".meshpass-*/new/rank0"])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_draft_that_is_deleted_in_mid_write_replaces_nothing(model, tmp_path, monkeypatch, count, pattern):
    job = shutil.copytree(rewrite(model("line")), tmp_path / "job")
    before = contents(tmp_path)
    delete_after_writing(monkeypatch, count, tmp_path, pattern)
    assert "cannot write" in refusal("apply", model("line"), *PARALLEL, "-o", job, "--force")
    assert contents(tmp_path) == before


def test_nor_does_the_loss_of_one_draft_take_the_weights_with_it(tmp_path, monkeypatch):
    def write_then_delete(path, content):
        write(path, content)
        drafts.append(path)
        if len(drafts) == 2:
            shutil.rmtree(path.parent)

    shutil.copytree(saved("loop").parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.pdiparams.info").unlink(missing_ok=True)
    before, write, drafts = contents(tmp_path), save._write, []
    monkeypatch.setattr(save, "_write", write_then_delete)
    assert "cannot write" in refusal("apply", tmp_path / "model", *HALF, "-o", tmp_path / "model.pdmodel", "--force")
    assert contents(tmp_path) == before


def test_a_hangup_that_is_ignored_stays_ignored(model, tmp_path):
    nohup = SIGNALLED.format(module="save", function="_write", number=1) + "signal.signal(1, signal.SIG_IGN)"
    assert child(["apply", model("line"), "-o", tmp_path / "job"], nohup).returncode == 0
    assert contents(tmp_path / "job") == contents(rewrite(model("line")))


def test_a_write_leaves_the_hidden_folder_of_one_that_is_running(model, tmp_path):
    with staged(tmp_path / "slow") as draft:
        draft.write_text("whole")
        run("apply", model("line"), "-o", tmp_path / "job")
    assert (tmp_path / "slow").read_text() == "whole"


@pytest.mark.parametrize("renames", [1, 2, 3, 4])
def test_a_signal_does_not_part_a_model_from_its_weights(tmp_path, renames):
    shutil.copytree(saved("loop").parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.pdiparams.info").unlink(missing_ok=True)
    before, whole = contents(tmp_path), contents(rewrite(saved("loop"), *HALF))
    after = before | {f"model{suffix}": whole[f"main{suffix}"] for suffix in (".pdmodel", ".pdiparams")}
    command = "apply", tmp_path / "model", *HALF, "-o", tmp_path / "model.pdmodel", "--force"
    assert child(command, SIGNALLED_IN_RENAMES.format(renames=renames, number=15)).returncode == -15
    assert contents(tmp_path) == (after if renames == 4 else before)


@pytest.mark.parametrize(("renames", "number"), [(1, signal.SIGTERM), (2, signal.SIGTERM), (1, signal.SIGKILL)])
def test_a_signal_between_renames_leaves_a_whole_job(model, tmp_path, renames, number):
    old, new = rewrite(model("line")), rewrite(model("line"), *PARALLEL)
    job = shutil.copytree(old, tmp_path / "job")
    command = "apply", model("line"), *PARALLEL, "-o", job, "--force"
    assert child(command, SIGNALLED_IN_RENAMES.format(renames=renames, number=int(number))).returncode == -number
    (left,) = tmp_path.iterdir()
    assert contents(left / "old" if number == signal.SIGKILL else job) == contents(old if renames == 1 else new)


def test_force_spares_the_inputs_folder_and_a_folder_with_another_meshpass_json(model, tmp_path):
    serial = shutil.copytree(model("line"), tmp_path / "serial", ignore=shutil.ignore_patterns("*.npz"))
    (tmp_path / "link").symlink_to(serial)
    for out in (serial, tmp_path / "link"):
        assert "not a job folder" in refusal("apply", serial, *PARALLEL, "-o", out, "--force")
    (serial / "meshpass.json").write_text('{"mine": 1}')
    assert "not a job folder" in refusal("apply", model("line"), "-o", serial, "--force")


def test_force_spares_weights_that_the_new_job_would_lack(model, tmp_path):
    job = shutil.copytree(rewrite(saved("loop")), tmp_path / "job")
    assert "main.pdiparams, which would be lost" in refusal("apply", model("line"), "-o", job, "--force")


def test_force_follows_a_link_to_a_job(model, tmp_path):
    job = shutil.copytree(rewrite(model("line")), tmp_path / "job")
    (tmp_path / "link").symlink_to(job)
    run("apply", model("line"), *PARALLEL, "-o", tmp_path / "link", "--force")
    assert (tmp_path / "link").is_symlink()
    assert contents(job) == contents(rewrite(model("line"), *PARALLEL))


def test_force_does_not_write_through_a_link_to_the_inputs_weights(tmp_path):
    source = shutil.copytree(saved("loop").parent, tmp_path / "in")
    (tmp_path / "out.pdiparams").symlink_to(source / "model.pdiparams")
    run("apply", source, *HALF, "-o", tmp_path / "out.pdmodel", "--force")
    assert contents(source) == contents(saved("loop").parent)
    assert (tmp_path / "out.pdiparams").read_bytes() == (rewrite(source, *HALF) / "main.pdiparams").read_bytes()


@pytest.mark.parametrize("entry", ["rank1", "rank1/startup.pdmodel"])
def test_a_job_cannot_lead_out_of_its_folder(model, tmp_path, entry):
    job = shutil.copytree(rewrite(model("line"), *PARALLEL), tmp_path / "job")
    (job / entry).symlink_to((job / entry).rename(tmp_path / "outside"))
    for command in (["check"], ["show", "--rank", 1], ["verify", model("line")]):
        assert "leads out of the job" in refusal(*command, job)
    outside = contents(tmp_path, "outside") | contents(tmp_path, "outside/*")
    run("apply", model("line"), "-o", job, "--force")
    assert contents(tmp_path, "outside") | contents(tmp_path, "outside/*") == outside != {}


def test_a_closed_pipe_or_stream_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    for options in ({"stdout": writer}, {"preexec_fn": lambda: os.close(1)}):
        done = child(["show", "example:mlp"], **options)
        assert (done.returncode, done.stderr) == (0, "")
    os.close(writer)


def test_an_unexpected_exception_is_one_message_unless_a_traceback_is_asked_for(monkeypatch):
    monkeypatch.setattr("meshpass.files.load.read_program", lambda *_: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        invoke("show", "example:mlp")
    monkeypatch.delenv("MESHPASS_TRACEBACK")
    message = refusal("show", "example:mlp")
    assert "ZeroDivisionError" in message
    assert "Please report it" in message
