"""Tiny inference models that a test writes as a function of their feeds."""

import numpy as np
import paddle
from paddle.base import core


def save(prefix, forward, feeds, change=None):
    """`feeds` is {name: shape, or (shape, dtype)}. `change` is {weight: a function of its values}."""
    paddle.enable_static()
    main, startup, scope = paddle.static.Program(), paddle.static.Program(), core.Scope()
    with paddle.utils.unique_name.guard(), paddle.static.program_guard(main, startup), paddle.static.scope_guard(scope):
        specs = {name: spec if isinstance(spec, tuple) else (spec, "float32") for name, spec in feeds.items()}
        fed = [paddle.static.data(name, *spec) for name, spec in specs.items()]
        outputs, executor = paddle.utils.flatten(forward(*fed)), paddle.static.Executor(paddle.CPUPlace())
        paddle.seed(1)
        executor.run(startup)
        for name, function in (change or {}).items():
            tensor = scope.find_var(name).get_tensor()
            tensor.set(function(np.array(tensor)).astype("float32"), paddle.CPUPlace())
        paddle.static.save_inference_model(str(prefix), fed, outputs, executor, program=main)
    return prefix.with_suffix(".pdmodel")
