"""Every pass on a model with flash attention and the other fused ops."""

import functools
import json

import numpy as np
import paddle
import pytest
from paddle.base import core

from meshpass import MeshpassError
from meshpass.ir import DType, Mesh
from meshpass.ir.manifest import Manifest
from meshpass.proto import read_program
from meshpass.runtime import Trainer
from meshpass.runtime.seeds import Seeds
from support import feeds, scenes
from support.commands import passes, refusal, report, rewrite, run
from support.compare import TOLERANCES, distance, serial_run
from support.models import fused
from support.models.parts import linear, momentum

SPLIT = "--mesh", "mp=2", "-p", "tensor-parallel"
BFLOAT16 = "amp:level=o2,dtype=bfloat16"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return functools.cache(lambda **options: fused.fused(tmp_path_factory.mktemp("fused"), **options))


def main_of(job):
    return read_program(min(job.rglob("main.pdmodel")).read_bytes())


def of_type(job, op_type):
    return [op for op in main_of(job).ops if op.type == op_type]


def findings(job):
    return json.loads(run("check", job, "--format", "json").stdout)["findings"]


def dtypes_of_attention(job):
    main = main_of(job)
    ops = [op for op in main.ops if op.type.startswith("flash_attn")]
    assert {main.vars[op.output("softmax_lse") or op.input("softmax_lse")].dtype for op in ops} == {DType.FLOAT32}
    slots = "q", "k", "v", "attn_mask", "out", "out@GRAD"
    return {main.vars[name].dtype for op in ops for slot in slots for name in op.inputs.get(slot, ())}


@pytest.mark.parametrize(("specs", "precision"), [(["recompute"], "float32"), (["amp", "recompute"], "float16")])
def test_on_a_cpu_the_job_trains_as_the_plain_ops_do(llama, tmp_path, specs, precision):
    serial = serial_run(fused.plain(tmp_path))
    found = scenes.train(rewrite(llama(), *passes(*specs)), serial.batches)
    loss_tolerance, tolerance = TOLERANCES[precision]
    assert found["losses"] == pytest.approx(serial.losses, rel=loss_tolerance)
    for name, value in serial.end.items():
        assert distance(found["state"][name], value) <= tolerance * serial.yardsticks[name], name


def test_a_form_that_the_cpu_cannot_run_is_named(llama):
    serial = llama(mask=-1e4, causal=True)
    with pytest.raises(MeshpassError, match=r"flash_attn .* has both causal and attn_mask, .* Use a GPU"):
        Trainer(serial).step(feeds.batches(serial)[0])


def test_check_says_that_attention_needs_half_precision(llama):
    found = findings(llama())
    assert len(found) == 2
    assert all("has no float32 kernel on a GPU" in str(each) and "-p amp" in str(each) for each in found)


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        ("amp", DType.FLOAT16),
        ("amp:custom_black_list=fused_rotary_position_embedding", DType.FLOAT16),
        (BFLOAT16, DType.BFLOAT16),
    ],
)
def test_attention_runs_in_half_whatever_precedes_it(llama, spec, dtype):
    job = rewrite(llama(mask=-1e9), "-p", spec)
    assert dtypes_of_attention(job) == {dtype}
    assert findings(job) == []
    assert report("verify", llama(mask=-1e9), job)["ok"]


def test_amp_says_that_a_mask_may_become_infinite(llama):
    assert "may become infinite in float16" in run("apply", llama(mask=-1e9), "-p", "amp", "--diff").output
    assert "become infinite" not in run("apply", llama(mask=-1e4), "-p", "amp", "--diff").output


def test_attention_cannot_be_kept_in_float32(llama):
    assert "has no float32 kernel" in refusal("apply", llama(), "-p", "amp:custom_black_list=flash_attn", "--diff")


