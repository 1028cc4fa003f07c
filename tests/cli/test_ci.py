"""What a CI step uses: `apply --check`, `--report` and `--max-memory`."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys

import pytest

from support import inference
from support.commands import contents, refusal, report, run
from support.tamper import Tampered

PARALLEL = "--mesh", "dp=2", "-p", "data-parallel"


@pytest.fixture
def job(model, tmp_path):
    run("apply", model("mlp"), *PARALLEL, "-o", tmp_path / "job")
    return tmp_path / "job"


def test_check_passes_however_the_input_is_spelled(model, job, tmp_path):
    moved = shutil.copytree(model("mlp"), tmp_path / "moved")
    assert "up to date" in run("apply", moved, *PARALLEL, "-o", job, "--check").stderr


def test_check_ignores_call_stacks_and_nothing_else(model, job, tmp_path):
    exported = Tampered(model("mlp"), tmp_path / "exported")
    for program in exported.programs.values():
        stacks = [attr for op in program.blocks[0].ops for attr in op.attrs if attr.name == "op_callstack"]
        assert stacks
        for stack in stacks:
            stack.strings[:] = ['File "/elsewhere/other.py", line 7, in main']
    assert "up to date" in run("apply", exported.save(), *PARALLEL, "-o", job, "--check").stderr
    exported.set("matmul_v2", attributes={"trans_x": True})
    assert (
        "rank1/main.pdmodel differs" in run("apply", exported.save(), *PARALLEL, "-o", job, "--check", status=1).stderr
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--mesh dp=2 -p data-parallel:bucket_mb=0", "main.pdmodel differs"),
        ("--mesh dp=3 -p data-parallel", "is missing"),
        ("-p amp", "is left over"),
    ],
)
def test_check_fails_on_a_stale_job_and_leaves_it(model, job, arguments, words):
    before = contents(job)
    assert words in run("apply", model("mlp"), *arguments.split(), "-o", job, "--check", status=1).stderr
    assert contents(job) == before


def test_check_of_one_file_and_of_nothing(model, tmp_path):
    out = tmp_path / "half.pdmodel"
    assert "is missing" in run("apply", model("mlp"), "-p", "amp", "-o", out, "--check", status=1).stderr
    run("apply", model("mlp"), "-p", "amp", "-o", out)
    run("apply", model("mlp"), "-p", "amp", "-o", out, "--check")
    run("apply", model("mlp"), "-p", "amp:level=o2", "-o", out, "--check", status=1)
    assert "needs -o" in refusal("apply", model("mlp"), "--check")


@pytest.mark.parametrize(
    ("suffix", "start"), [(".md", "### meshpass"), (".json", "{"), (".txt", "costs"), (".html", "<!doctype html>")]
)
def test_a_reports_name_gives_its_format(model, tmp_path, suffix, start):
    path = tmp_path / f"report{suffix}"
    run("apply", model("mlp"), *PARALLEL, "--report", path)
    text = path.read_text(encoding="utf-8")
    assert text.startswith(start)
    assert "all_reduce" in text
    assert "--force" in refusal("apply", model("mlp"), *PARALLEL, "--report", path)
    run("apply", model("mlp"), *PARALLEL, "--report", path, "--force")
    assert path.read_text(encoding="utf-8") == text


def test_a_report_that_cannot_be_written_is_refused_before_the_job_is(model, tmp_path):
    out = tmp_path / "job"
    assert "must end in" in refusal("apply", model("mlp"), *PARALLEL, "-o", out, "--report", tmp_path / "r.pdf")
    assert "inside the job" in refusal("apply", model("mlp"), *PARALLEL, "-o", out, "--report", out / "r.md")
    assert not any(tmp_path.iterdir())


def test_apply_shows_the_figures_of_stats_before_and_after(model, job):
    costs = report("apply", model("mlp"), *PARALLEL, "--batch", 32)["costs"]
    assert costs["before"] == report("stats", model("mlp"), "--batch", 32)
    assert costs["after"] == report("stats", job, "--batch", 32)


def test_max_memory(model, job, tmp_path):
    peak = report("stats", job, "--batch", 32)["peak_bytes"]
    run("stats", job, "--batch", 32, "--max-memory", peak)
    over = run("stats", job, "--batch", 32, "--max-memory", peak - 1, "--format", "json", status=1)
    assert json.loads(over.stdout)["peak_bytes"] == peak
    assert "rank 0 needs about" in over.stderr
    assert "needs --batch" in refusal("stats", job, "--max-memory", "1GB")
    run("apply", model("mlp"), *PARALLEL, "--batch", 32, "--max-memory", "1KiB", "-o", tmp_path / "new", status=1)
    assert not (tmp_path / "new").exists()


def test_a_report_says_what_failed(model):
    arguments = "--batch", 32, "--max-memory", "1KiB", "--format", "markdown"
    assert "- `rank 0 needs" in run("apply", model("mlp"), *PARALLEL, *arguments, status=1).stdout


def test_a_report_never_replaces_the_input(model, tmp_path):
    program = shutil.copy(model("mlp") / "main.pdmodel", tmp_path / "main.txt")
    assert "names an input" in refusal("apply", program, "--report", program, "--force")


def test_a_closed_pipe_is_quiet_and_keeps_the_exit_code():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", "from meshpass.cli.main import main; main()", "diff", "example:mlp", "example:gpt"]
    with open(writer, "wb") as closed:
        done = subprocess.run([*command, "--exit-code"], stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"")


def test_check_counts_the_files_that_it_does_not_list(model, job):
    failed = run("apply", model("mlp"), "--mesh", "dp=12", *PARALLEL[2:], "-o", job, "--check", status=1).stderr
    assert re.search(r"\n  and 1\d more\n", failed)


def test_verify_gives_its_verdict_once_and_first(model):
    output = run("apply", model("mlp"), *PARALLEL, "--verify", "--stat").output
    assert re.match(r"passed: verified: .*\n  compared \d+ updates", output)
    assert output.count("verified") == 1


@pytest.mark.parametrize("protocol", [2, 4])
def test_check_ignores_the_order_in_which_paddle_lists_the_weights(tmp_path, protocol):
    source = inference.saved("masked")
    source = shutil.copytree(source.parent, tmp_path / "model") / source.name
    command = "apply", source, "-p", "dead-code", "-o", tmp_path / "out.pdmodel"

    def listed(**trainable):
        entries = {name: {"structured_name": name, "trainable": value} for name, value in trainable.items()}
        source.with_suffix(".pdiparams.info").write_bytes(pickle.dumps(entries, protocol))

    listed(first=True, second=False)
    run(*command)
    listed(second=False, first=True)
    run(*command, "--check")
    listed(first=False, second=True)
    assert "out.pdiparams.info differs" in run(*command, "--check", status=1).stderr
