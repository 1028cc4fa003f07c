"""Fully connected models."""

import paddle
from paddle import nn

from support.models.parts import WIDTH, adamw, classify, features, linear, momentum


def line():
    """Two parameters: fewer than most meshes have ranks."""
    target = paddle.static.data("y", [-1, 1], "float32")
    loss = nn.functional.mse_loss(linear(features(), 1), target)
    return loss, momentum(grad_clip=nn.ClipGradByGlobalNorm(3.0))


def mlp():
    x = features()
    for _ in range(3):
        x = nn.functional.gelu(linear(x, 16))
    return classify(x), momentum(weight_decay=0.01)


def finetune():
    """A frozen layer, an unused one, one that is used twice, and one with a learning rate of its own."""
    frozen = paddle.ParamAttr(trainable=False)
    x = paddle.tanh(linear(features(), WIDTH, weight_attr=frozen, bias_attr=frozen))
    nn.Linear(WIDTH, WIDTH)
    shared = nn.Linear(WIDTH, WIDTH)
    x = paddle.tanh(shared(paddle.tanh(shared(x))))
    x = paddle.tanh(linear(x, WIDTH, weight_attr=paddle.ParamAttr(learning_rate=3.0)))
    return classify(x), adamw()


def derived_weight():
    """The matmul reads a function of the weight."""
    weight = paddle.static.create_parameter([WIDTH, 16], "float32")
    unit_columns = weight * paddle.rsqrt(paddle.sum(weight * weight, axis=0, keepdim=True))
    return classify(paddle.tanh(paddle.matmul(features(), unit_columns))), momentum()


BUILDERS = [line, mlp, finetune, derived_weight]
