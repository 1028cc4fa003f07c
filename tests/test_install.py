"""The package, installed outside the checkout. It needs no network: the dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from support.commands import ROOT, contents, rewrite

MAIN_COMMAND = "meshpass apply example:gpt --mesh dp=4 -p data-parallel -p gradient-merge:steps=4 -o job --diff"
PIP = sys.executable, "-m", "pip", "--disable-pip-version-check"
OFFLINE = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"


def call(*words, **options):
    done = subprocess.run(words, capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy to build from, so that no build output lands in the checkout."""
    copy = tmp_path / "source"
    for folder in ("rewriter", "cli", "proto", "examples"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(source):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    (built,) = (source / "dist").iterdir()
    return built


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    outside_any_repository = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    for words in (["init"], ["add", "."], ["commit", "-m", "source"]):
        call(*git, *words, cwd=source, env=outside_any_repository)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_the_main_command_works_once_installed(source, tmp_path, requirement):
    target = tmp_path / "installed"
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", target, requirement(source))
    modules = {path.relative_to(source / "rewriter") for path in (source / "rewriter").rglob("*.py")}
    assert [module for module in modules if not (target / "meshpass" / module).is_file()] == []
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {"bin", "meshpass"}

    # -S keeps an editable install from filling in what the package lacks.
    path = os.pathsep.join([str(target), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")])
    script, *arguments = MAIN_COMMAND.split()
    environment = os.environ | {"PYTHONPATH": path}
    printed = call(sys.executable, "-S", target / "bin" / script, *arguments, cwd=tmp_path, env=environment)
    assert "= all_reduce(" in printed
    assert contents(tmp_path / "job") == contents(rewrite(*arguments[1 : arguments.index("-o")]))
