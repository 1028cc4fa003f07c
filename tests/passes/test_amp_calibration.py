"""`amp:calibrate`, and the sizes and indices that stay fp32 without it."""

import shutil

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional

from support import inference
from support.commands import invoke, refusal, run
from support.served import save

ROWS = {"x": [-1, 8]}
X = np.random.default_rng(0).normal(size=(16, 8)).astype("float32")


def stack(between):
    def forward(x):
        first, second, third = (nn.Linear(8, 8) for _ in range(3))
        return third(between(second, paddle.tanh(first(x))))

    return forward


def times(factor):
    return lambda weight: weight * factor


# Each has its changed weights, and the start of the line that says why an op stays fp32.
SPOILED = {
    "overflow": (
        stack(lambda layer, h: functional.relu(layer(h * 300))),
        {"linear_1.w_0": times(1e3), "linear_2.w_0": times(1e-3)},
        "matmul_v2 (writes linear_4.tmp_0) stays float32: its result reaches",
    ),
    "underflow": (
        stack(lambda layer, h: layer(h * 1e-4) * 1e4),
        {"linear_1.w_0": times(1e-3), "linear_2.w_0": times(1e3)},
        "matmul_v2 (writes linear_4.tmp_0) stays float32: in float16 it is off by",
    ),
    "cancellation": (
        stack(lambda layer, h: functional.layer_norm(layer(h).reshape([-1, 2, 4]), [4]).reshape([-1, 8])),
        {"linear_1.b_0": lambda bias: bias + 2000},
        "elementwise_add (writes linear_4.tmp_1) stays float32: with its result in float16, layer_norm",
    ),
}


def error_in_paddle(original, rewritten, feed):
    (expected,), (found,) = (inference.serve(path, feed).values() for path in (original, rewritten))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture
def samples(tmp_path):
    np.savez(tmp_path / "samples.npz", x=X)
    return tmp_path / "samples.npz"


@pytest.mark.parametrize("level", ["o1", "o2"])
@pytest.mark.parametrize("name", SPOILED)
def test_what_half_would_spoil_stays_float32(tmp_path, samples, name, level):
    forward, change, reason = SPOILED[name]
    model, plain, measured = save(tmp_path / "a", forward, ROWS, change), tmp_path / "b.pdmodel", tmp_path / "c.pdmodel"
    run("apply", model, "-p", f"amp:level={level}", "-o", plain)
    result = run("apply", model, "-p", f"amp:level={level},calibrate={samples}", "-o", measured, "--full")
    assert reason in result.stderr
    assert reason.partition("stays float32")[2] in result.stdout
    assert "linear_3.tmp_0 = matmul_v2(X=x -> x.float16" in result.stdout
    assert not error_in_paddle(model, plain, {"x": X}) < 0.1
    assert error_in_paddle(model, measured, {"x": X}) < 0.01
    run("verify", model, measured, "--feeds", samples)
    mismatch = run("verify", model, plain, "--feeds", samples, status=1).stdout
    assert (f"it {name}s float16" in mismatch) == (name != "cancellation")


@pytest.mark.parametrize("name", ["transformer", "loop"])
def test_a_sound_model_is_converted_as_without_samples(tmp_path, name):
    np.savez(tmp_path / "samples.npz", **inference.batch(name))
    for out, more in (("a", ""), ("b", f",calibrate={tmp_path / 'samples.npz'}")):
        run("apply", inference.saved(name), "-p", f"amp:level=o2{more}", "-o", tmp_path / f"{out}.pdmodel")
    assert (tmp_path / "a.pdmodel").read_bytes() == (tmp_path / "b.pdmodel").read_bytes()


