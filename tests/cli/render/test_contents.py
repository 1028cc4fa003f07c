"""What a report says, on a terminal and as text, Markdown and JSON."""

import json
import os
import re
import shutil

import pytest

from meshpass.cli import sides
from meshpass.cli.render.html.changes import _common_text
from support.commands import ROOT, passes, report, rewrite, run
from support.tamper import Tampered

OWNED = "--mesh", "dp=2", *passes("amp", "recompute", "sharding:stage=2", "gradient-merge:steps=2")
OVER = "apply", "example:mlp", "--mesh", "dp=2", "-p", "data-parallel", "--batch", 8, "--max-memory", "1KB"
UNITS = {"B": 1, "KB": 10**3, "MB": 10**6}


def table(text, title):
    """The rows of the terminal table whose header starts with `title`. A row that is part of another is indented."""
    (block,) = [block for block in text.split("\n\n") if block.startswith(title)]
    return [re.split(r"(?<=\S) {3,}", line) for line in block.splitlines()[2:]]


def costs(text):
    return {title: cells for title, *cells in table(text, "costs")}


def number(cell):
    digits, _, unit = cell.replace(",", "").partition(" ")
    return float(digits) * UNITS.get(unit, 1)


def test_a_failure_comes_first_in_every_format(tmp_path):
    words = r"rank 0 needs about [\d.]+ KB, over the 1.00 KB allowed"
    assert re.match(f"failed: {words}\n", run(*OVER, "--report", tmp_path / "r.txt", status=1).output)
    assert re.match(f"failed: {words}\n", (tmp_path / "r.txt").read_text())
    assert re.match(rf"### .*\n\n\*\*Failed\*\*\n\n- `{words}`", run(*OVER, "--format", "markdown", status=1).stdout)
    document = json.loads(run(*OVER, "--format", "json", status=1).stdout)
    assert list(document)[:2] == ["failures", "warnings"]
    assert re.fullmatch(words, *document["failures"])
    assert document["notes"][0] == f"failed: {document['failures'][0]}"
    assert "passed" not in run(*OVER, "--strict", status=1).output
    limited = "stats", "example:mlp", *OVER[-4:]
    assert re.match(f"failed: {words}\n", run(*limited, status=1).output)
    assert next(iter(json.loads(run(*limited, "--format", "json", status=1).stdout))) == "failures"


def test_warnings_and_what_passed_come_before_the_tables(model):
    warned = "apply", model("mlp") / "main.pdmodel", *OVER[2:-1], "1GB"
    head = run(*warned).stdout.partition("\n\n")[0]
    assert re.fullmatch(r"warning: .*replicas equal.*\npassed: .* within the 1.00 GB allowed", head)
    assert report(*warned)["failures"] == []


@pytest.mark.parametrize("filters", [None, (), ("--type", "cast")])
def test_the_counts_add_up_for_each_program(filters):
    job = rewrite("example:mlp", *OWNED)
    command = ("apply", "example:mlp", *OWNED) if filters is None else ("diff", "example:mlp", job, *filters)
    shown, document = run(*command, "--rank", 1, "--stat").stdout, report(*command, "--rank", 1)
    programs = {}
    for title, *cells in table(shown, "ops on rank 1 of 2"):
        if not title.startswith(" "):
            programs[title] = parts = []
        parts.append([*map(number, cells[:4])])
    assert len(programs) == 2
    for title, (whole, *parts) in programs.items():
        name, before, after = re.fullmatch(r"(\w+): (\d+) to (\d+)", title).groups()
        listed = [len(report("show", side)[name]["ops"]) for side in ("example:mlp", job / "rank1")]
        assert [int(before), int(after)] == listed
        assert [sum(column) for column in zip(*parts)] == whole
        assert listed[0] + whole[0] - whole[1] == listed[1]
        assert list(document["ops"][name].values()) == [*listed, *whole]


