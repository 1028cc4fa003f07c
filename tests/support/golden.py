"""Golden cases. A file's first line is `$ meshpass apply MODEL ARGUMENTS`, and the rest is its full diff.

MODEL names a model of the zoo. To add a case, write its first line. To fill in or refresh the rest, run
`UPDATE_GOLDEN=1 pytest tests/passes/test_golden.py`, and read the change before you commit it.
"""

import os
import shlex

from support.commands import run

PROMPT = "$ meshpass apply "


def assert_golden(case, model):
    """`model` is the fixture of that name."""
    command, _, expected = case.read_text(encoding="utf-8").partition("\n")
    assert command.startswith(PROMPT), f"{case.name} must start with {PROMPT!r}"
    name, *arguments = shlex.split(command.removeprefix(PROMPT))
    printed = run("apply", model(name), *arguments, "--full").stdout
    actual = printed[printed.index("@@") :]
    if os.environ.get("UPDATE_GOLDEN"):
        case.write_text(f"{command}\n{actual}", encoding="utf-8")
    else:
        assert actual == expected, f"{case.name} differs. If that is meant, run again with UPDATE_GOLDEN=1"
