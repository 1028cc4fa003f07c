"""The command line, run in this process."""

import functools
import json
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from meshpass.cli.main import cli

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the published programs are absent")

_PLAIN_OUTPUT = dict.fromkeys(["COLUMNS", "FORCE_COLOR", "TTY_COMPATIBLE"])  # unset, whatever the shell has
_JOBS = tempfile.TemporaryDirectory(prefix="meshpass-jobs-")


def invoke(*arguments, stdin=None):
    """The result, with `exit_code`, `stdout` and `stderr`. An exception that would be a traceback fails the test."""
    words = [str(argument) for argument in arguments]
    return CliRunner(env=_PLAIN_OUTPUT).invoke(cli, words, input=stdin, catch_exceptions=False, prog_name="meshpass")


def run(*arguments, status=0, stdin=None):
    result = invoke(*arguments, stdin=stdin)
    assert result.exit_code == status, result.output
    return result


def report(*arguments):
    """What the command prints with `--format json`."""
    return json.loads(run(*arguments, "--format", "json").stdout)


def refusal(*arguments, lines=1):
    """The message of a command that must exit with 2 and print nothing else."""
    result = run(*arguments, status=2)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ")
    assert len(result.stderr.splitlines()) == lines, result.stderr
    return result.stderr


def passes(*specs):
    """`-p SPEC` for each."""
    return [word for spec in specs for word in ("-p", spec)]


@functools.cache
def rewrite(serial, *arguments):
    """The job folder that `meshpass apply` makes. Tests share it: do not write there."""
    job = Path(tempfile.mkdtemp(dir=_JOBS.name)) / "job"
    run("apply", serial, *arguments, "-o", job)
    return job


def contents(folder, pattern="*"):
    """{relative path: bytes} of the files under a folder."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def manifest_of(job):
    return json.loads((job / "meshpass.json").read_text())