@pytest.mark.parametrize("before", [[], ["-p", "recompute"]], ids=["plain", "recomputed"])
def test_a_training_program_is_measured_at_its_initial_weights(tmp_path, before):
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.utils.unique_name.guard(), paddle.static.program_guard(main, startup):
        h = nn.Linear(8, 8)(paddle.static.data("x", [-1, 8]))
        for _ in range(4):
            h = nn.Linear(8, 8)(functional.dropout(functional.layer_norm(h, [8]), 0.1))
        paddle.optimizer.SGD(0.01).minimize(h.square().mean())
    for title, program in (("main", main), ("startup", startup)):
        (tmp_path / f"{title}.pdmodel").write_bytes(program.desc.serialize_to_string())
    np.savez(samples := tmp_path / "samples.npz", x=X * 1e5)
    amp = "amp:init_loss_scaling=64"
    result = run("apply", tmp_path, *before, "-p", f"{amp},calibrate={samples}", "-o", tmp_path / "measured")
    assert "initial weights" in result.stderr
    run("verify", tmp_path, tmp_path / "measured", "--feeds", samples)
    run("apply", tmp_path, *before, "-p", amp, "-o", tmp_path / "plain")
    assert invoke("verify", tmp_path, tmp_path / "plain", "--feeds", samples).exit_code != 0


def test_a_recipe_finds_the_samples_beside_it(tmp_path, samples):
    (tmp_path / "recipe.toml").write_text('passes = ["amp:calibrate=samples.npz"]')
    result = run("apply", inference.saved("loop"), "--recipe", tmp_path / "recipe.toml")
    assert "on 1 batch, calibrate keeps 0 of" in result.stderr


def test_what_cannot_be_measured_is_refused(tmp_path, samples):
    model, amp = inference.saved("loop"), f"amp:calibrate={samples}"
    assert "no such file" in refusal("apply", model, "-p", f"amp:calibrate={tmp_path / 'none.npz'}")
    assert "needs the values of" in refusal("apply", shutil.copy(model, tmp_path), "-p", amp)
    assert "but the feeds are features" in refusal("apply", "example:mlp", "-p", amp)
    assert "already split" in refusal("apply", "example:mlp", "--mesh", "mp=2", "-p", "tensor-parallel", "-p", amp)
    np.savez(samples, x=X * np.nan)
    assert "holds NaN" in refusal("apply", model, "-p", amp)


def stored(values):
    return paddle.create_parameter(values.shape, "float32", default_initializer=nn.initializer.Assign(values))


ODD = np.arange(4097, 4113, 2, dtype="float32")
# `h` is half, and `zero` is a half tensor of zeros. Each result is exact in fp32 and has a number that half lacks.
WHOLE = {
    "size": lambda h, zero: (paddle.shape(h)[1].astype("float32") * 512.125 + zero).astype("int32"),
    "constant": lambda h, zero: (zero + 2048.0 + 1.0).astype("int64"),
    "range": lambda h, zero: paddle.arange(4097, 4105).astype("float32") + zero,
    "argmax": lambda h, zero: paddle.concat(
        [(zero + paddle.arange(8.0)).argmax(1, True).astype("float32") + 4090, zero], 1
    ),
    "anchors": lambda h, zero: stored(ODD) + zero,
    "joined": lambda h, zero: (
        paddle.concat([paddle.arange(4097, 4105).astype("float32")[None], zero]) @ stored(np.eye(8, dtype="float32"))
    ),
    "resize": lambda h, zero: paddle.shape(
        functional.interpolate(
            paddle.ones([1, 1, 1, 1]), scale_factor=paddle.concat([zero[0, :1] + 1.0, zero[0, :1] + 2049.0])
        )
    ),
}


@pytest.mark.parametrize("level", ["o1", "o2"])
@pytest.mark.parametrize("name", WHOLE)
def test_sizes_and_indices_never_pass_through_half(tmp_path, name, level):
    def forward(x):
        h = nn.Linear(8, 8)(x)
        return WHOLE[name](h, functional.relu(h - 100))

    model, half = save(tmp_path / "a", forward, ROWS), tmp_path / "b.pdmodel"
    assert "runs in float16" in run("apply", model, "-p", f"amp:level={level}", "-o", half, "--diff").stdout
    assert error_in_paddle(model, half, {"x": X}) == 0
