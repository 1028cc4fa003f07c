"""Pieces that builders share."""

import paddle
from paddle import nn

WIDTH, CLASSES = 8, 8


def features(*shape):
    return paddle.static.data("x", [-1, *(shape or [WIDTH])], "float32")


def linear(x, width, **options):
    return nn.Linear(x.shape[-1], width, **options)(x)


def cross_entropy(logits):
    return nn.functional.cross_entropy(logits, paddle.static.data("label", [-1, *logits.shape[1:-1], 1], "int64"))


def classify(x):
    """The loss of a linear classifier on x."""
    return cross_entropy(linear(x, CLASSES))


def momentum(rate=0.1, **options):
    return paddle.optimizer.Momentum(rate, momentum=0.9, **options)


def adamw(clip_norm=None):
    """With its usual epsilon, Adam takes the same step however the gradient is scaled."""
    clip = nn.ClipGradByGlobalNorm(clip_norm) if clip_norm else None
    return paddle.optimizer.AdamW(0.02, epsilon=0.05, weight_decay=0.01, grad_clip=clip)