def test_memory_is_one_named_ranks_and_adds_up_to_its_peak():
    command = "apply", "example:mlp", *OWNED, "--batch", 8, "--stat"
    rows, ranks = costs(run(*command).stdout), report(*command)["costs"]["after"]["ranks"]
    fullest = max(ranks, key=lambda rank: rank["peak_bytes"])
    assert ranks[0]["optimizer_bytes"] != ranks[1]["optimizer_bytes"]
    memory = {title: cells for title, cells in rows.items() if title.startswith("memory")}
    assert {cells[-1] for cells in memory.values()} == {f"rank {fullest['rank']}"}
    assert number(memory["memory: optimizer"][1]) == pytest.approx(fullest["optimizer_bytes"], abs=10)
    peak = memory.pop("memory: peak")
    for side in (0, 1):
        assert sum(number(cells[side]) for cells in memory.values()) == pytest.approx(number(peak[side]), abs=50)


def test_only_a_peak_that_rises_is_marked_as_worse():
    merged = rewrite("example:mlp", "-p", "gradient-merge:steps=2")
    rising, falling = (
        run("diff", *pair, "--stat").stdout for pair in (("example:mlp", merged), (merged, "example:mlp"))
    )
    assert re.fullmatch(r"\+\d+% worse", costs(rising)["memory: peak"][2])
    assert "worse" not in falling
    assert "% worse |" in run("diff", "example:mlp", merged, "--format", "markdown").stdout


@pytest.mark.parametrize("shape", ["-1+64+8", "4+64+8"])
def test_set_shape_is_measured_at_one_size(open_model, tmp_path, shape):
    fixed = tmp_path / "fixed.pdmodel"
    applied = "apply", open_model, "-p", f"set-shape:shape={shape}"
    size = f"both sides are measured with x [{abs(int(shape[:-5]))}, 64, 8]"
    for command in ((*applied, "-o", fixed), ("diff", open_model, fixed), ("diff", fixed, open_model)):
        result = run(*command, "--stat")
        assert all(cells == [cells[0]] * 2 for cells in costs(result.stdout).values())
        assert size in result.stderr
    assert size in run(*applied, "--format", "markdown").stdout.partition("<details>")[0]
    document = report(*applied)
    assert document["costs"]["before"] == report("stats", open_model)
    assert {side["peak_bytes"] for side in document["costs_at_one_size"].values()} == {
        report("stats", fixed)["peak_bytes"]
    }


def test_sides_of_two_sizes_get_no_percentage(open_model, tmp_path):
    small = tmp_path / "small.pdmodel"
    run("apply", open_model, "-p", "set-shape:shape=1+16+8", "-o", small)
    for shape, after in (("1+64+8", "[1, 64, 8]"), ("-1+-1+8", "[1, -1, 8]")):
        result = run("apply", small, "-p", f"set-shape:shape={shape}", "--stat")
        before_peak, after_peak = costs(result.stdout)["memory: peak"]
        assert before_peak != after_peak
        assert "%" not in result.stdout
        assert f"since x is [1, 16, 8] before and {after} after" in result.stderr


def test_an_inference_model_has_no_rows_about_training(open_model):
    shown = run("apply", open_model, "-p", "strip-callstacks", "--format", "markdown").stdout
    for text in (shown, run("stats", open_model).stdout):
        assert "activations" in text
        assert not re.search("gradients|optimizer|update|batches|sent|startup|forward\n", text)


def test_the_filter_is_named():
    command = "diff", "example:mlp", rewrite("example:mlp", *OWNED), "--type", "cast", "--role", "backward"
    assert run(*command).stdout.startswith("filter: only the changes that fit --type cast --role backward\n")
    assert "`--type cast --role backward`" in run(*command, "--format", "markdown").stdout.splitlines()[2]
    assert report(*command)["filters"] == {"type": ["cast"], "role": ["backward"]}


