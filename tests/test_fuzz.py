"""Damaged input gives success or a clean refusal. `FUZZ=FIRST,COUNT` picks other seeds."""

import os
import random
import shutil

import pytest

from meshpass.errors import MeshpassError
from meshpass.proto import read_program, write_text
from meshpass.registry import BUILT_IN
from support import descs
from support.commands import contents, invoke, passes, refusal, rewrite, run
from support.inference import saved
from support.mutations import damaged_bytes, damaged_json, damaged_pir, damaged_program, drawn_spec
from support.pir import SAMPLES

FIRST, COUNT = map(int, os.environ.get("FUZZ", "0,84").split(","))
TRAINING = {
    "strip-callstacks": passes("strip-callstacks"),
    "dead-code": passes("dead-code"),
    "annotate": ["--mesh", "mp=2", *passes("annotate"), "--shard", "*0.w_0=-,mp"],
    "tensor-parallel": ["--mesh", "mp=2", *passes("tensor-parallel"), "--shard", "*0.w_0=-,mp"],
    "amp": passes("amp"),
    "master-grad": passes("amp:level=o2", "master-grad"),
    "recompute": passes("recompute"),
    "data-parallel": ["--mesh", "dp=2", *passes("data-parallel")],
    "sharding": ["--mesh", "dp=2", *passes("sharding:stage=3")],
    "gradient-merge": passes("gradient-merge:steps=2"),
    "pipeline": ["--mesh", "pp=2", *passes("pipeline:micro_batches=2")],
}
INFERENCE = {
    "strip-callstacks": passes("strip-callstacks"),
    "cut": passes("cut:outputs=linear_*.tmp_1"),
    "set-shape": passes("set-shape:shape=2+8"),
    "dead-code": passes("dead-code"),
    "fold": passes("fold"),
    "amp": passes("amp:level=o2"),
}
TRAINING |= {name: passes(name) for name in BUILT_IN if name not in TRAINING | INFERENCE}
PARALLEL = "--mesh", "dp=2", *passes("amp", "sharding:stage=2", "gradient-merge:steps=2")
FORMATS = "terminal", "json", "markdown", "html"


def damage(rng, path):
    data, draw = path.read_bytes(), rng.random()
    if path.suffix == ".json" and draw < 0.9:
        data = damaged_json(rng, data)
    elif path.suffix == ".pdmodel" and draw < 0.85:
        data = damaged_program(rng, data)
    else:
        data = damaged_bytes(rng, write_text(read_program(data)) if path.suffix == ".pdmodel" and draw > 0.95 else data)
    path.write_bytes(data)


def looks(rng, intact, damaged):
    yield "show", damaged, "--vars", "--format", rng.choice(FORMATS[:2])
    yield "stats", damaged
    yield "check", damaged
    yield "diff", intact, damaged, "--format", rng.choice(FORMATS)


def training_program(rng, model, folder):
    intact = model(rng.choice(["line", "mlp", "mlp", "cond"]))
    damage(rng, shutil.copytree(intact, folder) / rng.choices(["main.pdmodel", "startup.pdmodel"], [4, 1])[0])
    yield from looks(rng, intact, folder)
    yield "verify", folder, folder, "--updates", 2
    yield from (("apply", folder, *arguments) for arguments in TRAINING.values())


def inference_model(rng, model, folder):
    intact = saved(rng.choice(["loop", "masked"]))
    path = shutil.copytree(intact.parent, folder) / intact.name
    damage(rng, path.with_suffix(rng.choices([".pdmodel", ".pdiparams"], [3, 1])[0]))
    yield from looks(rng, intact, path)
    yield "verify", intact, path
    yield from (("apply", path, *arguments) for arguments in INFERENCE.values())


def job(rng, model, folder):
    serial = model("mlp")
    intact = rewrite(
        serial, *rng.choice([PARALLEL, TRAINING["tensor-parallel"], passes("amp", "gradient-merge:steps=2")])
    )
    programs = sorted(shutil.copytree(intact, folder).rglob("*.pdmodel"))
    damage(rng, rng.choice([folder / "meshpass.json", rng.choice(programs)]))
    yield from looks(rng, intact, folder)
    yield "verify", serial, folder, "--updates", 2
    yield "apply", folder, *TRAINING["data-parallel"]


