"""A warning says that a job may not train as the serial program does. It is shown apart, and stays with the job."""

import json
import os
import re
import subprocess
import sys

import pytest

import meshpass
from support import models
from support.commands import contents, manifest_of, refusal, report, rewrite, run

MERGE = ("-p", "gradient-merge:steps=2")


@pytest.fixture(scope="module")
def normed(tmp_path_factory):
    """Batch norm sees one micro-batch at a time."""
    return models.export("convnet", tmp_path_factory.mktemp("normed"))


@pytest.fixture(scope="module")
def warning(normed):
    [text] = manifest_of(rewrite(normed, *MERGE))["warnings"]
    assert text.startswith("gradient-merge: ")
    assert "batch_norm" in text
    return text


def test_a_warning_is_said_once_and_apart_from_the_notes(normed, warning):
    said = run("apply", normed, "-p", "strip-callstacks", *MERGE, "--stat").stderr.splitlines()
    assert [line for line in said if "batch_norm" in line] == [f"warning: {warning}"]
    assert said[0].startswith("note: strip-callstacks: ")


def test_the_json_and_the_api_keep_it_among_the_notes(normed, warning, tmp_path):
    document = report("apply", normed, "-p", "strip-callstacks", *MERGE)
    assert document["warnings"] == [warning]
    assert warning in document["notes"][1:]
    job = meshpass.apply(meshpass.load(normed), MERGE[1:])
    assert warning in job.notes
    assert warning in meshpass.save(job, tmp_path / "job")


def test_each_report_has_it_near_the_top(normed, warning, tmp_path):
    for suffix in ("md", "txt", "html"):
        run("apply", normed, *MERGE, "--report", tmp_path / f"report.{suffix}")
    markdown, text, page = ((tmp_path / f"report.{suffix}").read_text() for suffix in ("md", "txt", "html"))
    assert markdown.splitlines()[2:5] == ["**1 warning**", "", f"- `{warning}`"]
    assert markdown.count(warning) == 1
    assert text.startswith(f"warning: {warning}\n")
    data = json.loads(re.search(r'id="data">(.*?)</script>', page, re.DOTALL)[1])
    assert data["warnings"] == [warning]
    assert warning not in data["notes"]


def test_check_and_diff_repeat_it(normed, warning):
    job = rewrite(normed, *MERGE)
    checked = run("check", job)
    assert checked.stderr == f"warning: {warning}\n"
    assert checked.stdout.startswith("0 errors, 1 warning in ")
    assert f"warning: {warning}\n" in run("diff", normed, job, "--stat").stderr
    assert report("check", job)["warnings"] == report("diff", normed, job)["warnings"] == [warning]
    assert report("check", normed)["warnings"] == []


def test_a_job_that_is_rewritten_further_keeps_it(normed, warning):
    merged = rewrite(normed, *MERGE)
    assert manifest_of(rewrite(merged, "-p", "strip-callstacks"))["warnings"] == [warning]
    assert manifest_of(rewrite(merged))["warnings"] == [warning]
    run("apply", merged, "-p", "strip-callstacks", "--strict", "--stat", status=1)


@pytest.mark.parametrize("flags", ["", "--stat", "--format json", "--format markdown", "--format html"])
def test_strict_fails_and_writes_no_job(normed, warning, tmp_path, flags):
    for out in ([], ["-o", tmp_path / "job"], ["-o", tmp_path / "main.pdmodel"]):
        result = run("apply", normed, *MERGE, "--strict", *flags.split(), *out, status=1)
        assert f"warning: {warning}\nerror: --strict allows no warning" in result.stderr
        assert "--strict allows no warning" in result.stdout
    assert not any(tmp_path.iterdir())


def test_strict_leaves_an_earlier_job_and_fails_one_that_is_up_to_date(normed, tmp_path):
    job = tmp_path / "job"
    run("apply", normed, *MERGE, "-o", job)
    before = contents(job)
    run("apply", normed, "-p", "gradient-merge:steps=3", "-o", job, "--force", "--strict", status=1)
    assert contents(job) == before
    run("apply", normed, *MERGE, "-o", job, "--check")
    assert "out of date" not in run("apply", normed, *MERGE, "-o", job, "--check", "--strict", status=1).stderr


def test_strict_allows_notes(tmp_path):
    assert "note: " in run("apply", "example:mlp", "-p", "strip-callstacks", *MERGE, "--strict", "-o", tmp_path).stderr
    assert manifest_of(tmp_path)["warnings"] == []


def test_a_manifest_may_lack_the_key_but_not_have_it_wrong(tmp_path):
    command = "apply", "example:mlp", *MERGE, "-o", tmp_path
    run(*command)
    older = {key: value for key, value in manifest_of(tmp_path).items() if key != "warnings"}
    (tmp_path / "meshpass.json").write_text(json.dumps(older))
    assert report("check", tmp_path)["warnings"] == []
    run(*command, "--check")
    (tmp_path / "meshpass.json").write_text(json.dumps(older | {"warnings": "none"}))
    assert "warnings has the wrong form" in refusal("check", tmp_path)


def test_replicas_without_a_startup_are_a_warning(model):
    main = model("mlp") / "main.pdmodel"
    [text] = report("apply", main, "--mesh", "dp=2", "-p", "data-parallel")["warnings"]
    assert "cannot make the replicas equal" in text
    assert report("apply", main, *MERGE)["warnings"] == []


def test_one_log_of_both_streams_has_it_once(normed, warning):
    command = [sys.executable, "-c", "from meshpass.cli.main import main; main()", "apply", normed, *MERGE, "--stat"]
    log = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, env=os.environ | {"COLUMNS": ""})
    assert log.startswith(f"warning: {warning}\n")
    assert log.count(warning) == 1
