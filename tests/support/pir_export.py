"""Programs that Paddle 3 builds, saves as JSON and runs itself.

In tests/, `python -m support.pir_export` writes the stored samples again.
"""

from contextlib import contextmanager

import numpy as np
import paddle
from paddle.base import core
from paddle.static import InputSpec

from . import pir_layers
from .pir import SAMPLES
from .pir_cases import weight


def batches(count=2):
    rng = np.random.default_rng(0)
    return [
        {"x": rng.normal(size=(3, 4, 6, 6)).astype("float32"), "y": rng.integers(0, 4, (3, 6))} for _ in range(count)
    ]


@contextmanager
def building(main, startup):
    with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(main, startup):
        yield


def save(folder, main, startup):
    folder.mkdir(parents=True, exist_ok=True)
    core.serialize_pir_program(main, str(folder / "main.json"))
    core.serialize_pir_program(startup, str(folder / "startup.json"))


def built(case, update=lambda: paddle.optimizer.SGD(0.5)):
    """main, startup and the case's results by name. The loss gives each element of a result a weight of its own."""
    main, startup = paddle.static.Program(), paddle.static.Program()
    with building(main, startup):
        x = paddle.static.data("x", [-1, 4, 6, 6]) * weight(4, 6, 6)
        results = case(x, paddle.static.data("y", [-1, 6], "int64"))
        results = results if isinstance(results, list | tuple) else [results]
        terms = [paddle.sin(each.astype("float32") + 1).mean() for each in results if not each.stop_gradient]
        update().minimize(sum(terms[1:], terms[0]))
        named = {f"result_{i}": each for i, each in enumerate(results)}
        for name, result in named.items():
            paddle._pir_ops.set_persistable_value(result, name)
    return main, startup, named


def exported(case, path):
    """Saves the case as an inference model, in the running Paddle's own format."""
    main, startup = paddle.static.Program(), paddle.static.Program()
    paddle.seed(0)
    with building(main, startup), paddle.static.scope_guard(core.Scope()):
        x, y = paddle.static.data("x", [-1, 4, 6, 6]), paddle.static.data("y", [-1, 6], "int64")
        results = [*paddle.utils.flatten(case(x * weight(4, 6, 6), y)), y + 1, x + 1]  # so that both feeds stay
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        paddle.static.save_inference_model(str(path.with_suffix("")), [x, y], results, executor, program=main)
    return path


def reference(main, startup, named, feeds):
    """The state after startup, and the last results with the state after training."""
    roots = [op.result(0) for op in main.global_block().ops if op.name() in ("builtin.parameter", "pd_op.data")]
    names = [value.name for value in roots if value.name not in feeds[0] and 0 not in value.shape]
    scope = core.Scope()

    def state():
        return {name: np.array(scope.find_var(name).get_tensor()) for name in names}

    paddle.seed(0)
    with paddle.base.framework._dygraph_guard(None), paddle.static.scope_guard(scope):
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        start = state()
        results = [executor.run(main, feed, list(named.values())) for feed in feeds][-1]
    return start, dict(zip(named, results)) | state()


def token_batches(count=2):
    """The rows differ in how much of them is padding."""
    rng = np.random.default_rng(0)
    kept = np.arange(5) < np.array([[5], [4], [2], [3]])
    draws = rng.integers(1, pir_layers.VOCAB, (count, 2, 4, 5)) * kept
    return [{"tokens": tokens, "labels": labels} for tokens, labels in draws]


def traced(layer):
    """main and startup of a dynamic-mode layer that takes tokens and labels."""
    specs = [InputSpec([-1, -1], "int64", name) for name in ("tokens", "labels")]
    concrete = paddle.jit.to_static(layer, specs, full_graph=True).forward.concrete_program
    main, startup, (loss,) = concrete.main_program, concrete.startup_program, concrete.outputs
    with building(main, startup):
        paddle.optimizer.SGD(0.5).minimize(loss)
    return main, startup


def write_samples():
    main, startup, feeds = paddle.static.Program(), paddle.static.Program(), token_batches()
    with building(main, startup):
        loss = pir_layers.Tagger()(*(paddle.static.data(name, [-1, 5], "int64") for name in feeds[0]))
        paddle.optimizer.AdamW(0.1, epsilon=0.01, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.1)).minimize(loss)
    save(SAMPLES / "training", main, startup)
    start, end = reference(main, startup, {}, feeds)
    np.savez(SAMPLES / "training" / "feeds.npz", **{name: [feed[name] for feed in feeds] for name in feeds[0]})
    np.savez(SAMPLES / "training" / "state.npz", **{name: [start[name], end[name]] for name in start})

    paddle.seed(0)
    layer, x = pir_layers.Reader(), batches(1)[0]["x"]
    layer.eval()
    np.savez(SAMPLES / "expected.npz", x=x, out=layer(paddle.to_tensor(x)).numpy())
    paddle.jit.save(layer, str(SAMPLES / "inference" / "model"), [InputSpec([-1, 4, 6, 6], name="x")])


if __name__ == "__main__":
    write_samples()
