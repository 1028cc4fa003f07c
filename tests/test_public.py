"""What is public is kept for good. Add to these lists, and never take from them."""

import inspect
import re

import pytest

import meshpass
from meshpass import runtime
from meshpass.cli.main import cli
from meshpass.passes.options import options_of
from meshpass.registry import pass_class
from support.commands import ROOT, report, rewrite

FUNCTIONS = {
    "load": "(program, *, startup=None)",
    "apply": "(job, passes, *, mesh=None, shard=())",
    "save": "(job, out, *, force=False, rank=None, target='current')",
    "diff": "(before, after, *, rank=0)",
    "make_op": "(op_type, inputs, outputs, role, **attrs)",
    "option": "(default, help, *, alias=None, least=None)",
    "Edit": "(job, pass_name)",
}
RUNTIME = {
    "Trainer": "(job, *, timeout=1800)",
    "export": "(main, startup, folder, *, force=False)",
    "export_layer": "(layer, inputs, optimizer, folder, force=False)",
}
TRAINER = {
    "update": "(feed)",
    "evaluate": "(feed, fetch=None)",
    "step": "(feed)",
    "run": "(feed, fetch)",
    "set_learning_rate": "(rate)",
    "state": "()",
    "state_dict": "()",
    "set_state": "(state)",
    "save": "(path, *, sharded=False)",
    "load": "(path)",
}
# What a pass may use. A method may have further parameters, which are optional and private.
MEMBERS = {
    "job": "main startup notes",
    "program": "ops vars",
    "op": "type role attr(name,default) inputs outputs input(slot) output(slot) reads writes with_attrs(values) "
    "renamed(inputs,outputs)",
    "var": "name shape dtype persistable",
    "edit": "main startup state(hint,like,value,reason) note(text)",
    "part": "before(anchor,ops,reason) after(anchor,ops,reason) append(ops,reason) change(op,new,reason) "
    "remove(op,reason) temporary(hint,like)",
}
FLAGS = {
    "apply": "--startup --mesh --shard -p --pass --recipe -o --out --force --rank --target --diff --full "
    "--stat --report --batch --max-memory --verify --check --timing --format --cluster --strict",
    "plan": "--startup --cluster --global-batch --precision --headroom --mesh --batch --sharding --accumulate "
    "--recompute --vocab --sequence -o --out --force --format",
    "diff": "--rank --full --stat --pass --type --role --var --batch --exit-code --format --cluster",
    "show": "--startup --rank --vars --format",
    "stats": "--batch --max-memory --rank --format --cluster",
    "check": "--startup --rank --format",
    "verify": "--startup --feeds --updates --batch --seed --format --launch --timeout",
    "passes": "--format",
}
OPTIONS = {
    "strip-callstacks": "",
    "cut": "outputs inputs before rename test_mode weights",
    "set-shape": "feed shape",
    "dead-code": "keep",
    "annotate": "",
    "tensor-parallel": "search vocab sequence",
    "fold": "",
    "pipeline": "micro_batches cuts",
    "amp": "dtype level custom_white_list custom_black_list custom_black_varnames defer_grad_cast "
    "init_loss_scaling use_dynamic_loss_scaling incr_every_n_steps decr_every_n_nan_or_inf "
    "incr_ratio decr_ratio stop_update calibrate",
    "master-grad": "",
    "recompute": "checkpoints no_recompute_segments budget batch",
    "data-parallel": "bucket_mb rings skip",
    "sharding": "stage degree bucket_mb accumulate",
    "gradient-merge": "steps k_steps avg",
}
JSON_KEYS = {
    "apply": "changes variables counts rank costs notes warnings",
    "diff": "changes variables counts rank notes warnings",
    "stats": "batch mesh micro_steps ops ops_by_type ops_by_role parameters flops peak_bytes ranks uncosted "
    "startup_peak_bytes unknown_sizes",
    "check": "ok findings unknown_ops notes warnings",
    "verify": "ok updates errors mismatch notes verdict summary reason warnings",
}


def signature(function):
    """Without annotations, and without `self`."""
    given = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in given if each.name != "self"]))


def test_the_names_and_their_signatures():
    assert set(meshpass.__all__) == {*FUNCTIONS, "Job", "MeshpassError", "Pass", "__version__"}
    assert {name: signature(getattr(meshpass, name)) for name in FUNCTIONS} == FUNCTIONS
    assert dir(meshpass) == sorted(meshpass.__all__)
    assert [name for name in meshpass.__all__ if not hasattr(meshpass, name)] == []
    assert meshpass.Pass.__abstractmethods__ == {"run"}
    assert signature(meshpass.Pass.run) == "(job)"


def test_the_runtime():
    assert {name: signature(getattr(runtime, name)) for name in runtime.__all__} == RUNTIME
    trainer = runtime.Trainer("example:mlp")
    public = {name for name in dir(trainer) if not name.startswith("_")}
    assert public == {*TRAINER, "rank", "replica", "replicas", "micro_steps", "updates"}
    assert {name: signature(getattr(trainer, name)) for name in TRAINER} == TRAINER


def test_what_a_pass_may_use_is_there_and_in_the_manual():
    job = meshpass.load("example:mlp")
    edit, program = meshpass.Edit(job, "mine"), job.main
    owners = {"job": job, "program": program, "op": program.ops[0], "var": program.vars["features"]}
    owners |= {"edit": edit, "part": edit.main}
    manual = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    for owner, members in MEMBERS.items():
        for name, *promised in (re.findall(r"\w+", member) for member in members.split()):
            found = getattr(owners[owner], name)
            assert f".{name}" + (f"({', '.join(promised)})`" if promised else "`") in manual
            if promised:
                parameters = list(inspect.signature(found).parameters.values())
                assert [each.name for each in parameters[: len(promised)]] == promised
                extra = parameters[len(promised) :]
                assert all(each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in extra)


def test_the_manual_gives_the_true_signatures():
    manual = (ROOT / "docs/python.md").read_text(encoding="utf-8").replace('"', "'")
    assert [name for name, given in FUNCTIONS.items() if f"`{name}{given}`" not in manual] == []


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    assert {flag for each in cli.commands[command].params for flag in each.opts} >= {*FLAGS[command].split()}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_pass_keeps_its_options(name):
    known = {word for each in options_of(pass_class(name)) for word in (each.name, each.alias)}
    assert known >= {*OPTIONS[name].split()}


@pytest.mark.parametrize("command", JSON_KEYS)
def test_a_report_keeps_its_keys(command):
    programs = ["example:mlp", rewrite("example:mlp", "-p", "gradient-merge:steps=2")]
    given = programs if command in ("diff", "verify") else programs[:1]
    assert report(command, *given).keys() >= {*JSON_KEYS[command].split()}
