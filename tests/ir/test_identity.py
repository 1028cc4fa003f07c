"""Nothing reads meaning from the name that a pass gives a variable."""

from itertools import count

import pytest

from meshpass.files.load import Stored
from meshpass.ir.edit import Names
from meshpass.ir.variable import Identity
from support import descs, models
from support.commands import invoke, report, rewrite, run
from support.drawn import draw_model, draw_pipeline

CASES = [
    ("mlp", "-p gradient-merge:steps=2"),
    (
        "gpt",
        "--mesh dp=2 -p amp:level=o2,init_loss_scaling=256 -p master-grad -p sharding:stage=3"
        " -p gradient-merge:steps=2",
    ),
    (
        "gpt_dropout",
        "--mesh dp=2,mp=2 -p tensor-parallel -p amp:init_loss_scaling=256 -p recompute -p sharding:stage=2",
    ),
    ("convnet", "--mesh dp=2 -p recompute -p data-parallel"),
]


def assert_same_with_opaque_names(serial, arguments, folder, monkeypatch):
    named, numbers = rewrite(serial, *arguments), count()
    monkeypatch.setattr(Names, "fresh", lambda self, hint: f"v{next(numbers)}")
    run("apply", serial, *arguments, "-o", folder)
    assert next(numbers) > 0
    assert report("check", folder)["findings"] == []
    assert report("verify", serial, folder, "--updates", 2)["ok"]
    assert report("stats", folder, "--batch", 8) == report("stats", named, "--batch", 8)


@pytest.mark.parametrize(("name", "arguments"), CASES)
def test_a_job_with_opaque_names_passes_and_costs_the_same(model, name, arguments, tmp_path, monkeypatch):
    assert_same_with_opaque_names(model(name), arguments.split(), tmp_path / "job", monkeypatch)


@pytest.mark.parametrize("seed", range(12))
def test_so_does_a_drawn_job(seed, tmp_path, monkeypatch):
    serial = models.export(draw_model(seed), tmp_path / "serial")
    arguments, _ = draw_pipeline(seed, serial)
    if order := invoke("apply", serial, *arguments, "--stat").stderr.partition("This order works: ")[2]:
        arguments[arguments.index("-p") :] = order.split()
    if (result := invoke("apply", serial, *arguments, "--stat", "--strict")).exit_code:
        pytest.skip(f"the job is refused or warned of, whatever its names: {result.stderr}")
    assert_same_with_opaque_names(serial, arguments, tmp_path / "job", monkeypatch)


def test_what_passes_add_says_what_it_stands_for(model):
    job = rewrite(model("line"), "-p", "amp:level=o2", "-p", "gradient-merge:steps=2")
    variables = Stored(str(job)).programs(0)["main"].declared()
    serial = Stored(str(model("line"))).programs(0)["main"].vars
    assert serial["linear_0.w_0@GRAD"].identity == Identity("linear_0.w_0@GRAD", "linear_0.w_0", True)
    assert variables["linear_0.w_0@GRAD.merged"].identity == Identity("linear_0.w_0@GRAD", "linear_0.w_0")
    assert variables["linear_0.w_0.master"].identity == Identity("linear_0.w_0")
    assert variables["scaled_loss"].identity == variables["loss_scaling"].identity == Identity()


def test_a_partial_sum_says_so_in_the_file(model):
    main = descs.load(rewrite(model("gpt"), "--mesh", "mp=2", "-p", "tensor-parallel") / "rank0/main.pdmodel")
    partial = {var.name for var in main.blocks[0].vars if any(a.name == "meshpass.partial_axes" for a in var.attrs)}
    reduced = {descs.inputs(op)["x"][0] for op in descs.every_op(main) if op.type == "all_reduce"}
    assert reduced < partial
    readers = {op.type for op in descs.every_op(main) if partial & {*sum(descs.inputs(op).values(), [])}}  # noqa: RUF017
    assert readers <= {"all_reduce", "sum", "stack"}
