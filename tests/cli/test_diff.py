"""`meshpass diff`: folding, filters, ranks, formats and exit codes."""

import re
import shlex
from collections import Counter

import pytest

from support import descs
from support.commands import SHARED, needs_shared, passes, refusal, report, rewrite, run
from support.models.sequence import deep_gpt
from support.tamper import Tampered

HALF = passes("amp", "recompute")
OWNED = "--mesh", "dp=2", "-p", "amp", "-p", "sharding:stage=2"


def cases():
    lines = (SHARED / "judge/cases.txt").read_text().splitlines() if SHARED.is_dir() else []
    fields = [line.split("|") for line in lines if "|" in line and not line.startswith("#")]
    return [(name, arguments.strip()) for _, names, arguments, _ in fields for name in names.split()]


def counts_shown(text):
    """How many changed ops a terminal diff stands for."""
    ops = re.sub(r"(?ms)^@@ \w+: variables @@.*?(?=^@@|\Z)", "", text)
    return sum(int(count.replace(",", "") or 1) for count in re.findall(r"(?m)^[-+~>] +(?:x([\d,]+) )?", ops))


@needs_shared
@pytest.mark.parametrize(("name", "arguments"), cases())
def test_the_json_accounts_for_every_op(name, arguments):
    serial = SHARED / "programs" / name
    job = rewrite(serial, *shlex.split(arguments))
    rank = len(list(job.glob("rank*"))) - 1
    folder = job if rank < 0 else job / f"rank{rank}"
    kinds = Counter((c["program"], c["kind"]) for c in report("diff", serial, job, "--rank", max(rank, 0))["changes"])
    for program in ("main", "startup"):
        before, after = (len([*descs.every_op(descs.load(side / f"{program}.pdmodel"))]) for side in (serial, folder))
        assert kinds[program, "inserted"] - kinds[program, "removed"] == after - before


def test_a_folded_diff_does_not_grow_with_the_layers(model):
    shallow, deep = (run("apply", model(deep_gpt(layers)), *HALF).stdout for layers in (4, 16))
    assert len(deep) <= 1.5 * len(shallow)
    assert deep.count("\n") <= 1.5 * shallow.count("\n")


def test_the_counts_of_a_folded_diff_add_up_to_the_full_one(model):
    sides = model("gpt"), rewrite(model("gpt"), *OWNED)
    folded, full = run("diff", *sides).stdout, run("diff", *sides, "--full").stdout
    assert counts_shown(folded) == counts_shown(full) == len(report("diff", *sides)["changes"])
    assert folded.count("\n") < full.count("\n") / 2


def test_a_change_in_one_layer_is_not_folded_into_the_others(model, tmp_path):
    edited = Tampered(model("gpt"), tmp_path / "edited")
    edited.set("layer_norm", which=None, attributes={"epsilon": 0.5})
    edited.set("layer_norm", which=2, attributes={"epsilon": 0.25})
    lines = [line for line in run("diff", model("gpt"), edited.save()).stdout.splitlines() if line.startswith("~")]
    assert [(line.startswith("~ x4 "), line.rpartition("-> ")[2]) for line in lines] == [
        (True, "0.5)"),
        (False, "0.25)"),
    ]


@pytest.mark.parametrize(
    ("arguments", "fits"),
    [
        ("--pass sharding", lambda change: change["pass"] == "sharding" or change["kind"] == "moved"),
        ("--type cast --type matmul*", lambda change: change["type"] in ("cast", "matmul_v2", "matmul_v2_grad")),
        ("--role backward --type cast", lambda change: (change["role"], change["type"]) == ("backward", "cast")),
        ("--var linear_0.w_0", lambda change: "linear_0.w_0" in change["op"] or "more" in change["op"]),
    ],
)
def test_filters(model, arguments, fits):
    sides = model("gpt"), rewrite(model("gpt"), *OWNED)
    every, kept = (report("diff", *sides, *words)["changes"] for words in ((), arguments.split()))
    assert 0 < len(kept) < len(every)
    assert all(map(fits, kept))
    assert counts_shown(run("diff", *sides, *arguments.split()).stdout) == len(kept)


def test_a_filter_that_matches_nothing_is_an_error(model):
    assert "ampp matches nothing" in refusal("diff", model("gpt"), rewrite(model("gpt"), *OWNED), "--pass", "ampp")


