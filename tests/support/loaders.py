"""A saved inference model, run in each of the ways that Paddle offers. Each gives the outputs in their order."""

import numpy as np
import paddle
from paddle import inference
from paddle.base import core, framework


def by_executor(path, feed):
    with framework._dygraph_guard(None), paddle.static.scope_guard(core.Scope()):
        executor = paddle.static.Executor(paddle.CPUPlace())
        program, names, fetches = paddle.static.load_inference_model(str(path.with_suffix("")), executor)
        assert names == [*feed]
        return executor.run(program, feed, fetches)


def by_jit(path, feed):
    with paddle.base.dygraph.guard(paddle.CPUPlace()):
        layer = paddle.jit.load(str(path.with_suffix("")))
        layer.eval()
        return [each.numpy() for each in paddle.utils.flatten(layer(*map(paddle.to_tensor, feed.values())))]


def predictor(path):
    config = inference.Config(str(path), str(path.with_suffix(".pdiparams")))
    config.disable_glog_info()
    config.disable_mkldnn()
    return inference.create_predictor(config)


def by_predictor(path, feed):
    model = predictor(path)
    assert model.get_input_names() == [*feed]
    for name, value in feed.items():
        model.get_input_handle(name).copy_from_cpu(value)
    model.run()
    return [model.get_output_handle(name).copy_to_cpu() for name in model.get_output_names()]


LOADERS = by_executor, by_jit, by_predictor


def assert_same_outputs(found, expected, tolerance=1e-5):
    assert len(found) == len(expected)
    for i, (got, wanted) in enumerate(zip(found, expected)):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), i
        got, wanted = got.astype("float64"), wanted.astype("float64")
        largest = np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest, err_msg=f"output {i}")
