"""Models of token sequences."""

import functools

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

from support.models.parts import adamw, classify, cross_entropy, features, linear, momentum

VOCABULARY, LENGTH, HIDDEN, HEADS, LAYERS = 24, 6, 16, 4, 2
HEAD_SIZE = HIDDEN // HEADS


def tokens():
    return paddle.static.data("tokens", [-1, LENGTH], "int64")


def causal_attention(x, position=lambda heads: heads, **options):
    query, key, value = (
        linear(x, HIDDEN, **options).reshape([0, 0, HEADS, HEAD_SIZE]).transpose([0, 2, 1, 3]) for _ in range(3)
    )
    scores = paddle.matmul(position(query), position(key), transpose_y=True) * HEAD_SIZE**-0.5
    future = paddle.triu(paddle.full([LENGTH, LENGTH], -1e4), diagonal=1)
    mixed = paddle.matmul(functional.softmax(scores + future), value)
    return linear(mixed.transpose([0, 2, 1, 3]).reshape([0, 0, HIDDEN]), HIDDEN, **options)


def gpt(drop=lambda x: x, layers=LAYERS):
    """The output layer shares the embedding's table."""
    embedding = nn.Embedding(VOCABULARY, HIDDEN)
    x = embedding(tokens()) + paddle.static.create_parameter([LENGTH, HIDDEN], "float32")
    for _ in range(layers):
        x = x + drop(causal_attention(nn.LayerNorm(HIDDEN)(x)))
        x = x + drop(linear(functional.gelu(linear(nn.LayerNorm(HIDDEN)(x), 2 * HIDDEN)), HIDDEN))
    logits = paddle.matmul(nn.LayerNorm(HIDDEN)(x), embedding.weight, transpose_y=True)
    return cross_entropy(logits), adamw(clip_norm=1.1)


def gpt_dropout():
    """New masks at every step, so no two runs agree."""
    return gpt(drop=nn.Dropout(0.2))


def gpt_fixed_dropout():
    """Each dropout has a fixed seed, so two runs on the same batches agree."""

    def drop(x):
        dropped = functional.dropout(x, 0.2)
        ops = paddle.static.default_main_program().global_block().ops
        ops[-1]._set_attr("fix_seed", True)
        ops[-1]._set_attr("seed", len(ops))
        return dropped

    return gpt(drop)


def rms_norm(x):
    gain = paddle.static.create_parameter([HIDDEN], "float32", default_initializer=nn.initializer.Constant(1.0))
    return x * paddle.rsqrt(paddle.mean(x * x, axis=-1, keepdim=True) + 1e-5) * gain


def rotary(heads):
    angles = np.outer(np.arange(LENGTH), 0.1 ** np.arange(HEAD_SIZE // 2)).astype("float32")
    cos, sin = paddle.assign(np.cos(angles)), paddle.assign(np.sin(angles))
    real, imaginary = paddle.split(heads, 2, axis=-1)
    return paddle.concat([real * cos - imaginary * sin, real * sin + imaginary * cos], axis=-1)


def llama():
    x = nn.Embedding(VOCABULARY, HIDDEN)(tokens())
    for _ in range(LAYERS):
        x = x + causal_attention(rms_norm(x), rotary, bias_attr=False)
        normed = rms_norm(x)
        gate, up = (linear(normed, 2 * HIDDEN, bias_attr=False) for _ in range(2))
        x = x + linear(functional.silu(gate) * up, HIDDEN, bias_attr=False)
    return cross_entropy(linear(rms_norm(x), VOCABULARY, bias_attr=False)), adamw(clip_norm=1.45)


def sparse_embedding():
    """The table's gradient is SELECTED_ROWS."""
    x = nn.Embedding(VOCABULARY, HIDDEN, sparse=True)(tokens())
    return classify(paddle.tanh(x.mean(axis=1))), paddle.optimizer.SGD(0.5)


def transformer():
    target = paddle.static.data("target", [-1, LENGTH, HIDDEN], "float32")
    layers = nn.Transformer(HIDDEN, HEADS, 1, 1, 2 * HIDDEN, dropout=0.0, activation="gelu")
    return classify(layers(features(LENGTH, HIDDEN), target)), adamw()


def lstm():
    states, _ = nn.LSTM(HIDDEN, HIDDEN)(features(LENGTH, HIDDEN))
    return classify(states.mean(axis=1)), momentum()


def gru():
    states, _ = nn.GRU(HIDDEN, HIDDEN, direction="bidirect")(features(LENGTH, HIDDEN))
    return classify(states.mean(axis=1)), momentum()


BUILDERS = [gpt, gpt_dropout, gpt_fixed_dropout, llama, sparse_embedding, transformer, lstm, gru]


@functools.cache
def deep_gpt(layers):
    return functools.partial(gpt, layers=layers)
