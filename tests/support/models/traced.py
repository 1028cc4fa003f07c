"""Models that compute their sizes at run time, as those traced by `to_static` do. Each takes x of [batch, 6, 8]."""

import functools

import numpy as np
import paddle
from paddle import nn
from paddle.jit.dy2static.program_translator import convert_to_static
from paddle.nn import functional

from meshpass import ops as table
from meshpass.ir import VarKind
from support.models.parts import features, linear, momentum


def traced(forward):
    """A builder whose loss is the mean square of what `forward` makes of the features.

    It runs the code that `to_static` traces, in which `x.shape` gives a tensor for each open size.
    """

    @functools.wraps(forward)
    def builder():
        return paddle.mean(convert_to_static(forward)(linear(features(6, 8), 8)) ** 2), momentum()

    return builder


def attention(x):
    batch, length, width = x.shape
    rows = x.reshape([batch * length, width])
    heads = paddle.tanh(rows).reshape([batch, -1, 2, width // 2]).transpose([0, 2, 1, 3])
    steps = paddle.shape(heads)[2]
    mask = paddle.tril(paddle.ones([steps, steps])).expand([batch, 1, steps, steps])
    weights = functional.softmax(paddle.matmul(heads, heads, transpose_y=True) + mask)
    merged = paddle.einsum("bhst,bhtd->bshd", weights, heads).reshape([batch, steps, -1])
    return nn.LayerNorm(8)(merged.reshape([0, 0, 8]))


def made_from_sizes(x):
    batch = x.shape[0]
    positions = paddle.arange(1, 3 * batch + 2, 2).astype("float32")
    others = [
        paddle.tile(x, [2, batch, 1]),
        paddle.rand([batch, batch + 1]),
        paddle.randn(paddle.concat([paddle.shape(x)[:2], paddle.to_tensor([3], "int32")])),
        paddle.full([paddle.numel(x) // 4], 2.0),
        paddle.linspace(0, 1, batch),
        paddle.eye(batch.reshape([1])),
        functional.one_hot(paddle.zeros([batch], "int64"), batch),
        functional.sequence_mask(paddle.ones([batch], "int64"), batch, "float32"),
        paddle.ones([3, 1, 1, 1]).expand([3, batch, 6, 8]),
        paddle.ones([1, 8]).expand_as(x),
    ]
    return x.mean() + positions.mean() + sum(other.mean() for other in others)


def cut_by_sizes(x):
    batch = x.shape[0]
    first, rest = paddle.split(x, [batch // 2, -1])
    best, _ = paddle.topk(x.flatten(), paddle.minimum(batch * 3, paddle.to_tensor(20, "int32")))
    return x[1 : batch - 1].mean() + x[:: batch // 2].mean() + first.mean() + rest.mean() + best.mean()


def resized(x):
    image, batch = x.unsqueeze(1), x.shape[0]
    height = (batch.astype("float32") * 1.5).floor().astype("int32")
    larger = functional.interpolate(image, [height, batch + 4], mode="bilinear")
    padded = functional.pad(larger.unsqueeze(1), paddle.stack([batch, batch - 1, batch * 0] * 2), data_format="NCDHW")
    patches = functional.unfold(padded[:, :, 0], [3, 2], [2, 1], [1, 0])
    return patches.mean() + functional.fold(functional.unfold(image, 2), [6, 8], 2).mean()


def selected(x):
    """Every element passes the tests, so each size that depends on the data is at its bound."""
    picked = paddle.masked_select(x, x < 1e9)
    rows = paddle.gather_nd(x, paddle.nonzero(x.sum(-1) < 1e9))
    count = paddle.shape(rows)[0]
    pairs = paddle.matmul(rows, rows, transpose_y=True) + paddle.ones([count, count])
    best, _ = paddle.topk(x.flatten(), (x < 1e9).astype("int32").sum())
    return picked.mean() + pairs.mean() + paddle.zeros([2 * count + 1]).mean() + best.mean()


ATTENTION, SELECTED = traced(attention), traced(selected)
EXACT = [ATTENTION, *map(traced, (made_from_sizes, cut_by_sizes, resized))]


def real_shapes(folder, names, batch):
    x = np.random.default_rng(0).normal(size=(batch, 6, 8)).astype("float32")
    paddle.enable_static()
    main, startup = (
        paddle.static.Program.parse_from_string((folder / f"{title}.pdmodel").read_bytes())
        for title in ("main", "startup")
    )
    executor = paddle.static.Executor(paddle.CPUPlace())
    with paddle.static.scope_guard(paddle.static.Scope()):
        executor.run(startup)
        return {name: value.shape for name, value in zip(names, executor.run(main, {"x": x}, names))}


def open_results(program):
    """The results whose sizes the file leaves open, but for workspaces."""
    names = [
        name
        for op in program.ops
        if table.values_written(op)
        for slot, names in op.outputs.items()
        if slot not in table.MAY_BE_EMPTY
        for name in names
    ]
    found = map(program.vars.get, dict.fromkeys(names))
    return [var.name for var in found if var and var.kind == VarKind.DENSE and min(var.shape, default=0) < 0]
