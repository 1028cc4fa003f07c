"""The weights file beside a program."""

import shutil
import tracemalloc

import numpy as np
import paddle
import pytest

from meshpass.ir import DType
from meshpass.proto.weights import CHUNK_BYTES, header
from support.commands import contents, refusal, run
from support.inference import batch, saved, serve
from support.served import save

HALF = "-p", "amp:level=o2"


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(saved("loop").parent, tmp_path / "in") / "model.pdmodel"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], "cut off or damaged"),
        (lambda data: b"", "6 tensors, and the file 0"),
        (lambda data: data * 2, "6 tensors, and the file more"),
        (lambda _: saved("masked").with_suffix(".pdiparams").read_bytes(), "in the place of"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda _: b"\x80\x04}.", "pickle"),
    ],
)
def test_weights_that_do_not_fit_the_input_are_refused(path, tmp_path, damage, words):
    weights = path.with_suffix(".pdiparams")
    weights.write_bytes(damage(weights.read_bytes()))
    message = refusal("apply", path, "-p", "dead-code", "-o", tmp_path / "out.pdmodel")
    assert "model.pdiparams" in message
    assert words in message
    assert [entry.name for entry in tmp_path.iterdir()] == ["in"]


def test_existing_weights_are_replaced_only_by_force(path, tmp_path):
    (tmp_path / "out.pdiparams").write_text("mine")
    assert "out.pdiparams exists" in refusal("apply", path, *HALF, "-o", tmp_path / "out.pdmodel")
    assert not (tmp_path / "out.pdmodel").exists()


def test_a_model_can_replace_itself(path, tmp_path):
    run("apply", path, *HALF, "-o", tmp_path / "out/model.pdmodel")
    run("apply", path, *HALF, "-o", path, "--force")
    assert contents(path.parent) == contents(tmp_path / "out")


def test_a_job_folder_carries_them_and_check_compares_them(path, tmp_path):
    job = tmp_path / "job"
    run("apply", path.with_suffix(""), *HALF, "-o", job)
    run("apply", job, "-p", "dead-code", "-o", tmp_path / "again.pdmodel")
    found, expected = (serve(model, batch("loop")) for model in (tmp_path / "again.pdmodel", job / "main.pdmodel"))
    np.testing.assert_equal(found, expected)
    run("apply", path, *HALF, "-o", job, "--check")
    (job / "main.pdiparams").write_bytes((job / "main.pdiparams").read_bytes() + b"\0")
    assert "main.pdiparams differs" in run("apply", path, *HALF, "-o", job, "--check", status=1).stderr


def in_old_layout(path, folder, model="__model__", weights=None):
    """As Paddle 1 saved it. With no name for the weights, each has a file of its own."""
    executor, io = paddle.static.Executor(paddle.CPUPlace()), paddle.static.io
    with paddle.static.scope_guard(paddle.static.Scope()):
        program, _, _ = paddle.static.load_inference_model(str(path.with_suffix("")), executor)
        folder.mkdir()
        io.save_vars(executor, str(folder), program, predicate=io.is_persistable, filename=weights)
    return shutil.copy(path, folder / model)


@pytest.mark.parametrize("names", [("__model__", "__params__"), ("model", "params"), ("__model__", None)])
def test_the_layouts_of_paddle_1_are_rewritten_with_their_weights(path, tmp_path, names):
    old = in_old_layout(path, tmp_path / "old", *names)
    run("apply", path, *HALF, "-o", tmp_path / "expected/model.pdmodel")
    run("apply", old.parent if old.name == "__model__" else old, *HALF, "-o", tmp_path / "new/model.pdmodel")
    run("apply", old, *HALF, "-o", tmp_path / "same/__model__")
    assert contents(tmp_path / "new") == contents(tmp_path / "expected")
    assert (tmp_path / "same/__params__").read_bytes() == (tmp_path / "expected/model.pdiparams").read_bytes()


def test_a_missing_file_for_one_weight_is_named(path, tmp_path):
    old = in_old_layout(path, tmp_path / "old")
    (old.parent / "linear_1.w_0").unlink()
    assert "none for linear_1.w_0" in refusal("apply", old, *HALF, "-o", tmp_path / "half.pdmodel")


def test_it_says_when_weights_under_another_name_no_longer_match(path, tmp_path):
    path.with_suffix(".pdiparams").rename(path.with_name("weights.bin"))
    old_style = path.rename(path.with_name("__model__"))
    assert "no longer match (changed: " in run("apply", old_style, *HALF, "-o", tmp_path / "half.pdmodel").stderr
    assert "match" not in run("apply", old_style, "-p", "amp", "-o", tmp_path / "cast.pdmodel").stderr


def test_they_are_streamed(tmp_path):
    paddle.enable_static()
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        x, executor = paddle.static.data("x", [-1, 4096]), paddle.static.Executor(paddle.CPUPlace())
        y = paddle.nn.Linear(4096, 4096, paddle.nn.initializer.Constant(0.1))(x)
        with paddle.static.scope_guard(paddle.static.Scope()):
            executor.run(paddle.static.default_startup_program())
            paddle.static.save_inference_model(str(tmp_path / "big"), [x], [y], executor)
    tracemalloc.start()
    try:
        run("apply", tmp_path / "big", *HALF, "-o", tmp_path / "half.pdmodel")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * CHUNK_BYTES <= (tmp_path / "big.pdiparams").stat().st_size / 2


def test_quantised_weights_are_kept_as_paddle_saves_them(tmp_path):
    def forward(x):
        weight, scale, zero = (
            paddle.static.create_parameter(shape, "float32", name=name)
            for name, shape in {"w": [4, 3], "scale": [3], "zero": [3]}.items()
        )
        block = x.block
        real = block.create_var(name="real", shape=[4, 3], dtype="float32")
        inputs = {"X": weight, "Scale": scale, "ZeroPoint": zero}
        block.append_op(type="dequantize_linear", inputs=inputs, outputs={"Y": real}, attrs={"quant_axis": 1})
        return paddle.matmul(x, real)

    source = save(tmp_path / "a", forward, {"x": [-1, 4]})
    tensors = {DType.FLOAT32: np.array([[1, 2, 3]], "float32"), DType.INT8: np.arange(12, dtype="int8").reshape(4, 3)}
    data = b"".join(header(dtype, values.shape) + values.tobytes() for dtype, values in tensors.items())
    source.with_suffix(".pdiparams").write_bytes(data := data + header(DType.FLOAT32, (3,)) + bytes(12))
    run("apply", source, "-p", "fold", "--verify", "-o", tmp_path / "b.pdmodel")
    assert (tmp_path / "b.pdiparams").read_bytes() == data
