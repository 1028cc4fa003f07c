import errno
import shutil
from pathlib import Path

import pytest

from support.commands import contents, refusal, rewrite, run

PARALLEL = "--mesh", "dp=3", "-p", "data-parallel"
MERGE = "-p", "gradient-merge:steps=2"


@pytest.fixture
def job(model, tmp_path):
    """An earlier output, which the test may change."""
    return shutil.copytree(rewrite(model("line"), *PARALLEL), tmp_path / "job")


def test_the_folder_has_a_pair_for_each_rank_and_one_manifest(model, job):
    pair = ["main.pdmodel", "startup.pdmodel"]
    assert set(contents(job)) == {"meshpass.json", *(f"rank{rank}/{name}" for rank in range(3) for name in pair)}
    assert set(contents(rewrite(model("line"), *MERGE))) == {"meshpass.json", *pair}


def test_rank_writes_that_rank_alone(model, job):
    expected = {name: data for name, data in contents(job).items() if not name.startswith(("rank0", "rank1"))}
    assert contents(rewrite(model("line"), *PARALLEL, "--rank", 2)) == expected


def test_one_file_holds_one_rank(model, job, tmp_path):
    arguments = "apply", model("line"), *PARALLEL, "-o", tmp_path / "one.pdmodel"
    assert "cannot hold 3 ranks" in refusal(*arguments)
    assert "needs the rewritten startup" in run(*arguments, "--rank", 1).stderr
    assert (tmp_path / "one.pdmodel").read_bytes() == (job / "rank1/main.pdmodel").read_bytes()


def test_only_force_replaces_a_job_and_it_leaves_nothing_of_the_old_one(model, job):
    before, arguments = contents(job), ("apply", model("line"), *MERGE, "-o", job)
    assert "--force" in refusal(*arguments)
    assert contents(job) == before
    run(*arguments, "--force")
    assert contents(job) == contents(rewrite(model("line"), *MERGE))
    assert list(job.parent.iterdir()) == [job]


def test_only_force_replaces_a_file(model, tmp_path):
    out = tmp_path / "out.pdmodel"
    out.write_bytes(b"mine")
    assert "--force" in refusal("apply", model("line"), "-o", out)
    assert out.read_bytes() == b"mine"
    run("apply", model("line"), "-o", out, "--force")
    assert out.read_bytes() == (model("line") / "main.pdmodel").read_bytes()


@pytest.mark.parametrize(
    ("mine", "out", "message"),
    [
        ("job/rank0/weights.npz", "job", "would be lost"),
        ("work/main.pdmodel", "work", "not a job folder"),
        ("notes.txt", "notes.txt", "not a job folder"),
        ("folder.pdmodel/notes.txt", "folder.pdmodel", "not a file"),
        ("notes.txt", "notes.txt/job", "cannot write"),
    ],
)
def test_force_never_destroys_the_users_own_files(model, job, tmp_path, mine, out, message):
    (tmp_path / mine).parent.mkdir(exist_ok=True)
    (tmp_path / mine).write_text("mine")
    before = contents(tmp_path)
    assert message in refusal("apply", model("line"), *MERGE, "-o", tmp_path / out, "--force")
    assert contents(tmp_path) == before


def test_a_write_that_fails_half_way_leaves_the_old_job(model, job, monkeypatch):
    serial, before, write = model("line"), contents(job.parent), Path.open

    def full_after_main(path, mode="r", **options):
        if path.name == "startup.pdmodel" and "w" in mode:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, mode, **options)

    monkeypatch.setattr(Path, "open", full_after_main)
    assert "No space left" in refusal("apply", serial, *MERGE, "-o", job, "--force")
    assert contents(job.parent) == before
