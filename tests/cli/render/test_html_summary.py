"""What the top of the HTML report says."""

import re

from support.commands import passes, report, rewrite, run

OWNED = "--mesh", "dp=2", *passes("amp", "sharding:stage=2", "gradient-merge:steps=2")
SECTIONS = 'seen.sections = all("main > *").filter((node) => node.offsetHeight).map((node) => node.id);'


def cells(selector):
    return f'all("{selector} tr").map((row) => [...row.cells].map((cell) => cell.textContent))'


def test_the_verdict_is_first_and_the_figures_add_up(browse):
    command = "apply", "example:mlp", *OWNED, "--batch", 8
    seen = browse(
        run(*command, "--max-memory", "1KB", "--format", "html", status=1).stdout,
        SECTIONS
        + f"""
        seen.failures = all("#failures")[0].innerText;
        seen.sums = texts("#counts summary")[0];
        seen.costs = {cells("#cost-table")};
        seen.cards = all(".step .pills").map((node) => [...node.children].map((part) => part.textContent));
        """,
    )
    assert seen["sections"][0] == "failures"
    assert re.fullmatch(r"Failed\s+rank \d needs about .* over the 1.00 KB allowed", seen["failures"].strip())
    document = report(*command)
    assert seen["sums"].startswith("Ops on rank 0 of 2: ")
    for program, ops in document["ops"].items():
        assert "{} {before} + {inserted} inserted - {removed} removed = {after}".format(program, **ops) in seen["sums"]
        pills = [pill.split() for name, *pills in seen["cards"] if name == program for pill in pills]
        assert sum(int(count) for count, kind in pills if kind == "inserted") == ops["inserted"]
    fullest = max(document["costs"]["after"]["ranks"], key=lambda rank: rank["peak_bytes"])
    assert {row[0]: row[-1] for row in seen["costs"]}["memory: peak"] == f"rank {fullest['rank']}"


def test_a_filter_is_named(browse):
    job = rewrite("example:mlp", "--mesh", "dp=2", *passes("amp", "data-parallel"))
    page = run("diff", "example:mlp", job, "--type", "all_reduce", "--format", "html").stdout
    seen = browse(page, SECTIONS + 'seen.filter = texts("#filtered")[0]; seen.steps = texts(".step");')
    assert seen["sections"][0] == "filtered"
    assert seen["filter"] == "Only the changes that fit --type all_reduce are shown."
    assert ["no change fits --type all_reduce" in step for step in seen["steps"]] == [True, False]


def test_two_jobs_start_with_their_settings_and_a_higher_peak_is_red(browse):
    old = rewrite("example:mlp", "--mesh", "dp=2", "-p", "sharding:stage=2")
    new = rewrite("example:mlp", "--mesh", "dp=4", *passes("data-parallel", "gradient-merge:steps=2"))
    seen = browse(
        run("diff", old, new, "--format", "html").stdout,
        SECTIONS
        + f"""
        seen.settings = {cells("#settings")};
        seen.worse = texts(".peak .pill.removed");
        seen.passes = texts(".pass b");
        """,
    )
    assert seen["sections"][:2] == ["settings", "costs"]
    assert seen["settings"][1:3] == [["mesh", "dp=2", "dp=4"], ["sharding", "run, stage=2", "not run"]]
    assert re.fullmatch(r"\+\d+% worse", *seen["worse"])
    assert {"sharding", "the settings"} <= set(seen["passes"])
    assert "no known pass" not in seen["passes"]


def test_an_inference_model_at_one_size(browse, open_model):
    page = run("apply", open_model, "-p", "set-shape:shape=1+64+8", "--format", "html").stdout
    seen = browse(page, f"seen.costs = {cells('#cost-table')}; seen.text = document.body.innerText;")
    assert all(before == after and not change for _, before, after, change in seen["costs"][1:])
    assert "both sides are measured with x [1, 64, 8]" in seen["text"]
    assert not re.search("gradients|optimizer|update|batches", seen["text"])
