import re
from collections import Counter
from pathlib import Path

import paddle
import pytest

import meshpass
from support import descs
from support.commands import refusal, report, rewrite, run

PARALLEL = "--mesh", "dp=2", "-p", "data-parallel:bucket_mb=0"


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return Path()


def test_version():
    assert run("--version").stdout == f"meshpass {meshpass.__version__}\n"


def test_without_an_output_apply_shows_the_diff_and_writes_nothing(model, here):
    result = run("apply", model("line"), *PARALLEL)
    assert "+ linear_0.w_0@GRAD = all_reduce(" in result.stdout
    assert "no job was written" in result.stderr
    assert not any(here.iterdir())


def test_with_an_output_apply_shows_the_diff_only_on_request(model, here):
    summary = run("apply", model("line"), *PARALLEL, "-o", "quiet").stdout
    assert "2 all_reduce" in summary
    assert "all_reduce(" not in summary
    loud = run("apply", model("line"), *PARALLEL, "-o", "loud", "--diff").stdout
    assert loud == run("apply", model("line"), *PARALLEL).stdout


def test_diff_finds_in_the_files_what_apply_reported(model):
    job = rewrite(model("line"), *PARALLEL)
    changes = report("diff", model("line"), job, "--rank", 1)["changes"]
    assert changes == report("apply", model("line"), *PARALLEL)["changes"]
    assert Counter(change["type"] for change in changes) == {"all_reduce": 2, "scale": 2, "nop": 1, "broadcast": 1}
    assert "no differences" in run("diff", job, job).stderr


def test_show_prints_every_op_and_no_call_stack(model):
    shown = run("show", model("cond")).stdout
    for op_type, count in Counter(op.type for op in descs.every_op(descs.load(model("cond") / "main.pdmodel"))).items():
        assert shown.count(f" = {op_type}(") >= count, op_type
    assert ".py" not in shown
    assert "all_reduce(" in run("show", rewrite(model("line"), *PARALLEL), "--rank", 1).stdout


def test_passes_lists_and_explains():
    assert {"data-parallel", "gradient-merge"} <= {entry["name"] for entry in report("passes")["passes"]}
    assert "bucket_mb=32" in run("passes", "data-parallel").stdout
    assert "Did you mean gradient-merge?" in refusal("passes", "gradient-marge")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.pdmodel", "no such file"),
        ("example:gtp", "There are: gpt"),
        (".", "holds no program"),
        ("example:mlp --startup absent", "cannot read absent"),
        ("example:mlp --recipe absent.toml", "cannot read absent.toml"),
        ("example:mlp -p data_paralel", "Did you mean data-parallel?"),
        ("example:mlp -p gradient-merge:stpes=2", "Did you mean steps?"),
        ("example:mlp -p data-parallel", "--mesh dp="),
        ("example:mlp -p data-parallel --mesh 4", "AXIS=SIZE"),
        ("example:mlp -p data-parallel --mesh dp=0", "at least 1"),
        ("example:mlp -p data-parallel --mesh dp=2,dp=2", "twice"),
        ("example:mlp -p data-parallel --mesh dp=99999999", "limit"),
        ("example:mlp -p data-parallel --mesh dp=2,mp=2", "no pass uses the mesh axis mp"),
        ("example:mlp -p data-parallel --mesh dp=2 --rank 2", "no rank 2"),
        ("example:mlp -p data-parallel --mesh dp=2 --shard w=-,dp", "uses --shard"),
        ("example:mlp -p gradient-merge:steps=2 --mesh dp=2", "no pass uses the mesh axis dp"),
        ("example:mlp --mesh dp=2", "no pass uses the mesh"),
    ],
)
def test_bad_arguments_give_one_line_and_write_nothing(here, arguments, message):
    assert message in refusal("apply", *arguments.split(), "-o", "out/job")
    assert not any(here.iterdir())


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[: len(data) // 2], lambda _: b"\x89PNG\r\n\x1a\n" * 9, lambda _: b'{"a": 1}'],
    ids=["empty", "cut off", "an image", "json"],
)
def test_a_bad_file_is_named_by_every_command(model, here, tmp_path, damage):
    bad = tmp_path / "bad.pdmodel"
    bad.write_bytes(damage((model("line") / "main.pdmodel").read_bytes()))
    for command in (["apply", bad, "-o", "job"], ["show", bad], ["diff", model("line"), bad]):
        assert "bad.pdmodel" in refusal(*command)
    assert not any(here.iterdir())


@pytest.mark.parametrize("arguments", [PARALLEL, ("-p", "gradient-merge:steps=2")], ids=lambda words: words[-1])
def test_a_training_pass_refuses_an_inference_program(model, arguments):
    def inference():
        paddle.nn.Linear(4, 4)(paddle.static.data("x", [-1, 4], "float32"))

    assert "Give the training program" in refusal("apply", model(inference), *arguments)


@pytest.mark.parametrize(
    "arguments", ["apply", "aply x", "apply example:mlp --target old", "apply example:mlp --force"]
)
def test_bad_usage_exits_with_2(arguments):
    result = run(*arguments.split(), status=2)
    assert result.stdout == ""
    assert "error" in result.stderr.lower()


def test_a_message_cannot_carry_an_escape_code_to_the_terminal():
    assert "\x07" not in refusal("show", "\x1b]0;title\x07")


def test_timing_has_a_line_for_each_pass_and_stage(here):
    result = run("apply", "example:mlp", "-p", "amp", "-p", "recompute", "-o", "job", "--timing")
    stages = re.findall(r"(?m)^timing: +\d+\.\d{3} s  (.*)$", result.stderr)
    assert stages == ["reading", "amp", "recompute", "lowering", "measuring", "writing", "comparing"]