def test_two_ranks_of_one_job(model):
    job = rewrite(model("gpt"), *OWNED)
    changes = report("diff", job, "--rank", 0, "--rank", 1)["changes"]
    assert {"inserted", "removed"} <= {change["kind"] for change in changes if change["type"] == "adamw"}
    assert changes == report("diff", job / "rank0", job / "rank1")["changes"]
    assert "--rank twice" in refusal("diff", job)
    assert "no rank 2" in refusal("diff", job, "--rank", 0, "--rank", 2)


def test_exit_code_sees_a_difference_on_any_rank_or_in_the_manifest(model, tmp_path):
    job = rewrite(model("gpt"), *OWNED)
    run("diff", job, job, "--exit-code")
    run("diff", model("gpt"), job)
    run("diff", model("gpt"), job, "--exit-code", status=1)
    edited = Tampered(job, tmp_path / "edited")
    edited.drop("broadcast", ranks=[1])
    assert "this is rank 1" in run("diff", job, edited.save(), "--exit-code", status=1).stderr
    edited = Tampered(job, tmp_path / "other")
    edited.manifest["micro_steps"] = 2
    assert "differ in micro_steps" in run("diff", job, edited.save(), "--exit-code", status=1).stderr


def test_stat_shows_the_tables_alone(model):
    shown = run("diff", model("gpt"), rewrite(model("gpt"), *OWNED), "--stat", "--batch", 8).stdout
    assert "at batch 8" in shown
    assert re.search(r"memory: optimizer .* -\d\d%", shown)
    assert "@@" not in shown


def test_a_filter_narrows_the_exit_code_and_looks_at_every_rank(model, tmp_path):
    job = rewrite(model("mlp"), "--mesh", "dp=2", "-p", "data-parallel")
    edited = Tampered(job, tmp_path / "edited")
    edited.set("scale", attributes={"bias": 0.5})
    edited.drop("all_reduce", ranks=[1])
    sides = job, edited.save()
    assert "fits the filters" in run("diff", *sides, "--type", "matmul_v2", "--exit-code").stderr
    assert "this is rank 1" in run("diff", *sides, "--type", "all_reduce", "--exit-code", status=1).stderr


def test_the_json_says_when_it_shows_one_rank_of_several(model):
    job = rewrite(model("mlp"), "--mesh", "dp=2", "-p", "data-parallel")
    assert "rank 0 of 2, the first that differs" in report("diff", model("mlp"), job)["notes"][0]
    assert report("diff", model("mlp"), job, "--rank", 1)["notes"] == []
    assert [report("diff", job, job)[key] for key in ("rank", "notes")] == [0, []]


def test_stat_holds_in_every_format_or_is_refused(model):
    sides = model("mlp"), rewrite(model("mlp"), "-p", "amp")
    brief, whole = report("diff", *sides, "--stat"), report("diff", *sides)
    assert "changes" not in brief
    assert brief["counts"][0]["inserted"] == sum(change["kind"] == "inserted" for change in whole["changes"])
    assert "@@" not in run("diff", *sides, "--stat", "--format", "markdown").stdout
    assert "Give only one" in refusal("diff", *sides, "--stat", "--full")
    assert "Give only one" in refusal("diff", *sides, "--stat", "--format", "html")
    assert "Give only one" in refusal("apply", sides[0], "--stat", "--diff")


def test_costs_of_a_side_from_standard_input(model):
    path = model("mlp") / "main.pdmodel"
    assert "at batch 8" in run("diff", "-", path, "--batch", 8, stdin=path.read_bytes()).stdout


@pytest.mark.parametrize(
    "command",
    [
        *(f"{words} --format {form}" for words in ("stats -", "show - --vars") for form in ("terminal", "json")),
        *(f"diff example:mlp - --batch 2 --format {form}" for form in ("terminal", "json", "markdown")),
        "apply - -p recompute",
    ],
)
def test_names_stay_text_in_every_command(command, tmp_path):
    run("apply", "example:mlp", "-o", tmp_path / "mlp.pbtxt")
    text = (tmp_path / "mlp.pbtxt").read_text()
    text = text.replace('"relu_grad"', r'"[/red]\033[31m_grad"').replace("fc1.weight", r"[/red]\033]0;x\007")
    shown = run(*command.split(), stdin=text).output
    assert "[/red]" in shown
    assert not re.search("[\x1b\x07]", shown)
