import json
import shlex
import shutil

import pytest

from support import descs, feeds
from support.cluster import Cluster
from support.commands import SHARED, contents, passes, refusal, rewrite, run
from support.compare import serial_run

BINARIES = [
    path
    for path in sorted([*SHARED.glob("public/*"), *SHARED.glob("programs/*/*.pdmodel")])
    if path.suffix not in (".tsv", ".json", ".pbtxt")
]
PARALLEL = "--mesh", "dp=2", "-p", "data-parallel"


@pytest.mark.parametrize("path", BINARIES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_without_a_pass_a_published_file_comes_back_byte_for_byte(path, tmp_path):
    run("apply", path, "-o", tmp_path / "out.pdmodel")
    assert (tmp_path / "out.pdmodel").read_bytes() == path.read_bytes()


def test_every_way_to_name_a_program_reads_the_same(model, tmp_path):
    main = model("cond") / "main.pdmodel"
    run("apply", main, "-o", tmp_path / "text.pbtxt")
    text = (tmp_path / "text.pbtxt").rename(tmp_path / "told-by-content.pdmodel")
    for index, name in enumerate([main, main.with_suffix(""), main.parent, "-", text]):
        run("apply", name, "-o", tmp_path / f"{index}.pdmodel", stdin=main.read_bytes())
        assert descs.load(tmp_path / f"{index}.pdmodel") == descs.load(main), name


def test_a_job_of_several_ranks_is_refused_with_the_command_that_replays_it(model, tmp_path):
    serial = shutil.copytree(model("line"), tmp_path / "my model")
    merged = rewrite(serial / "main.pdmodel", "--startup", serial / "startup.pdmodel", "-p", "gradient-merge:steps=2")
    job = rewrite(merged, "--mesh", "dp=2", *passes("data-parallel:skip=*.b_0,bucket_mb=0"), "--target", "legacy")
    program, *command = shlex.split(refusal("apply", job, "-p", "gradient-merge", lines=2).splitlines()[1])
    assert program == "meshpass"
    run(*command, "-o", tmp_path / "again")
    assert contents(tmp_path / "again") == contents(job)


def test_one_rank_of_a_job_is_refused(model):
    rank = rewrite(model("line"), *PARALLEL) / "rank0"
    assert "one rank of a job" in refusal("apply", rank, "-p", "gradient-merge:steps=2")


def test_without_a_startup_the_one_written_holds_only_the_new_state(model, tmp_path):
    serial, job = model("line"), tmp_path / "job"
    result = run("apply", serial / "main.pdmodel", *PARALLEL, "-p", "gradient-merge:steps=2", "-o", job)
    assert "holds only the new state" in result.stderr
    assert "cannot make the replicas equal" in result.stderr

    cluster, expected = Cluster(job), serial_run(serial)
    for rank in cluster.ranks:
        for name, value in expected.start.items():
            assert name not in rank
            rank[name] = value
    assert [cluster.step(batch) for batch in feeds.batches(serial)] == pytest.approx(expected.losses, rel=1e-5)


@pytest.mark.parametrize(("other", "message"), [("line/main", "backward pass"), ("mlp/startup", "shape")])
def test_a_startup_that_does_not_belong_is_refused(model, other, message):
    name, which = other.split("/")
    assert message in refusal("apply", model("line") / "main.pdmodel", "--startup", model(name) / f"{which}.pdmodel")


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "no format number"),
        (json.dumps({"format": 99}), "Upgrade"),
        (json.dumps({"format": 1, "rings": {"1": 2}}), "rings has the wrong form"),
        (json.dumps({"format": 1, "mesh": {"dp": 0}}), "at least 1"),
    ],
)
def test_a_damaged_manifest_is_named(model, tmp_path, manifest, message):
    shutil.copytree(model("line"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "meshpass.json").write_text(manifest)
    for command in ("apply", "show"):
        assert message in refusal(command, tmp_path)
