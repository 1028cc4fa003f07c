"""Exporting a live pair, running one op, and importing with no Paddle."""

import subprocess
import sys

import numpy as np
import paddle
import pytest

from meshpass import MeshpassError, make_op, runtime
from meshpass.ir import DType, Var
from meshpass.runtime.single_op import run_op
from support import feeds, scenes
from support.commands import contents, rewrite
from support.intruder import intrude
from support.models import dense

HALVES = {name: Var(name, DType.FLOAT16, (-1, 3)) for name in ("x", "out", "shape")}
X = np.arange(6, dtype="float32").reshape(2, 3) / 7


@pytest.fixture
def pair():
    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        loss, optimizer = dense.mlp()
        optimizer.minimize(loss)
    return main, startup, loss


def test_an_exported_pair_is_rewritten_and_goes_on_from_its_state_dict(pair, tmp_path):
    main, startup, loss = pair
    runtime.export(main, startup, tmp_path / "model")
    batches, executor = feeds.batches(tmp_path / "model"), paddle.static.Executor(paddle.CPUPlace())
    with paddle.static.scope_guard(paddle.static.Scope()):
        executor.run(startup)
        executor.run(main, batches[0])
        trainer = runtime.Trainer(rewrite(tmp_path / "model", "-p", "gradient-merge:steps=2"))
        trainer.set_state(main.state_dict())
        expected = [executor.run(main, batch, [loss])[0].item() for batch in batches]
    assert [scenes.update(trainer, batch) for batch in batches] == pytest.approx(expected, rel=1e-5)


def test_export_replaces_only_an_export_and_only_when_forced(pair, tmp_path):
    main, startup, _ = pair
    runtime.export(main, startup, tmp_path)
    with pytest.raises(MeshpassError, match="Pass force=True"):
        runtime.export(main, startup, tmp_path)
    runtime.export(main, paddle.static.Program(), tmp_path, force=True)
    assert len(contents(tmp_path)["startup.pdmodel"]) < len(startup.desc.serialize_to_string())
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(MeshpassError, match=r"notes\.txt, which would be lost"):
        runtime.export(main, startup, tmp_path, force=True)


@pytest.mark.parametrize("earlier", [False, True])
def test_export_keeps_what_appears_during_the_write(pair, tmp_path, monkeypatch, earlier):
    if earlier:
        runtime.export(*pair[:2], tmp_path / "model")
    before = contents(tmp_path)
    intrude(monkeypatch, tmp_path / "model/notes.txt")
    with pytest.raises(MeshpassError, match="something else wrote to"):
        runtime.export(*pair[:2], tmp_path / "model", force=earlier)
    assert contents(tmp_path) == before | {"model/notes.txt": b"theirs"}


def test_export_refuses_what_is_no_pair(pair, tmp_path):
    main, startup, loss = pair
    for given, message in [
        ((startup, main), "startup has a backward pass"),
        ((loss, startup), "not a static program"),
        ((paddle.static.Program(), startup), "main has no ops"),
    ]:
        with pytest.raises(MeshpassError, match=message):
            runtime.export(*given, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_half_op_runs_as_float32():
    cast = make_op("cast", {"X": "x"}, {"Out": "out"}, 0, in_dtype=DType.FLOAT16, out_dtype=DType.BFLOAT16)
    np.testing.assert_array_equal(run_op(cast, HALVES, {"x": X})["Out"][0], X, strict=True)
    reshape = make_op("reshape2", {"X": "x"}, {"Out": "out", "XShape": "shape"}, 0, shape=[3, 2])
    results = run_op(reshape, HALVES, {"x": X})
    np.testing.assert_array_equal(results["Out"][0], X.reshape(3, 2), strict=True)
    assert results["XShape"][0].shape == (0, 2, 3)


def test_paddles_failure_is_one_line():
    matmul = make_op("matmul_v2", {"X": "x", "Y": "x"}, {"Out": "out"}, 0, trans_x=False, trans_y=False)
    with pytest.raises(MeshpassError, match=r"\APaddle could not run matmul_v2 \(writes out\): .*error dim.*\Z"):
        run_op(matmul, HALVES, {"x": X})


def test_importing_without_paddle_says_what_to_install():
    script = "import sys; sys.modules['paddle'] = None; import meshpass.runtime"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Install meshpass[paddle]" in result.stderr.splitlines()[-1]
