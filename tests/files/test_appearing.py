"""What another process puts at the output during a write survives, and the write is refused."""

import os
import shutil
from pathlib import Path

import pytest

from meshpass import MeshpassError
from meshpass.cli import report_file
from meshpass.files import atomic
from meshpass.files.atomic import staged
from support.commands import contents, refusal, rewrite, run
from support.inference import saved
from support.intruder import intrude

PARALLEL = "--mesh", "dp=2", "-p", "data-parallel"


@pytest.mark.parametrize("force", [[], ["--force"]])
@pytest.mark.parametrize(
    ("out", "theirs"),
    [
        ("job", "job"),
        ("job", "job/notes.txt"),
        ("one.pdmodel", "one.pdmodel"),
        ("one.pdmodel", "one.pdmodel/notes.txt"),
        ("one.pdmodel", "one.pdiparams"),
    ],
)
def test_at_the_output(tmp_path, monkeypatch, out, theirs, force):
    serial = saved("loop")
    intrude(monkeypatch, tmp_path / theirs)
    assert "something else wrote to" in refusal("apply", serial, "-o", tmp_path / out, *force)
    assert contents(tmp_path) == {theirs: b"theirs"}
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("theirs", ["notes.txt", "rank1/notes.txt", "main.pdiparams", "rank0/main.pdmodel"])
def test_inside_a_job_that_force_replaces(model, tmp_path, monkeypatch, theirs):
    job = shutil.copytree(rewrite(model("line"), *PARALLEL), tmp_path / "job")
    before = contents(job)
    intrude(monkeypatch, job / theirs)
    assert "something else wrote to" in refusal("apply", model("line"), "-o", job, "--force")
    assert contents(job) == before | {theirs: b"theirs"}
    assert list(tmp_path.iterdir()) == [job]


@pytest.mark.parametrize(
    ("arguments", "theirs"),
    [
        ("-o job", "job/notes.txt"),
        ("-o job --force", "job/notes.txt"),
        ("-o one.pdmodel", "one.pdmodel"),
        ("-o one.pdmodel", "one.pdiparams"),
        ("--report report.md", "report.md"),
    ],
)
def test_just_before_the_snapshot(tmp_path, monkeypatch, arguments, theirs):
    def intrude_then_snapshot(root):
        monkeypatch.setattr(atomic, "_snapshot", snapshot)
        (tmp_path / theirs).parent.mkdir(exist_ok=True)
        (tmp_path / theirs).write_bytes(b"theirs")
        return snapshot(root)

    serial, snapshot = saved("loop"), atomic._snapshot
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(atomic, "_snapshot", intrude_then_snapshot)
    assert "exists" in refusal("apply", serial, *arguments.split())
    assert contents(tmp_path) == {theirs: b"theirs"}


def test_at_the_report_while_the_job_is_written(model, tmp_path, monkeypatch):
    serial, report = model("line"), tmp_path / "report.md"
    intrude(monkeypatch, report)
    assert "Add --force" in refusal("apply", serial, "-o", tmp_path / "job", "--report", report)
    assert report.read_bytes() == b"theirs"


def test_at_the_report_while_it_is_written(model, tmp_path, monkeypatch):
    report = tmp_path / "report.md"
    monkeypatch.setattr(report_file, "print_report", lambda *_, **__: report.write_bytes(b"theirs"))
    assert "something else wrote to" in run("apply", model("line"), "--report", report, status=2).stderr
    assert contents(tmp_path) == {"report.md": b"theirs"}


def test_between_the_two_renames_both_it_and_the_earlier_output_are_kept(tmp_path, monkeypatch):
    def rename_then_intrude(path, target):
        os.rename(path, target)
        path.write_bytes(b"theirs")

    (tmp_path / "job").mkdir()
    (tmp_path / "job/file").write_bytes(b"earlier")
    monkeypatch.setattr(Path, "rename", rename_then_intrude)
    with (
        pytest.raises(MeshpassError, match="neither replaced nor restored") as refused,
        staged(tmp_path / "job") as new,
    ):
        new.mkdir()
    assert (tmp_path / "job").read_bytes() == b"theirs"
    assert contents(Path(str(refused.value).rpartition(" is now in ")[2])) == {"file": b"earlier"}