def test_two_jobs_start_with_their_settings_and_costs():
    old = rewrite("example:mlp", "--mesh", "dp=2", *passes("amp", "data-parallel", "gradient-merge:steps=2"))
    new = rewrite("example:mlp", "--mesh", "dp=4", *passes("data-parallel:bucket_mb=1", "gradient-merge:steps=3"))
    shown, document = run("diff", old, new).stdout, report("diff", old, new)
    assert [block.split()[0] for block in shown.split("\n\n")] == ["setting", "costs,", "ops", "@@"]
    assert table(shown, "setting") == [
        ["mesh", "dp=2", "dp=4"],
        ["amp", "run", "not run"],
        ["data-parallel: bucket_mb", "(default)", "1"],
        ["gradient-merge: steps", "2", "3"],
    ]
    assert [list(each.values()) for each in document["settings"]] == table(shown, "setting")
    assert costs(shown)["an update: batches"][:2] == ["4", "12"]
    assert "no known pass" not in shown
    assert {change["pass"] for change in document["changes"] if change["type"] == "cast"} == {"amp"}
    assert "# amp: undone: runs in float16" in shown


def test_an_option_answers_for_the_ops_of_its_pass_and_a_hand_edit_stays_unexplained(tmp_path):
    old, new = (rewrite("example:mlp", "-p", f"gradient-merge:steps={steps}") for steps in (2, 3))
    assert {change.get("pass") for change in report("diff", old, new)["changes"]} == {"gradient-merge"}
    edited = Tampered(old, tmp_path / "edited")
    edited.set("scale", attributes={"bias": 0.5})
    assert "(no known pass)" in run("diff", old, edited.save(), "--stat").stdout


def test_a_job_written_in_part_is_still_compared():
    old, new = (rewrite("example:mlp", "--mesh", f"dp={size}", "-p", "data-parallel", "--rank", 0) for size in (2, 4))
    result = run("diff", old, new)
    assert table(result.stdout, "setting") == [["mesh", "dp=2", "dp=4"]]
    assert "there are no costs" in result.stderr


def test_another_input_and_another_order_are_settings(model):
    old = rewrite("example:mlp", *passes("strip-callstacks", "recompute"))
    shown = run("diff", old, rewrite(model("line"), *passes("recompute", "strip-callstacks")), "--stat").stdout
    assert [row[0] for row in table(shown, "setting")] == ["order of passes", "input"]
    assert "(the settings or the input)" in shown


def test_equal_ranks_are_compared_once(monkeypatch, tmp_path):
    job = rewrite("example:mlp", "--mesh", "dp=1024", "-p", "data-parallel")
    compared, compare = [], sides.compare
    monkeypatch.setattr(sides, "compare", lambda *pair: compared.append(pair) or compare(*pair))
    run("diff", job, job, "--exit-code")
    assert len(compared) == 1
    other = shutil.copytree(job, tmp_path / "other", copy_function=os.link)
    (other / "rank1000/main.pdmodel").unlink()
    shutil.copy(ROOT / "examples/programs/mlp/main.pdmodel", other / "rank1000")
    assert "this is rank 1000" in run("diff", job, other, "--exit-code", status=1).stderr
    assert len(compared) == 3


def test_buckets_and_what_is_not_held_at_once_have_a_row_each():
    command = "apply", "example:gpt", "--mesh", "dp=2", "-p", "sharding:stage=2", "--stat"
    rows, ranks = costs(run(*command).stdout), report(*command)["costs"]["after"]["ranks"]
    fullest = max(ranks, key=lambda rank: rank["peak_bytes"])
    assert [*map(number, rows["memory: buckets"][:2])] == [0, pytest.approx(fullest["bucket_bytes"], rel=0.01)]
    assert fullest["bucket_bytes"] > 0
    assert all(number(cell) < 0 for cell in rows["memory: not held at once"][:2])
    assert "buckets" not in run("apply", "example:mlp", "-p", "amp", "--stat").stdout


def test_reasons_that_differ_in_a_number_keep_the_numbers_that_they_share():
    assert _common_text(["add 2 parts on stage 1", "add 10 parts on stage 1"]) == "add N parts on stage 1"
    assert _common_text(["cast layer3.w to float16"]) == "cast layer3.w to float16"
