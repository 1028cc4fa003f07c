"""Which ops amp runs in half, and that the result trains. Loss scaling is in test_amp_scaling.py."""

import numpy as np
import pytest

from support import descs, half
from support.commands import SHARED, needs_shared, passes, refusal, rewrite, run
from support.compare import assert_trains_alike, serial_run
from support.models import precision
from support.precision import Written

O1, O2 = "amp:init_loss_scaling=256", "amp:init_loss_scaling=256,level=o2"
both_levels = pytest.mark.parametrize("amp", [O1, O2], ids=["o1", "o2"])


def trained(model, name, amp):
    job = rewrite(model(name), "-p", amp)
    assert_trains_alike(model(name), job, "float16")
    return Written(job)


@both_levels
@pytest.mark.parametrize(
    "name",
    [
        *("gpt", "llama", "transformer", "lstm", "gru", "derived_weight", "cond", "while_loop", "schedule"),
        *(precision.nested, precision.einsum, precision.norms),
    ],
)
def test_every_matmul_is_half_and_the_job_trains_alike(model, name, amp):
    written = trained(model, name, amp)
    assert written.heavy_dtypes() == {"float16"}
    assert bool(written.half_state()) == (amp == O2)


@pytest.mark.parametrize("level", ["o1", "o2"])
def test_bfloat16_needs_no_scale_and_no_gate(model, level):
    job = rewrite(model("gpt"), "-p", f"amp:dtype=bfloat16,level={level}")
    assert_trains_alike(model("gpt"), job, "bfloat16")
    assert Written(job).heavy_dtypes() == {"bfloat16"}
    assert not Written(job).of_type("check_finite_and_unscale", "conditional_block")


@both_levels
def test_batch_norm_takes_half_activations_and_keeps_fp32_statistics(model, amp):
    job = rewrite(model("convnet"), "-p", amp)
    assert_trains_alike(model("convnet"), job, "bfloat16")  # rounding flips a few relus, which costs a digit
    assert Written(job).dtypes_in("X", "batch_norm") == {"float16"}
    assert Written(job).dtypes_in("MeanOut", "batch_norm") == {"float32"}


@both_levels
def test_softmax_the_loss_and_the_update_stay_fp32(model, amp):
    written = Written(rewrite(model("gpt"), "-p", amp))
    assert written.dtypes_in("X", "softmax", "reduce_mean", "squared_l2_norm") == {"float32"}
    assert written.dtypes_in("Logits", "softmax_with_cross_entropy") == {"float32"}
    assert written.dtypes_in("Scale", "layer_norm") == written.dtypes_in("Grad", "adamw") == {"float32"}


@both_levels
def test_a_value_is_cast_once_for_all_its_readers(model, amp):
    sources = [source for source, _ in Written(rewrite(model("gpt"), "-p", amp)).casts()]
    assert len(sources) == len(set(sources)) > 0


def test_o2_keeps_exact_masters_and_rounds_the_parameters_from_them(model):
    job = rewrite(model("mlp"), "-p", O2)
    (rank,) = assert_trains_alike(model("mlp"), job, "float16").ranks  # which demands an equal start
    assert len(Written(job).half_state()) == 8
    for name in Written(job).half_state():
        master = rank[f"{name}.master"]
        np.testing.assert_allclose(rank[name], master, rtol=2**-10, atol=2**-24)
        assert not np.array_equal(rank[name], master)


def test_o2_rounds_a_frozen_parameter_once_and_gives_it_no_master(model):
    job = rewrite(model("finetune"), "-p", O2)
    cluster = assert_trains_alike(model("finetune"), job, "float16", ignore=["linear_0.w_0"])
    exact = serial_run(model("finetune")).start["linear_0.w_0"]
    np.testing.assert_allclose(cluster.state()["linear_0.w_0"], exact, rtol=2**-10)
    assert "linear_0.w_0" in Written(job).half_state()
    assert "linear_0.w_0.master" not in Written(job).dtypes


def test_o2_keeps_the_dtypes_of_feeds_and_of_the_loss(model):
    dtypes = trained(model, "line", O2).dtypes
    assert dtypes["x"] == dtypes["y"] == dtypes["mean_0.tmp_0"] == "float32"


def test_o2_leaves_the_views_of_an_rnn_buffer_alone(model):
    assert trained(model, precision.shared_rnn_weight, O2).half_state() == {"linear_0.w_0", "linear_0.b_0"}


