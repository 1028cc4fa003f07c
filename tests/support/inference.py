"""Inference models, saved by real Paddle in both of its ways, and run by it again."""

import functools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.base import core
from paddle.static import InputSpec

from support import descs, half
from support.models.vision import NarrowResNet

_FOLDER = tempfile.TemporaryDirectory(prefix="meshpass-inference-")
WORDS = 24


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, 5)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32), 2)

    def forward(self, ids):
        states = self.layers(self.embed(ids))
        return self.head(states.mean(1)), states


class Looping(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.cell, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        start = paddle.zeros([1], "int64"), nn.functional.sigmoid(self.first(x))
        _, state = paddle.static.nn.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, self.step(h)), start)
        return self.last(paddle.nn.functional.softplus(state))

    def step(self, state):
        return paddle.tanh(self.cell(state))


class Masked(nn.Layer):
    """It stores a mask that float16 cannot hold."""

    def __init__(self, value=-1e9):
        super().__init__()
        self.score = nn.Linear(8, 4)
        self.mask = self.create_parameter([4], default_initializer=nn.initializer.Constant(value))

    def forward(self, x):
        return nn.functional.softmax(self.score(x) + self.mask)


MODELS = {
    "resnet": (
        lambda: NarrowResNet(paddle.vision.models.resnet.BasicBlock, 18, num_classes=0),
        [-1, 3, 32, 32],
        "float32",
    ),
    "transformer": (Encoder, [-1, 6], "int64"),
    "loop": (Looping, [-1, 8], "float32"),
    "masked": (Masked, [-1, 8], "float32"),
    "least": (lambda: Masked(float(np.finfo("float32").min)), [-1, 8], "float32"),
}


@functools.cache
def saved(name, way="static"):
    """The .pdmodel file, with its weights beside it. Tests share it: do not write there."""
    make, shape, dtype = MODELS[name]
    prefix = str(Path(_FOLDER.name, f"{name}-{way}", "model"))
    paddle.seed(1)
    with warnings.catch_warnings(), paddle.utils.unique_name.guard():
        warnings.simplefilter("ignore")
        if way == "jit":
            paddle.disable_static()
            try:
                layer = make()
                layer.eval()
                paddle.jit.save(layer, prefix, [InputSpec(shape, dtype, "x")])
            finally:
                paddle.enable_static()
        else:
            paddle.enable_static()
            main, startup = paddle.static.Program(), paddle.static.Program()
            with paddle.static.program_guard(main, startup), paddle.static.scope_guard(core.Scope()):
                x, layer = paddle.static.data("x", shape, dtype), make()
                layer.eval()
                outputs, executor = layer(x), paddle.static.Executor(paddle.CPUPlace())
                executor.run(startup)
                paddle.static.save_inference_model(prefix, [x], paddle.utils.flatten(outputs), executor, program=main)
    return Path(f"{prefix}.pdmodel")


def batch(name, shape=None):
    _, declared, dtype = MODELS[name]
    shape, random = shape or [2, *declared[1:]], np.random.default_rng(0)
    return {"x": (random.integers(WORDS, size=shape) if dtype == "int64" else random.normal(size=shape)).astype(dtype)}


def serve(path, feed, fetch=None):
    """Load the files as Paddle's users do, and run them. Half precision is emulated, from the loaded weights.

    Returns {name: value} for the program's own fetches, or for the variables in `fetch`.
    """
    paddle.enable_static()
    executor, scope = paddle.static.Executor(paddle.CPUPlace()), core.Scope()
    with paddle.static.scope_guard(scope):
        _, feeds, fetches = paddle.static.load_inference_model(str(path.with_suffix("")), executor)
        assert sorted(feeds) == sorted(feed)
        written = descs.load(path)
        for variable in written.blocks[0].vars:
            if variable.persistable and (dtype := descs.dtype_of(variable)) in half.HALF:
                tensor = scope.find_var(variable.name).get_tensor()
                stored = np.array(tensor)
                assert stored.dtype.itemsize == 2, f"{variable.name} is stored as {stored.dtype}"
                wide = (
                    stored.astype("float32") if dtype == "float16" else (stored.astype("uint32") << 16).view("float32")
                )
                tensor.set(wide, paddle.CPUPlace())
        emulated = half.emulated(written)
        if fetch:
            descs.replace_ops(emulated.blocks[0], [op for op in emulated.blocks[0].ops if op.type != "fetch"])
        program = paddle.static.Program.parse_from_string(emulated.SerializeToString())
        names = fetch or [variable.name for variable in fetches]
        return dict(zip(names, executor.run(program, feed=feed, fetch_list=names)))


def results_of(path, op_type, slot="Out"):
    return [descs.outputs(op)[slot][0] for op in descs.load(path).blocks[0].ops if op.type == op_type]
