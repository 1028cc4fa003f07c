import os
import subprocess
import sys

import pytest

pty = pytest.importorskip("pty")


def on_a_terminal(arguments, **environment):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", "from meshpass.cli.main import main; main()", *arguments.split()]
    inherited = {name: value for name, value in os.environ.items() if name != "MESHPASS_PAGER"}
    settings = inherited | {"TERM": "xterm", "LINES": "24", "COLUMNS": "80", "NO_COLOR": "1"} | environment
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL, env=settings)
    os.close(theirs)
    output = b""
    with os.fdopen(ours, "rb", 0) as screen:
        try:
            while chunk := screen.read(65536):
                output += chunk
        except OSError:  # how Linux ends a terminal's output
            pass
    assert process.wait() == 0
    return output.decode().splitlines()


def test_long_output_goes_through_the_pager_and_fits_the_width():
    lines = on_a_terminal("apply example:mlp -p amp", MESHPASS_PAGER="sed s/^/>/")
    assert len(lines) > 24
    assert all(line.startswith(">") and len(line) <= 81 for line in lines)


def test_tables_alone_do_not():
    assert on_a_terminal("apply example:mlp -p amp --stat", MESHPASS_PAGER="sed s/^/>/")[0].startswith("costs")


def test_the_pager_gets_colour():
    assert ">\x1b[0;32m+ " in "".join(on_a_terminal("apply example:mlp -p amp", PAGER="sed s/^/>/", NO_COLOR=""))


def test_a_missing_pager_loses_nothing():
    command = "apply example:mlp -p amp"
    assert on_a_terminal(command, MESHPASS_PAGER="no-such-pager") == on_a_terminal(command, MESHPASS_PAGER="")
