"""The workflow in examples/ci and the git recipe in docs/ci.md, run as they are written."""

import os
import re
import shutil
import subprocess
import sysconfig

import pytest

from support.commands import ROOT, run


def shell(script, folder, **variables):
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    environment = {"PATH": path, "HOME": str(folder), "GIT_CONFIG_NOSYSTEM": "1", **variables}
    return subprocess.check_output(["bash", "-euc", script], cwd=folder, env=environment, text=True)


def test_the_workflows_meshpass_lines(tmp_path):
    workflow = (ROOT / "examples/ci/meshpass.yml").read_text()
    variables = dict(re.findall(r'(?m)^  ([A-Z_]+): "?(.*?)"?$', workflow))
    variables |= {"PROGRAM": "example:mlp", "RECIPE": str(ROOT / variables["RECIPE"])}
    commands = re.findall(r"(?m)^ +(meshpass (?:.*\\\n)*.*)", workflow)
    assert [command.split()[1] for command in commands] == ["apply", "check", "verify", "apply"]
    shell("\n".join(commands), tmp_path, **variables | {"RUNNER_TEMP": str(tmp_path), "STORED_JOB": "job"})
    assert "| data-parallel |" in (tmp_path / "meshpass-report.md").read_text(encoding="utf-8")
    assert "all_reduce" in (tmp_path / "meshpass-report.html").read_text(encoding="utf-8")


@pytest.mark.skipif(not shutil.which("git"), reason="git is absent")
def test_git_diff_shows_ops(tmp_path):
    (recipe,) = re.findall(r"```sh\n([^`]*textconv[^`]*)```", (ROOT / "docs/ci.md").read_text())
    run("apply", "example:mlp", "-o", tmp_path / "main.pdmodel")
    shell(f"git init -q\n{recipe}\ngit add .", tmp_path)
    run("apply", "example:mlp", "-p", "amp", "-o", tmp_path / "main.pdmodel", "--force")
    assert re.search(r"(?m)^\+ .* = cast\(.*# amp$", shell("git diff", tmp_path))
