"""Programs that Paddle 3 builds, saves as JSON and runs itself."""

import numpy as np
import paddle
from paddle.base import core

from .pir_cases import weight


def batches(count=2):
    rng = np.random.default_rng(0)
    return [{"x": rng.normal(size=(3, 4, 6, 6)).astype("float32"), "y": rng.integers(0, 4, (3, 6))} for _ in range(count)]


def save(folder, main, startup):
    folder.mkdir(parents=True, exist_ok=True)
    core.serialize_pir_program(main, str(folder / "main.json"))
    core.serialize_pir_program(startup, str(folder / "startup.json"))


def built(case, update=lambda: paddle.optimizer.SGD(0.5), reduce=True):
    """main, startup and the case's results by name. The loss gives each element of a result a weight of its own."""
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(main, startup):
        with paddle.utils.unique_name.guard():
            x = paddle.static.data("x", [-1, 4, 6, 6]) * weight(4, 6, 6)
            results = case(x, paddle.static.data("y", [-1, 6], "int64"))
            results = results if isinstance(results, list | tuple) else [results]
            terms = [paddle.sin(each.astype("float32") + 1).mean() for each in results if not each.stop_gradient]
            update().minimize(sum(terms[1:], terms[0]) if reduce else results[0])
            named = {f"result_{i}": each for i, each in enumerate(results)}
            for name, result in named.items():
                paddle._pir_ops.set_persistable_value(result, name)
    return main, startup, named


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
