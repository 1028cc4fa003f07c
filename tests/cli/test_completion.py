"""Shell completion, as click's scripts ask for it."""

import subprocess
import sys

import pytest
from click.shell_completion import shell_complete

from meshpass.cli.completion import add_completions
from meshpass.cli.main import cli


@pytest.fixture
def offered(monkeypatch, capfd, tmp_path):
    monkeypatch.chdir(tmp_path)
    for parameter in (parameter for command in cli.commands.values() for parameter in command.params):
        monkeypatch.setattr(parameter, "type", parameter.type)  # so that it is put back
    add_completions(cli)

    def ask(shell, line):
        words = line.split(" ")
        monkeypatch.setenv("COMP_WORDS", f"meshpass {line}")
        monkeypatch.setenv("COMP_CWORD", words[-1] if shell == "fish" else str(len(words)))
        shell_complete(cli, {}, "meshpass", "_MESHPASS_COMPLETE", f"{shell}_complete")
        return capfd.readouterr().out

    return ask


@pytest.mark.parametrize(
    ("line", "items"),
    [
        ("apply x -p gradient-m", "plain,gradient-merge"),
        ("apply x -p amp : lev", "plain,level="),
        ("apply x -p amp : level =", "plain,o1 plain,o2"),
        ("apply x -p amp : level = o2,dty", "plain,o2,dtype="),
        ("apply x --pass = amp : lev", "plain,level="),
        ("apply x -p nothing :", ""),
        ("apply example : gpt --format = j", "plain,json"),
        ("verify example : m", "plain,mlp"),
        ("show example:g", "plain,example:gpt"),
        ("diff example : gpt jo", "file,jo"),
        ("apply x --recipe ", "file,"),
        ("passes shar", "plain,sharding"),
    ],
)
def test_bash(offered, line, items):
    assert offered("bash", line).split() == items.split()


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_get_whole_words(offered, shell):
    assert "amp:level=o2" in offered(shell, "apply x -p amp:level=")
    assert "example:mlp" in offered(shell, "stats exa")


def test_help_imports_neither_completion_nor_the_passes():
    script = (
        "import atexit, sys; from meshpass.cli.main import main; atexit.register(lambda: print(*sys.modules)); main()"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True).split()
    assert "meshpass.cli.apply" in printed
    assert {"meshpass.cli.completion", "meshpass.registry", "meshpass.ir", "rich", "numpy"}.isdisjoint(printed)
