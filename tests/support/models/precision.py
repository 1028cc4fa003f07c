"""Models that are hard on mixed precision."""

import functools

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

from support.models.optimizers import CLIPS, DECAYS, OPTIMIZERS
from support.models.parts import CLASSES, WIDTH, classify, cross_entropy, features, linear, momentum


def own_casts():
    """Casts to float64 and back, a cast from fp32 to fp32, and a mask that is cast from bool."""
    given = features()
    x = paddle.tanh(linear(given, WIDTH))
    x = linear(paddle.tanh(x.astype("float64")).astype("float32"), WIDTH)
    x = linear(paddle.cast(x, "float32"), WIDTH)
    return classify(x * (given > 0).astype("float32")), momentum()


def _attend(masked):
    x = features(4, WIDTH)
    scores = paddle.matmul(linear(x, WIDTH), linear(x, WIDTH), transpose_y=True)
    return classify(paddle.matmul(functional.softmax(masked(scores, x[:, :, :4] > 0)), x)), momentum()


def mask_added():
    return _attend(lambda scores, hide: scores + hide.astype("float32") * -1e15)


def mask_filled():
    return _attend(lambda scores, hide: scores + paddle.triu(paddle.full([4, 4], -1e15), diagonal=1))


def mask_chosen():
    return _attend(lambda scores, hide: paddle.where(hide, paddle.full_like(scores, -1e15), scores))


def mask_stored():
    """The constant is in startup alone."""
    fill = nn.initializer.Constant(-1e15)
    frozen = paddle.ParamAttr(trainable=False)
    large = paddle.static.create_parameter([4, 4], "float32", attr=frozen, default_initializer=fill)
    return _attend(lambda scores, hide: scores + large * hide.astype("float32"))


def nested():
    """A half activation is read two blocks down, and so is a layer that the outer block uses too."""
    first, inner = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    x = paddle.tanh(inner(first(features())))
    moved = first.bias.abs().sum()

    def deeper():
        return paddle.static.nn.cond(moved < 1e3, lambda: paddle.tanh(inner(x)), lambda: x * 2)

    return classify(paddle.static.nn.cond(moved > 0, deeper, lambda: inner(x) * 0.5)), momentum()


def einsum():
    x = linear(features(4, WIDTH), WIDTH)
    return classify(paddle.bmm(functional.softmax(paddle.einsum("bij,bkj->bik", x, x)), x)), momentum()


def norms():
    x = nn.GroupNorm(2, 4)(nn.Conv2D(4, 4, 3)(features(4, 8, 8)))
    x = nn.InstanceNorm2D(4)(nn.Conv2DTranspose(4, 4, 3, bias_attr=False)(paddle.tanh(x)))
    return classify(functional.adaptive_avg_pool2d(x, 2).flatten(1)), momentum()


def large_activations():
    """An RMS norm of values that fit float16, though their squares do not."""
    x = linear(features(), WIDTH) * 500
    return classify(x * paddle.rsqrt(paddle.mean(x * x, axis=-1, keepdim=True))), momentum()


def shared_rnn_weight():
    """A matmul reads one of the views into the LSTM's buffer."""
    layer = nn.LSTM(WIDTH, WIDTH)
    states, _ = layer(features(4, WIDTH))
    return classify(paddle.matmul(states.mean(axis=1), layer.weight_ih_l0, transpose_y=True)), momentum()


def half_loss():
    error = linear(features(), 1) - paddle.static.data("y", [-1, 1], "float32")
    return paddle.mean(paddle.square(error).astype("float16")), momentum()


def taken_names():
    """The model, and a block inside it, already use the names that amp would choose."""
    layer = nn.Linear(WIDTH, WIDTH, paddle.ParamAttr("loss_scaling"), paddle.ParamAttr("loss_scaling.master"))
    x = paddle.tanh(layer(features()))

    def branch():
        inner = paddle.static.default_main_program().current_block().create_var(name="x.float16", dtype="float32")
        return paddle.assign(x * 2, inner)

    return classify(paddle.static.nn.cond(layer.weight.abs().sum() > 0, branch, lambda: x * 3)), momentum()


def steep():
    """Each gradient fits float16, but the square of their norm, which is about 5000, does not."""
    output = linear(features(), 64, bias_attr=False)
    return (paddle.mean(output) + 1) * 4e4, momentum(grad_clip=nn.ClipGradByGlobalNorm(1.0))


@functools.cache
def stored_in(dtype, optimizer="momentum", clip=None, decay=None, multi_precision=True):
    """One model with its layers in any dtype. The loss is at least fp32."""

    def builder():
        x = features().astype(dtype)
        for width in (16, CLASSES):
            values = nn.initializer.Assign(_eighths(x.shape[-1], width))
            attr = paddle.ParamAttr(initializer=values, regularizer=DECAYS[decay]() if decay else None)
            x = paddle.tanh(paddle.matmul(x, paddle.static.create_parameter([x.shape[-1], width], dtype, attr=attr)))
        made = OPTIMIZERS[optimizer](grad_clip=CLIPS[clip]() if clip else None)
        made._multi_precision = multi_precision  # not every constructor takes it
        return cross_entropy(x.astype("float64" if dtype == "float64" else "float32") * 4), made

    return builder


def _eighths(*shape):
    """Values that every float dtype holds exactly."""
    return (np.random.default_rng(0).integers(-4, 5, shape) / 8).astype("float32")
