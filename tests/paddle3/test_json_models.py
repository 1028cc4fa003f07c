"""Whole models that Paddle 3 traces or builds, read from their JSON."""

import copy

import paddle
import pytest

from meshpass.proto import read_program
from support import pir, pir_export
from support.commands import passes, report, run
from support.pir_layers import MODELS


def saved(folder, name):
    with paddle.utils.unique_name.guard():
        paddle.seed(0)
        layer = MODELS[name]()
        twin = copy.deepcopy(layer)
        main, startup = pir_export.traced(layer)
    pir_export.save(folder, main, startup)
    return layer, twin


@pytest.mark.parametrize("name", MODELS)
def test_a_traced_layer_trains_as_in_dynamic_mode_and_splits_exactly(name, tmp_path):
    layer, twin = saved(tmp_path / "serial", name)
    feeds, update = pir_export.token_batches(), paddle.optimizer.SGD(0.5, parameters=twin.parameters())
    for feed in feeds:
        twin(*map(paddle.to_tensor, feed.values())).backward()
        update.step()
        update.clear_grad()
    start = {tensor.name: tensor.numpy() for tensor in layer.state_dict().values()}
    expected = dict(zip(start, (tensor.numpy() for tensor in twin.state_dict().values())))
    pir.assert_same(pir.in_paddle(tmp_path / "serial", start, feeds, []), expected, start)

    split = "--mesh", "dp=2,mp=2", *passes("tensor-parallel", "data-parallel")
    run("apply", tmp_path / "serial", *split, "--strict", "-o", tmp_path / "job")
    main = read_program((tmp_path / "job/rank0/main.pdmodel").read_bytes())
    assert "all_gather" not in {op.type for op in main.ops}
    matrices = [var for var in main.vars.values() if var.name.startswith("linear") and var.name.endswith(".w_0")]
    assert sum(max(var.attr("meshpass.dims_mapping")) >= 0 for var in matrices) >= 10


def test_two_exports_do_not_differ(tmp_path):
    """Paddle numbers the layers of the second export after those of the first."""
    for folder in "ab":
        saved(tmp_path / folder, "encoder")
    assert (tmp_path / "a/main.json").read_bytes() != (tmp_path / "b/main.json").read_bytes()
    assert pir.translated(tmp_path / "a")[0].raw == pir.translated(tmp_path / "b")[0].raw


@pytest.mark.parametrize("name", ["LeNet", "alexnet", "resnet18", "mobilenet_v3_small", "squeezenet1_1", "googlenet"])
def test_vision_models_are_read(name, tmp_path):
    main, startup = paddle.static.Program(), paddle.static.Program()
    with pir_export.building(main, startup):
        images = paddle.static.data("x", [-1, 1, 28, 28] if name == "LeNet" else [-1, 3, 224, 224])
        logits = getattr(paddle.vision.models, name)()(images)
        paddle.optimizer.Momentum(0.1).minimize((logits[0] if name == "googlenet" else logits).mean())
    pir_export.save(tmp_path, main, startup)
    assert report("check", tmp_path)["findings"] == []
    trained = [op for op in main.global_block().ops if op.name() == "pd_op.momentum_"]
    assert sum(op.type == "momentum" for op in pir.translated(tmp_path)[0].ops) == len(trained)
