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


def _positions():
    """Four positions for each sample, from 4096 on, where neighbours are one number in either half type."""
    return (paddle.static.data("offset", [-1, 4, 1], "int64") + 4096).astype("float32")


def _rotated(angles):
    return classify(linear(features(4, WIDTH), WIDTH) * paddle.cos(angles)), momentum()


def _frequencies():
    return np.linspace(0.3, 1, WIDTH, dtype="float32").reshape(1, WIDTH)


def rotary():
    return _rotated(paddle.matmul(_positions(), paddle.assign(_frequencies())))


def rotary_from_a_parameter():
    """The frequencies are a frozen parameter, as in a model that has no buffers."""
    attr = paddle.ParamAttr(initializer=nn.initializer.Assign(_frequencies()), trainable=False)
    return _rotated(paddle.matmul(_positions(), paddle.static.create_parameter([1, WIDTH], "float32", attr=attr)))


def rotary_from_a_range():
    positions = paddle.arange(4097, 4101, dtype="float32")
    return _rotated(paddle.einsum("i,j->ij", positions, paddle.assign(_frequencies()[0])))


def distance_bias():
    """Scores get a bias that grows with the position. Only its differences count, and half would lose them."""
    return _attend(lambda scores, _: scores + paddle.arange(4097, 4101).astype("float32") * 0.7)


def listed_positions():
    return _attend(lambda scores, _: scores + paddle.assign(np.arange(4097, 4101, dtype="float32")))


def _follower(move):
    """A frozen layer slowly follows a trained one, and gives the targets."""
    x, student = features(), nn.Linear(WIDTH, WIDTH, bias_attr=False)
    attr = paddle.ParamAttr("teacher", nn.initializer.Assign(_eighths(WIDTH, WIDTH) + 0.01), trainable=False)
    teacher = paddle.static.create_parameter([WIDTH, WIDTH], "float32", attr=attr)
    move(teacher, student.weight)
    teacher.stop_gradient = True
    return paddle.square(student(x) - paddle.matmul(x, teacher)).mean(), momentum()


def _follow(teacher, student):
    paddle.assign(teacher * 0.9999 + student * 0.0001, teacher)


def momentum_encoder():
    return _follower(_follow)


def momentum_encoder_in_a_branch():
    def move(teacher, student):
        paddle.static.nn.cond(teacher.abs().sum() > 0, lambda: _follow(teacher, student))

    return _follower(move)


def state_through_a_matmul():
    decay = np.eye(WIDTH, dtype="float32") * 0.9999
    return _follower(lambda teacher, _: paddle.assign(paddle.matmul(teacher, paddle.assign(decay)), teacher))


LEAST = float(np.finfo("float32").min)


def least_mask():
    """It multiplies zeros too, which gives NaN once it is infinite."""
    return _attend(lambda scores, hide: scores + hide.astype("float32") * LEAST)


def least_mask_stored():
    attr = paddle.ParamAttr(initializer=nn.initializer.Constant(LEAST), trainable=False)
    large = paddle.static.create_parameter([1], "float32", attr=attr)
    return _attend(lambda scores, hide: scores + large * hide.astype("float32"))


def least_mask_from_float64():
    return _attend(lambda scores, hide: scores + (hide.astype("float64") * LEAST).astype("float32"))


def mask_of_two_factors():
    """Each constant fits float16, and their product does not."""
    return _attend(lambda scores, hide: scores + hide.astype("float32") * 1e4 * -1e4)


def stored_epsilon():
    attr = paddle.ParamAttr(initializer=nn.initializer.Constant(1e-12), trainable=False)
    epsilon = paddle.static.create_parameter([1], "float32", attr=attr)
    x = functional.relu(linear(features(), WIDTH))
    return classify(linear(features(), WIDTH) * (x / (x + epsilon)).detach()), momentum()


def box_areas():
    """The sides of each box fit float16, and its area does not."""
    corners = linear(features(), 4) * 20 + paddle.assign(np.array([0, 0, 400, 400], "float32"))
    sides = paddle.clip(corners[:, 2:] - corners[:, :2], min=1, max=1000)
    return paddle.square(sides[:, 0] * sides[:, 1] / 1e5).mean(), momentum(0.01)
