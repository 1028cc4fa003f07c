import io
import sys

import pytest

from meshpass.cli.render.progress import Progress


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal_and_titles_stay_text(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    with Progress() as progress:
        progress.stage("reading")
        progress.show(1, 3, "[/red]\x1b[2J")
    text = stream.getvalue()
    assert "[/red]\\x1b[2J (2/3)" in text if terminal else text == ""
