"""Ranks that are alike share their files and their checks, and one that is not still stands out."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from support.commands import contents, passes, report, rewrite, run
from support.tamper import Tampered

PLAIN = "--mesh", "dp=12", "-p", "data-parallel"
SHARDED = "--mesh", "dp=12", "-p", "sharding:stage=3"
MIXED = (
    "--mesh",
    "dp=3,mp=2,pp=2",
    *passes("tensor-parallel:vocab=true", "sharding:stage=1", "pipeline:micro_batches=2"),
)


def findings(job):
    found = json.loads(run("check", job, "--format", "json", status=1).stdout)["findings"]
    return {(each["rule"], *each["ranks"]) for each in found}


def test_equal_ranks_are_one_file_on_disk():
    files = list(rewrite("example:mlp", *PLAIN).glob("rank*/*.pdmodel"))
    assert (len(files), len({path.stat().st_ino for path in files})) == (24, 2)


def test_ranks_that_own_nothing_share_their_files_too():
    files = list(rewrite("example:gpt", "--mesh", "dp=48", "-p", "sharding:stage=1").glob("rank*/*.pdmodel"))
    assert len({path.stat().st_ino for path in files}) == len({path.read_bytes() for path in files}) < len(files)


@pytest.mark.parametrize("arguments", [PLAIN, SHARDED, MIXED], ids=["plain", "sharded", "mixed"])
def test_each_rank_gets_what_it_would_get_alone(arguments, tmp_path):
    job = rewrite("example:gpt", *arguments)
    costs = report("stats", job)["ranks"]
    for rank in (1, 6, 11):
        run("apply", "example:gpt", *arguments, "--rank", rank, "-o", tmp_path / str(rank))
        assert contents(tmp_path / f"{rank}/rank{rank}") == contents(job / f"rank{rank}")
        assert report("stats", job, "--rank", rank)["ranks"] == [costs[rank]]


def test_without_hard_links_the_files_are_copies(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    run("apply", "example:mlp", *PLAIN, "-o", tmp_path / "job")
    monkeypatch.undo()
    assert (tmp_path / "job/rank5/main.pdmodel").stat().st_nlink == 1
    assert contents(tmp_path / "job") == contents(rewrite("example:mlp", *PLAIN))


@pytest.mark.parametrize("arguments", [PLAIN, SHARDED], ids=["plain", "sharded"])
def test_a_declaration_that_is_wrong_on_one_late_rank_is_found(arguments, tmp_path):
    job = Tampered(rewrite("example:mlp", *arguments), tmp_path / "job")
    (program,) = job.each([9])
    (var,) = [each for each in program.blocks[0].vars if each.name == "linear_0.tmp_0"]
    var.type.lod_tensor.tensor.dims[-1] += 1
    assert findings(job.save()) == {("shape", 9)}


def test_a_manifest_that_is_wrong_about_one_of_equal_ranks_is_found(tmp_path):
    job = Tampered(rewrite("example:mlp", *SHARDED), tmp_path / "job")
    assert contents(job.folder / "rank10") == contents(job.folder / "rank11")
    next(entry for entry in job.manifest["state"].values() if len(entry["ranks"]) == 1)["ranks"].append(11)
    assert findings(job.save()) == {("manifest", 11)}


def test_a_copy_without_links_is_checked_and_replaced_alike(tmp_path):
    job = shutil.copytree(rewrite("example:mlp", *PLAIN), tmp_path / "job")
    assert run("check", job).stdout == run("check", rewrite("example:mlp", *PLAIN)).stdout
    run("apply", "example:mlp", *PLAIN, "-o", job, "--check")
    (job / "rank7/startup.pdmodel").write_bytes(b"")
    assert run("apply", "example:mlp", *PLAIN, "-o", job, "--check", status=1).stderr.count("differs") == 1


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 3, 1, 2)], ids=["writers swapped", "a reader between them"])
def test_a_variable_with_two_shapes_is_followed_on_every_rank(order, tmp_path):
    job = Tampered(rewrite("example:mlp", *PLAIN), tmp_path / "job")
    steps = ("fc1.weight", "reused"), ("fc1.bias", "reused"), ("reused", "late"), ("reused", "early")
    for rank in range(12):
        (block,) = [program.blocks[0] for program in job.each([rank])]
        (bias,) = [each for each in block.vars if each.name == "fc1.bias"]
        for name in ("reused", "late", "early"):
            block.vars.add(name=name, type=bias.type)
        for source, result in [steps[at] for at in (order if rank == 9 else range(3))]:
            op = block.ops.add(type="relu")
            op.inputs.add(parameter="X", arguments=[source])
            op.outputs.add(parameter="Out", arguments=[result])
    assert findings(job.save()) == {("shape", 9)}
