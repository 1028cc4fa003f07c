"""The workflow in examples/ci and the git recipe in docs/ci.md, run as they are written."""

import os
import re
import shutil
import subprocess
import sysconfig
import textwrap

import pytest

from support.commands import ROOT, manifest_of, run

PATH = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]


def shell(script, folder, **variables):
    environment = {"PATH": PATH, "HOME": str(folder), "GIT_CONFIG_NOSYSTEM": "1", **variables}
    return subprocess.check_output(["bash", "-euc", script], cwd=folder, env=environment, text=True)


WORKFLOW = (ROOT / "examples/ci/meshpass.yml").read_text()
MOCK_GH = '#!/bin/sh\necho "$@" > "$HOME/gh-arguments"\ncp "$5" "$HOME/posted.md"\n'
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is absent")


def recipe(ranks, *passes):
    return f"mesh = {{ dp = {ranks} }}\npasses = {['data-parallel', *passes]}\n"


class PullRequest:
    """Runs the workflow's shell steps, but for the installation, on a commit and its parent. `gh` is a mock."""

    def __init__(self, home, base, new, **variables):
        repository, gh = home / "repository", home / "bin/gh"
        for folder in (repository, gh.parent, home / "temp"):
            folder.mkdir()
        gh.write_text(MOCK_GH)
        gh.chmod(0o755)
        shell("git init -q && git config user.name CI && git config user.email ci@example.invalid", repository)
        for text in (base, new):
            if text is not None:
                (repository / "recipe.toml").write_text(text)
            shell("git add . && git commit -q --allow-empty -m recipe", repository)
        environment = {
            **dict(re.findall(r'(?m)^  ([A-Z_]+): "?(.*?)"?$', WORKFLOW)),
            "PROGRAM": "example:mlp",
            "RECIPE": "recipe.toml",
            "NUMBER": "7",
            "FROM": "a/b",
            "GITHUB_REPOSITORY": "a/b",
            "GITHUB_WORKSPACE": str(repository),
            "RUNNER_TEMP": str(home / "temp"),
            "GITHUB_STEP_SUMMARY": str(home / "summary.md"),
            "HOME": str(home),
            "GIT_CONFIG_NOSYSTEM": "1",
            "PATH": os.pathsep.join([str(gh.parent), PATH]),
            **variables,
        }
        self.failed = []
        for step in WORKFLOW.split("\n      - name: ")[2:]:
            head, _, script = step.partition("run: |\n")
            if script and ("!cancelled()" in head or not self.failed):
                command = ["bash", "-eo", "pipefail", "-c", textwrap.dedent(script)]  # as GitHub starts bash
                if subprocess.run(command, cwd=repository, env=os.environ | environment).returncode:
                    self.failed.append(head.splitlines()[0])
        self.comment = (home / "summary.md").read_text(encoding="utf-8")
        self.unfolded = re.sub(r"(?s)<details>.*?</details>", "", self.comment)
        self.reports = sorted(path.name for path in (home / "temp/meshpass/reports").iterdir())


@needs_git
def test_the_comment_compares_the_two_jobs_even_if_the_new_one_is_over_a_limit(tmp_path):
    base, new = recipe(2, "gradient-merge:steps=2"), recipe(4, "gradient-merge:steps=3")
    done = PullRequest(tmp_path, base, new, MAX_MEMORY="1KB")
    assert done.failed == ["Rewrite, check and verify"]
    lines = list(filter(None, done.unfolded.splitlines()))
    assert lines[0] == "**Failed: the limits on warnings and memory**"
    assert re.fullmatch(r"    failed: rank 0 needs about .*, over the 1.00 KB allowed", lines[1])
    assert lines[2] == "**Passed:** the rewrite, check, verify."
    assert {"| mesh | `dp=2` | `dp=4` |", "| gradient-merge: steps | 2 | 3 |"} <= set(lines)
    assert len(lines) <= 20
    assert "```diff" in done.comment
    assert done.reports == ["changes.html", "job.html"]
    assert (tmp_path / "posted.md").read_text(encoding="utf-8") == done.comment
    assert (tmp_path / "gh-arguments").read_text().startswith("pr comment 7 --body-file ")


@needs_git
def test_a_first_job_from_a_fork_with_a_stand_in(tmp_path):
    done = PullRequest(tmp_path, None, recipe(2), PROGRAM="example:gpt", STAND_IN="example:mlp", FROM="fork/b")
    assert done.failed == []
    assert done.comment.startswith("**Passed:** the rewrite, the limits on warnings and memory, check, verify on the ")
    assert "The base branch gives no job" in done.unfolded
    assert "`example:gpt` to" in done.unfolded
    assert manifest_of(tmp_path / "temp/meshpass/stand-in")["source"]["program"] == "example:mlp"
    assert not (tmp_path / "posted.md").exists()


@needs_git
def test_a_refused_rewrite_is_the_whole_comment(tmp_path):
    done = PullRequest(tmp_path, None, recipe(2, "gradient-merge:stps=2"))
    assert done.failed == ["Rewrite, check and verify"]
    assert re.fullmatch(r"\*\*Failed: the rewrite\*\*\n\n    error: .*stps.*\n\n", done.comment)


@needs_git
def test_a_warning_and_a_missing_stored_job_fail(tmp_path):
    alone = ROOT / "examples/programs/mlp/main.pdmodel"  # replicas without a startup program are a warning
    variables = {"PROGRAM": str(alone), "STAND_IN": "example:mlp", "STORED_JOB": "job"}
    done = PullRequest(tmp_path, recipe(2), recipe(2), **variables)
    assert done.failed == ["Rewrite, check and verify"]
    for words in ("failed: --strict allows no warning", "job is missing", "**1 warning**", "0 ops and 0 variables"):
        assert words in done.unfolded


@needs_git
def test_git_diff_shows_ops(tmp_path):
    (commands,) = re.findall(r"```sh\n([^`]*textconv[^`]*)```", (ROOT / "docs/ci.md").read_text())
    run("apply", "example:mlp", "-o", tmp_path / "main.pdmodel")
    shell(f"git init -q\n{commands}\ngit add .", tmp_path)
    run("apply", "example:mlp", "-p", "amp", "-o", tmp_path / "main.pdmodel", "--force")
    assert re.search(r"(?m)^\+ .* = cast\(.*# amp$", shell("git diff", tmp_path))
