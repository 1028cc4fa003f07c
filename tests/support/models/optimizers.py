"""One small model under every optimizer, clip and decay."""

import functools
from functools import partial

import paddle
from paddle import nn, optimizer, regularizer

from support.models.parts import classify, features, linear

# Each epsilon is large enough that the step depends on the gradient's scale.
OPTIMIZERS = {
    "sgd": partial(optimizer.SGD, 0.2),
    "momentum": partial(optimizer.Momentum, 0.1),
    "nesterov": partial(optimizer.Momentum, 0.1, use_nesterov=True),
    "adam": partial(optimizer.Adam, 0.02, epsilon=0.05),
    "adamw": partial(optimizer.AdamW, 0.02, epsilon=0.05),
    "adamax": partial(optimizer.Adamax, 0.02, epsilon=0.05),
    "adagrad": partial(optimizer.Adagrad, 0.05, epsilon=0.05),
    "adadelta": partial(optimizer.Adadelta, 0.2, epsilon=0.01),
    "rmsprop": partial(optimizer.RMSProp, 0.02, epsilon=0.01, momentum=0.5),
    "centered_rmsprop": partial(optimizer.RMSProp, 0.02, epsilon=0.01, centered=True),
    "lamb": partial(optimizer.Lamb, 0.02, epsilon=0.05),
}
# Each limit lies inside the range of what it clips, so that it acts on some steps or tensors and not on others.
CLIPS = {
    "global_norm": partial(nn.ClipGradByGlobalNorm, 0.82),
    "norm": partial(nn.ClipGradByNorm, 0.4),
    "value": partial(nn.ClipGradByValue, 0.08),
}
DECAYS = {"l1": partial(regularizer.L1Decay, 0.02), "l2": partial(regularizer.L2Decay, 0.05)}


@functools.cache  # the same builder each time, so that the `model` fixture exports it once
def with_optimizer(optimizer, clip=None, decay=None):
    """A builder, from keys of OPTIMIZERS, CLIPS and DECAYS."""

    def builder():
        # AdamW and Lamb take no regularizer, so the weights carry it.
        weights = paddle.ParamAttr(regularizer=DECAYS[decay]() if decay else None)
        x = features()
        for _ in range(2):
            x = paddle.tanh(linear(x, 16, weight_attr=weights))
        return classify(x), OPTIMIZERS[optimizer](grad_clip=CLIPS[clip]() if clip else None)

    return builder
