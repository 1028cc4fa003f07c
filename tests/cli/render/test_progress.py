import io
import sys

import pytest

from meshpass.cli.render import progress


@pytest.mark.parametrize(("terminal", "delay", "shown"), [(True, 0, True), (True, 3600, False), (False, 0, False)])
def test_progress_shows_only_on_a_terminal_and_after_a_while(monkeypatch, terminal, delay, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_DELAY", delay)
    with progress.Progress(2) as bar:
        if shown:
            bar._timer.join()
        bar.stage("reading")
        bar.stage("\x1b[2J")
    text = stream.getvalue()
    assert text.endswith("[##########..........] \\x1b[2J\r\x1b[K") if shown else text == ""
