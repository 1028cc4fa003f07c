"""Tiny inference models, stored as each Paddle saved them, since one environment has only one Paddle.

In tests/, `python -m support.conversion_samples` writes those of the running Paddle again.
"""

import tempfile
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.static import InputSpec

from meshpass.runtime.backend import is_paddle3

from . import loaders
from .commands import run

SAMPLES = Path(__file__).parents[1] / "proto" / "conversion_samples"
OWN, OTHER = (".json", ".pdmodel") if is_paddle3() else (".pdmodel", ".json")


def normed(inputs, outputs, size, **options):
    norm = nn.BatchNorm2D(outputs)
    for tensor in norm.state_dict().values():
        tensor.set_value(paddle.uniform([outputs], min=0.5, max=1.5))
    return nn.Sequential(nn.Conv2D(inputs, outputs, size, padding=size // 2, bias_attr=False, **options), norm)


class ResNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem, self.shortcut, self.head = normed(3, 4, 3), normed(4, 6, 1, stride=2), nn.Linear(6, 5)
        self.block = nn.Sequential(normed(4, 6, 3, stride=2), nn.ReLU(), normed(6, 6, 3))

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.stem(x)), 3, 2, 1)
        return self.head(F.adaptive_avg_pool2d(F.relu(self.block(x) + self.shortcut(x)), 1).flatten(1))


class MobileNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(normed(3, 6, 1), nn.Hardswish(), normed(6, 6, 3, groups=6), nn.ReLU6())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Conv2D(6, 6, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.Dropout(0.2, mode="downscale_in_infer"), nn.Conv2D(6, 2, 1))

    def forward(self, x):
        x = self.body(x)
        return F.interpolate(self.head(x * self.gate(x)), scale_factor=2)


class Transformer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(9, 8), nn.Embedding(8, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, activation="gelu")

    def forward(self, words, mask):
        x = self.words(words) + self.positions(paddle.arange(paddle.shape(words)[1], dtype="int64"))
        states = self.layer(x, (mask.astype("float32").unsqueeze([1, 2]) - 1) * 1e4)
        return states.reshape([paddle.shape(words)[0], -1]), states[:, 0]


MODELS = {"resnet": ResNet, "mobilenet": MobileNet, "transformer": Transformer}


def feed(name):
    random = np.random.default_rng(0)
    if name == "transformer":
        return {"words": random.integers(9, size=(2, 5)), "mask": (np.arange(5) < [[5], [3]]).astype("int64")}
    return {"x": random.normal(size=(2, 3, 8, 8)).astype("float32")}


def sample(name, suffix):
    return SAMPLES / suffix[1:] / f"{name}{suffix}"


def expected(name, suffix):
    with np.load(sample(name, suffix).with_suffix(".npz")) as stored:
        return [*stored.values()]


def save_layer(name, prefix):
    layer = MODELS[name]()
    layer.eval()
    specs = [InputSpec([-1, -1] if v.ndim == 2 else [-1, *v.shape[1:]], v.dtype, key) for key, v in feed(name).items()]
    paddle.jit.save(layer, prefix, specs)


def save_older(prefix):
    """The ops and habits of Paddle 1, which 2.6 still runs."""
    paddle.enable_static()
    block = paddle.static.default_main_program().global_block()

    def op(op_type, inputs, into=None, dtype="float32", more=(), **attrs):
        out = into or block.create_var(dtype=dtype)
        outputs = {"Out": out} | {slot: block.create_var(dtype="int64") for slot in more}
        block.append_op(type=op_type, inputs=inputs, outputs=outputs, attrs=attrs)
        return out

    def weight(*shape):
        return paddle.create_parameter(shape, "float32", default_initializer=nn.initializer.Uniform())

    x = paddle.static.data("x", [-1, 3, 8, 8])
    rows = op("mul", {"X": x, "Y": weight(192, 4)})
    sizes = {"data_layout": "NCHW", "out_h": -1, "out_w": -1, "align_corners": False}
    batch = op("slice", {"Input": paddle.shape(x)}, None, "int32", axes=[0], starts=[0], ends=[1], decrease_axis=[0])
    total = op("reduce_mean", {"X": x}, dim=[1], reduce_all=True)
    reused = op("scale", {"X": x}, scale=2.0)  # it holds an image first, and then a matrix
    shifted = op("elementwise_sub", {"X": reused, "Y": weight(3)}, axis=1)
    op("relu", {"X": rows}, reused)
    results = [
        shifted,
        op("elementwise_add", {"X": reused, "Y": total}),
        op("elementwise_mul", {"X": x, "Y": x.mean([2, 3])}, axis=0),
        op("elementwise_div", {"X": weight(3, 8), "Y": x.exp()}, axis=1),
        op("mul", {"X": x, "Y": weight(64, 2)}, x_num_col_dims=2),
        op("matmul", {"X": rows, "Y": weight(5, 4)}, transpose_Y=True, alpha=0.5),
        op("mv", {"X": rows, "Vec": weight(4)}),
        op("nearest_interp", {"X": x}, scale=2.0, interp_method="nearest", **sizes),
        op("bilinear_interp", {"X": x}, scale=1.4, interp_method="bilinear", **sizes | {"align_corners": True}),
        op("lookup_table", {"Ids": rows.argmax(1, keepdim=True), "W": weight(4, 2)}),
        op("flatten2", {"X": x}, more=["XShape"], axis=2),
        op("top_k", {"X": rows}, more=["Indices"], k=2),
        op("transpose", {"X": op("reshape", {"X": rows}, shape=[0, 1, 4])}, axis=[2, 0, 1]),
        op("fill_zeros_like", {"X": rows}),
        *(x.reshape([batch, -1, 4])[:, :2], x[:, ::-1, 0], x[:, 1, ::4], x.detach()[:, 0] * x[:, 1]),
    ]
    for scalar in (batch, total):
        scalar.desc.set_shape([1])
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    paddle.static.save_inference_model(prefix, [x], results, executor)


def write_samples():
    paddle.seed(0)
    for name in [*MODELS] if is_paddle3() else [*MODELS, "older"]:
        with tempfile.TemporaryDirectory() as folder:
            saved = Path(folder, name + OWN)
            prefix = str(saved.with_suffix(""))
            save_layer(name, prefix) if name in MODELS else save_older(prefix)
            target = sample(name, OWN)
            target.parent.mkdir(parents=True, exist_ok=True)
            np.savez_compressed(target.with_suffix(".npz"), *loaders.by_executor(saved, feed(name)))
            if not is_paddle3():
                run("apply", saved, "-p", "strip-callstacks", "-o", saved, "--force")
            for suffix in (OWN, ".pdiparams"):
                target.with_suffix(suffix).write_bytes(saved.with_suffix(suffix).read_bytes())


if __name__ == "__main__":
    write_samples()
