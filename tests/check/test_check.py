"""`meshpass check` on sound programs and on single broken ones. Faults in jobs are in verify/test_mutations.py."""

import json
import shutil

import pytest

from support import descs, models
from support.commands import ROOT, SHARED, needs_shared, passes, refusal, report, rewrite, run
from support.descs import Kind
from support.tamper import Tampered

PUBLIC = sorted(path for path in SHARED.glob("public/*") if path.suffix not in (".tsv", ".json"))


def findings(*arguments, status=1):
    return json.loads(run("check", *arguments, "--format", "json", status=status).stdout)["findings"]


@pytest.fixture
def mlp(model, tmp_path):
    return Tampered(model("mlp"), tmp_path / "mlp")


@pytest.fixture
def split(model, tmp_path):
    return Tampered(rewrite(model("gpt"), "--mesh", "mp=2", "-p", "tensor-parallel"), tmp_path / "job")


@pytest.mark.parametrize("name", models.ZOO)
def test_what_paddle_saves_is_sound(model, name):
    assert findings(model(name), status=0) == []


@needs_shared
@pytest.mark.parametrize("path", PUBLIC, ids=lambda path: path.name)
def test_published_programs_are_sound(path):
    startup = path.with_name(path.name.replace("_main", "_startup"))
    assert findings(path, *["--startup", startup] * (startup != path and startup.exists()), status=0) == []


@pytest.mark.parametrize("name", ["schedule", "cond", "while_loop", "lstm", "convnet", "finetune", "transformer"])
@pytest.mark.parametrize("target", ["current", "legacy"])
def test_jobs_are_sound(model, name, target):
    pipeline = passes("amp", "sharding:stage=2,degree=2", "gradient-merge:steps=2")
    assert findings(rewrite(model(name), "--mesh", "dp=4", "--target", target, *pipeline), status=0) == []


def test_a_finding_names_the_rank_the_op_and_the_source_line(tmp_path):
    mlp = Tampered(ROOT / "examples/programs/mlp", tmp_path / "mlp")
    (op,) = mlp.ops("matmul_v2")
    (weight,) = descs.inputs(op)["Y"]
    descs.tensor_of(mlp.variables(weight)[0]).dims[0] += 1
    first = findings(mlp.save())[0]
    assert (first["rule"], first["ranks"], first["program"]) == ("shape", [0], "main")
    assert f"Y={weight}" in first["op"]
    assert "export.py:" in first["source"]
    shown = run("check", mlp.folder, status=1).stdout
    assert "error [shape] rank 0, main: matmul_v2 has inputs that do not fit" in shown
    assert first["source"] in shown


def test_an_undeclared_variable_is_reported_once(mlp):
    (op,) = mlp.ops("matmul_v2")
    (block,) = next(mlp.each()).blocks
    block.vars.remove(*mlp.variables(descs.outputs(op)["Out"][0]))
    (finding,) = findings(mlp.save())
    assert finding["message"].endswith("which is not declared")


def test_a_value_that_nothing_writes(mlp):
    mlp.drop("matmul_v2")
    (finding,) = findings(mlp.save())
    assert finding["message"].endswith("which nothing has written at all")


@pytest.mark.parametrize("dtype", [Kind.FP16, Kind.FP64])
def test_mixed_dtypes(mlp, dtype):
    descs.tensor_of(mlp.variables("x")[0]).data_type = dtype
    assert f"mixes dtypes: x is {descs.DTYPE_NAMES[dtype]}" in findings(mlp.save())[0]["message"]


def test_a_norm_scale_in_half(model, tmp_path):
    job = Tampered(rewrite(model("gpt"), "-p", "amp:level=o2"), tmp_path / "job")
    (scale,) = descs.inputs(job.ops("layer_norm")[0])["Scale"]
    descs.tensor_of(job.variables(scale)[0]).data_type = Kind.FP16
    assert any("needs Scale in float32" in finding["message"] for finding in findings(job.save()))


def test_state_that_startup_lacks_or_makes_otherwise(mlp):
    mlp.drop("fill_constant", program="startup", which=-1)
    descs.tensor_of(mlp.variables("learning_rate_0", program="startup")[0]).data_type = Kind.INT32
    messages = sorted(finding["message"].partition(", ")[2] for finding in findings(mlp.save()))
    assert messages == ["but startup makes int32 []", "which startup does not initialise"]


def test_without_a_startup_it_says_what_it_left_out(model):
    assert "initialisers were not checked" in report("check", model("mlp") / "main.pdmodel")["notes"][0]


def test_unknown_ops_are_listed_and_pass(mlp):
    mlp.ops("matmul_v2")[0].type = "my_matmul"
    assert report("check", mlp.save())["unknown_ops"] == ["my_matmul"]


@pytest.mark.parametrize(
    ("numbers", "words"),
    [([0], "does not fit"), ([0, 0], "uses the axis mp twice"), ([-1, 3], "does not fit"), ([0, -1], "laid out as")],
)
def test_mappings_against_the_layout_rules(split, numbers, words):
    (weight,) = descs.inputs(split.ops("matmul_v2", ranks=[0])[0])["Y"]
    for variable in split.variables(weight, ranks=[1]):
        next(attr for attr in variable.attrs if attr.name == "meshpass.dims_mapping").ints[:] = numbers
    found = findings(split.save())
    assert any(words in finding["message"] for finding in found)
    assert {rank for finding in found for rank in finding["ranks"]} == {1}


def test_an_annotation_that_needs_resharding_is_a_warning(model):
    weight = descs.inputs(next(op for op in descs.every_op(descs.load(model("mlp") / "main.pdmodel"))))["Y"][0]
    shards = "--shard", f"{weight}=mp,-", "--shard", "x=-,-"
    found = findings(rewrite(model("mlp"), "--mesh", "mp=2", *shards, "-p", "annotate"), status=0)
    assert {finding["severity"] for finding in found} == {"warning"}


def test_a_job_that_lacks_a_rank_is_not_passed(split):
    shutil.rmtree(split.folder / "rank1")
    assert "no folder rank1" in refusal("check", split.folder)
    assert "not compared" in report("check", split.folder, "--rank", 0)["notes"][0]


def test_one_ranks_file_shows_a_doubled_reduction_and_warns_of_a_missing_one(model, tmp_path):
    job = Tampered(rewrite(model("mlp"), "--mesh", "dp=2", "-p", "data-parallel:bucket_mb=0"), tmp_path / "job")
    job.double("all_reduce")
    job.drop("all_reduce", which=-1)
    found = findings(job.save() / "rank0")
    assert [(finding["severity"], finding["rule"]) for finding in found] == [
        ("error", "gradient"),
        ("warning", "gradient"),
    ]


def test_a_skipped_parameter_need_not_be_summed(model):
    job = rewrite(model("mlp"), "--mesh", "dp=2", "-p", "data-parallel:skip=linear_0.*")
    assert findings(job, status=0) == []