@both_levels
def test_the_models_own_casts_follow_their_variables(model, amp):
    written = trained(model, precision.own_casts, amp)
    assert ("float16", "float64") in {(written.dtypes[a], written.dtypes[b]) for a, b in written.casts()}


@both_levels
@pytest.mark.parametrize(
    "name", [precision.mask_added, precision.mask_filled, precision.mask_chosen, precision.mask_stored]
)
def test_a_mask_too_large_for_float16_stays_fp32(model, name, amp):
    job = rewrite(model(name), "-p", amp)
    (rank,) = assert_trains_alike(model(name), job, "float16").ranks
    (softmax,) = Written(job).of_type("softmax")
    assert rank[descs.inputs(softmax)["X"][0]].min() == pytest.approx(-1e15)
    assert Written(job).heavy_dtypes() == {"float16"}


@both_levels
def test_a_square_written_as_a_product_stays_fp32(model, amp):
    trained(model, precision.large_activations, amp)


def test_a_gradient_of_norm_5000_is_squared_in_fp32(model):
    job = rewrite(model(precision.steep), "-p", "amp:level=o2,init_loss_scaling=1")
    (rank,) = assert_trains_alike(model(precision.steep), job, "float16").ranks
    assert 1000 < np.linalg.norm(rank["linear_0.w_0@GRAD.float16"]) < 10000


def test_new_names_avoid_those_of_every_block(model):
    written = trained(model, precision.taken_names, O2)
    names = [v.name for block in written.main.blocks for v in block.vars]
    assert names.count("x.float16") == 1
    assert written.dtypes["x.float16"] == "float32"
    assert written.half_state() >= {"loss_scaling", "loss_scaling.master"}


def test_the_custom_lists_move_an_op_and_its_gradient(model):
    written = trained(model, "gpt", f"{O1},custom_white_list=softmax,custom_black_list=gelu")
    assert written.dtypes_in("Out", "softmax", "softmax_grad") == {"float16"}
    assert written.dtypes_in("X", "gelu", "gelu_grad") == {"float32"}


def test_a_norm_on_the_white_list_keeps_fp32_statistics(model):
    written = trained(model, precision.norms, f"{O2},custom_white_list=group_norm+instance_norm")
    assert written.dtypes_in("X", "group_norm", "instance_norm") == {"float16"}


def test_the_ops_of_a_black_variable_stay_fp32(model):
    written = trained(model, "mlp", f"{O2},custom_black_varnames=linear_0.w*")
    assert "linear_0.w_0" not in written.half_state() | {source for source, _ in written.casts()}
    assert written.heavy_dtypes() == {"float16", "float32"}


@pytest.mark.parametrize(
    ("name", "specs", "message"),
    [
        ("mlp", ["amp:custom_white_list=gelu,custom_black_list=gelu"], "gelu is on both"),
        ("mlp", ["amp:custom_black_list=gleu"], "gleu"),
        ("mlp", ["amp:custom_black_varnames=nothing*"], "nothing*"),
        ("lstm", ["amp:custom_white_list=rnn"], "which slots of rnn"),
        ("mlp", ["amp:dtype=bfloat16,init_loss_scaling=8"], "has no effect"),
        ("mlp", ["amp:use_dynamic_loss_scaling=false,incr_ratio=3"], "has no effect"),
        ("mlp", ["amp:init_loss_scaling=0"], "positive"),
        ("mlp", ["amp:decr_ratio=1"], "between 0 and 1"),
        ("mlp", ["amp:dtype=bfloat16", "amp"], "already in mixed precision"),
        ("sparse_embedding", ["amp"], "sparse=False"),
    ],
)
def test_refusals_name_the_cause(model, name, specs, message):
    assert message in refusal("apply", model(name), *passes(*specs))


def test_o2_needs_a_startup(model, tmp_path):
    (tmp_path / "alone.pdmodel").write_bytes((model("mlp") / "main.pdmodel").read_bytes())
    assert "Give --startup" in refusal("apply", tmp_path / "alone.pdmodel", "-p", O2)


@needs_shared
@both_levels
def test_the_published_resnet_gets_through_with_dtypes_that_agree(amp, tmp_path):
    main, startup = (SHARED / f"public/train_resnet_momentum_nccl_{which}.desc" for which in ("main", "startup"))
    run("apply", main, "--startup", startup, "-p", amp, "-o", tmp_path / "job")
    written = Written(tmp_path / "job")
    half.emulated(written.main)
    assert written.heavy_dtypes() == {"float16"}
    assert written.dtypes_in("Grad", "momentum") == {"float32"}