def pass_specs(rng, model, folder):
    for path in (model("mlp") / "main.pdmodel", saved("loop")) * 4:
        spec = drawn_spec(rng, list(read_program(path.read_bytes()).vars))
        mesh = {"data-parallel": "dp=2", "sharding": "dp=4", "tensor-parallel": "mp=2"}.get(spec.partition(":")[0])
        yield "apply", path, "-p", spec, *(["--mesh", mesh] if mesh else [])


def json_program(rng, folder):
    intact = SAMPLES / rng.choice(["training", "training", "inference"])
    path = rng.choice(sorted(shutil.copytree(intact, folder).glob("*.json")))
    path.write_bytes(damaged_pir(rng, path.read_bytes()))
    yield from looks(rng, intact, folder)
    table = TRAINING if intact.name == "training" else INFERENCE
    yield from (("apply", folder, *arguments) for arguments in rng.sample([*table.values()], 3))


def commands(seed, model, folder):
    kinds = training_program, inference_model, job, training_program, inference_model, job, pass_specs
    return kinds[seed % len(kinds)](random.Random(seed), model, folder / "in")


def demand_clean(command, folder):
    out = folder / "out"
    result = invoke(*command, *(["-o", out] if command[0] == "apply" else []))
    assert result.exit_code in (0, 1, 2), command
    assert "\x1b" not in result.output, command
    if result.exit_code == 2 and not result.stdout.startswith("cannot tell"):
        assert (result.stdout, result.stderr[:7]) == ("", "error: "), command
        assert not out.exists(), command
    elif command[0] == "apply":
        for data in contents(out, "*.pdmodel").values():
            read_program(data)
        shutil.rmtree(out)
    assert not list(folder.glob(".meshpass-*")), command
    return result.exit_code


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_damage_gives_success_or_a_clean_refusal(model, tmp_path, seed):
    for command in commands(seed, model, tmp_path):
        demand_clean(command, tmp_path)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT // 4))
def test_damaged_json_gives_success_or_a_clean_refusal(tmp_path, seed):
    for command in json_program(random.Random(seed), tmp_path / "in"):
        demand_clean(command, tmp_path)


@pytest.mark.parametrize("name", ["training/main.json", "training/startup.json", "inference/model.json"])
def test_damaged_json_is_read_or_refused(name):
    """Reading alone is quick, so it gets more tries."""
    data, refused = (SAMPLES / name).read_bytes(), 0
    for seed in range(FIRST, FIRST + COUNT):
        try:
            read_program(damaged_pir(random.Random(seed), data))
        except MeshpassError:
            refused += 1
    assert 0 < refused < COUNT or COUNT < 20


def without(entries, unwanted):
    entries.remove(next(filter(unwanted, entries)))


@pytest.mark.parametrize(
    ("earlier", "harm", "message"),
    [
        (
            [],
            lambda top: without(top.vars, lambda var: var.name == "mean_0.tmp_0@GRAD"),
            "@GRAD, which is not declared",
        ),
        ([], lambda top: without(top.ops[-1].inputs, lambda slot: slot.parameter == "Grad"), "0 variables in its slot"),
        (passes("amp"), lambda top: without(top.vars, lambda var: var.name == "gradients_finite"), "the condition of"),
    ],
)
def test_what_longer_runs_found(model, tmp_path, earlier, harm, message):
    main = shutil.copytree(rewrite(model("mlp"), *earlier), tmp_path / "in") / "main.pdmodel"
    program = descs.load(main)
    harm(program.blocks[0])
    main.write_bytes(program.SerializeToString())
    assert message in refusal("apply", main.parent, "-p", "amp")


def test_a_number_too_large_for_paddle_is_refused(model):
    assert "must be a number" in refusal("apply", model("mlp"), "--mesh", "dp=2", "-p", "sharding:bucket_mb=1e308")
    run("apply", model("mlp"), "-p", f"amp:init_loss_scaling={2**32}")


def test_every_pass_is_tried_with_arguments_that_work_on_intact_files(model, tmp_path):
    for program, table in ((model("mlp"), TRAINING), (saved("loop"), INFERENCE)):
        for arguments in table.values():
            assert demand_clean(("apply", program, *arguments), tmp_path) == 0, arguments