@pytest.mark.parametrize("spec", ["amp", BFLOAT16])
def test_the_models_own_casts_around_attention_stay(llama, spec):
    job = rewrite(llama(half="float16"), "-p", spec)
    assert dtypes_of_attention(job) == {DType.FLOAT16}
    assert findings(job) == []
    assert report("verify", llama(half="float16"), job)["ok"]


@pytest.mark.parametrize(("options", "runs"), [({}, 2), ({"dropout": 0.3}, 1)])
def test_attention_is_replayed_unless_it_draws(llama, options, runs):
    (gate,) = of_type(llama(**options), "swiglu")
    job = rewrite(llama(**options), "-p", f"recompute:checkpoints={gate.writes[0]}")
    assert len(of_type(job, "flash_attn")) == runs
    assert len(of_type(job, "fused_rotary_position_embedding")) == 2
    assert report("verify", llama(**options), job)["ok"]


@pytest.mark.parametrize("options", [{}, {"dropout": 0.3}, {"gate_with_up": False, "mask": -1e4, "shared": 4}], ids=str)
def test_heads_and_gates_are_split_with_no_gather_and_no_warning(llama, options):
    specs = passes("tensor-parallel", "recompute", "data-parallel", "gradient-merge:steps=2")
    serial, arguments = llama(**options), ("--mesh", "dp=2,mp=2", *specs)
    job = rewrite(serial, *arguments)
    main = main_of(job)
    assert main.vars[of_type(job, "flash_attn")[0].input("q")].shape[2] == 2
    assert main.vars[of_type(job, "swiglu")[0].output("out")].shape[2] == 12
    assert of_type(job, "all_gather") == []
    assert "warning" not in run("apply", serial, *arguments, "--diff").output
    assert {each["rule"] for each in findings(job)} == {"kernel"}
    assert report("verify", serial, job)["ok"]


@pytest.mark.parametrize("options", [{"shared": 1}, {"dropout": 0.3, "seed": True}], ids=str)
def test_attention_that_stays_whole_is_right(llama, options):
    job = rewrite(llama(**options), *SPLIT)
    assert main_of(job).vars[of_type(job, "flash_attn")[0].input("q")].shape[2] == 4
    assert {each["rule"] for each in findings(job)} == {"kernel"}
    assert report("verify", llama(**options), job)["ok"]


def test_ranks_cannot_share_the_dropout_of_whole_attention(llama):
    message = refusal("apply", llama(dropout=0.3), "--mesh", "mp=4", "-p", "tensor-parallel", "--diff")
    assert "flash_attn" in message
    assert "cannot agree on its dropout" in message


def test_each_step_draws_a_mask_and_evaluation_draws_none(llama):
    trainer, batch = Trainer(llama(dropout=0.3)), feeds.batches(llama())[0]
    trainer.set_learning_rate(0.0)
    assert trainer.step(batch) != trainer.step(batch)
    np.testing.assert_allclose(trainer.evaluate(batch), Trainer(llama()).step(batch), 1e-6)


def test_the_shards_of_the_heads_are_seeded_apart(llama):
    def first_draw(job, rank):
        generator = core.default_cpu_generator()
        seeds = Seeds(main_of(job), Manifest(mesh=Mesh(("mp",), (2,))), rank)
        with seeds.at(0, core.Scope(), [generator]):
            return generator.random()

    dropping, steady = rewrite(llama(dropout=0.3), *SPLIT), rewrite(llama(), *SPLIT)
    assert first_draw(dropping, 0) != first_draw(dropping, 1)
    assert first_draw(steady, 0) == first_draw(steady, 1)


def normed_by_hand():
    """For a batch of one, as large models are traced. amp gives the product a cast of one of its operands."""
    x = linear(paddle.static.data("x", [1, 6, 8]), 8)
    normed = x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
    return linear(normed, 8).square().mean(), momentum()


def test_casts_of_a_batch_of_one_get_no_warning(model):
    arguments = "--mesh", "dp=2", *passes(BFLOAT16, "data-parallel"), "--diff"
    assert "warning" not in run("apply", model(normed_by_hand), *arguments).output
