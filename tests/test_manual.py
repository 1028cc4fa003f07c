"""The README and docs/: their commands and Python run as written, their links resolve, and they leave nothing out.

A page runs in order in a folder of its own. A block under a line "`NAME`:" is saved as that file. A command must exit
with 0, unless it ends in `# exits with N`. In a `console` block it must also print what follows it. Each line
of a `diff` block must begin a line that the page's commands printed, up to a closing `...)`.
"""

import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from itertools import pairwise

import pytest

from meshpass.cli.main import cli
from meshpass.registry import BUILT_IN
from support.commands import ROOT, report, run
from support.launcher import launch

PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]
GETTING_STARTED = "docs/getting-started.md"
BLOCK = re.compile(r"(?ms)^(?:`(?P<file>[\w.]+)`[^\n]*:\n\n)?```(?P<language>\w*)\n(?P<body>.*?)^```$")
# Any other command that this file cannot run fails its page.
NOT_RUN = {
    r"python3 -m venv |\. \.venv/|(\.venv/bin/)?pip install ": "installing needs a package index",
    r"tox$|(\w+=\S+ )?python -m pytest": "these are the tests",
    r"python tests/(benchmark/|support/peak\.py)": "a measurement takes long",
    r".*paddle\.distributed\.launch .*examples/train\.py": "tests/runtime/test_launcher.py launches this script",
    r"meshpass verify example:.* --launch": "it takes long, and the getting-started page runs the same command",
    r"git config |echo .* \.gitattributes": "tests/examples/test_ci_recipes.py runs these",
}


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def has_commands(page):
    return re.search(r"(?m)^```(sh|console|python)$", text_of(page))


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```$", "", text_of(page))


def section(page, title):
    found = re.search(rf"(?ms)^#+ {title}\n(.*?)(?=^## |\Z)", prose_of(page))
    return found[1] if found else ""


def commands_in(script):
    """(words, exit code) for each line, and for each part of a line that `&&` joins."""
    for line in filter(None, script.replace("\\\n", " ").splitlines()):
        stated = re.search(r"# exits with (\d+)$", line)
        words = shlex.split(line, comments=True)
        joints = [-1, *(i for i, word in enumerate(words) if word == "&&"), len(words)]
        for start, end in pairwise(joints):
            yield words[start + 1 : end], int(stated[1]) if stated else 0


def offer_passes(folder, monkeypatch):
    """What `pip install .` does for the page's own package: its modules and entry points can be found."""
    entries = (folder / "pyproject.toml").read_text().partition('[project.entry-points."meshpass.passes"]')[2]
    info = folder / "page-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: page\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[meshpass.passes]" + entries.replace('"', ""))
    monkeypatch.syspath_prepend(folder)


def follow(words, status, folder, monkeypatch):
    """Run one command of a page. Returns what a meshpass command printed."""
    line = " ".join(words)
    reason = next((reason for pattern, reason in NOT_RUN.items() if re.match(pattern, line)), None)
    print(f"$ {line}")
    if not words:  # a comment
        return None
    if line == "pip install ." and (folder / "pyproject.toml").exists():
        offer_passes(folder, monkeypatch)
    elif reason:
        print(f"not run: {reason}")
    elif words[0] in ("meshpass", ".venv/bin/meshpass"):
        return run(*words[1:], status=status).output
    elif line.startswith("python -m paddle.distributed.launch --nproc_per_node "):
        launch(words[4], folder, *words[5:])
    elif words[0] == "python" and words[1].endswith(".py"):
        script = subprocess.run([sys.executable, *words[1:]], capture_output=True, text=True)
        assert script.returncode == status, script.stderr
    else:
        pytest.fail(f"{line}: teach `follow` to run this, or give its reason in NOT_RUN")
    return None


@pytest.mark.paddle3
@pytest.mark.skipif(version("paddlepaddle") < "3", reason="the page installs Paddle 3")
def test_getting_started_runs_as_written(tmp_path, monkeypatch):
    """Its last script compares the weights with those of dynamic training."""
    test_a_page_runs_as_written(GETTING_STARTED, tmp_path, monkeypatch)
    scripts = "".join((tmp_path / name).read_text() for name in ("export_model.py", "train.py"))
    assert len(list(filter(None, scripts.splitlines()))) <= 15
    printed = (tmp_path / "log/workerlog.0").read_text()
    assert float(re.search(r"on new samples: (\S+)", printed)[1]) < 0.1


@pytest.mark.parametrize("page", [page for page in PAGES if page != GETTING_STARTED and has_commands(page)])
def test_a_page_runs_as_written(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names, shown = {}, ""
    for block in BLOCK.finditer(text_of(page)):
        file, language, body = block.group("file", "language", "body")
        if language == "sh":
            for words, status in commands_in(body):
                shown += "\n" + (follow(words, status, tmp_path, monkeypatch) or "")
        elif language == "diff":
            assert [line for line in body.splitlines() if "\n" + line.removesuffix("...)") not in shown] == []
        elif language == "console":
            for command, printed in re.findall(r"(?ms)^\$ ([^\n]*)\n(.*?)(?=^\$ |\Z)", body):
                ((words, status),) = commands_in(command)
                assert follow(words, status, tmp_path, monkeypatch) == printed
        elif file:
            (tmp_path / file).write_text(body)
        elif language == "python":
            exec(compile(body, page, "exec"), names)


def anchors_of(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


def links_of(page):
    """(file, anchor) for each relative link."""
    for target in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose_of(page)):
        path, _, anchor = target.partition("#")
        yield ((ROOT / page).parent / path if path else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for file, anchor in links_of(page):
        assert file.exists(), file
        assert not anchor or anchor in anchors_of(file), file


def test_the_readme_links_every_page():
    assert {(ROOT / page).resolve() for page in PAGES[1:]} <= {file for file, _ in links_of("README.md")}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_pass_and_its_options_are_documented(name):
    page = f"docs/passes/{name}.md"
    text = prose_of(page) if page in PAGES else section("docs/inference.md", name)
    assert text
    (described,) = report("passes", name)["passes"]
    assert [option["name"] for option in described["options"] if not re.search(f"`{option['name']}[`=]", text)] == []


@pytest.mark.parametrize("name", cli.commands)
def test_a_command_and_its_flags_are_documented(name):
    text = section("docs/commands.md", name) or section("docs/checking.md", name)
    assert text
    text += text_of("docs/commands.md").partition("\n## ")[0]  # what holds for every command
    flags = [flag for parameter in cli.commands[name].params for flag in parameter.opts if flag.startswith("-")]
    assert [flag for flag in flags if not re.search(f"`{flag}[` ]", text)] == []


def test_the_manual_gives_the_order_that_always_works():
    stated = section("docs/commands.md", "Order").partition("always does:")[2].partition(".")[0]
    assert re.findall(r"`(.*?)`", stated) == list(BUILT_IN)
    linked = re.findall(r"\(docs/passes/(.*?)\.md\) \|", text_of("README.md"))
    assert linked == [name for name in BUILT_IN if name in linked]
