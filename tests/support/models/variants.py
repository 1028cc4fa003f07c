"""The ways in which people spell attention and MLPs, for the tests of tensor parallelism."""

import paddle
from paddle import nn
from paddle.base.layer_helper import LayerHelper
from paddle.nn import functional

from support.feeds import BATCH
from support.models.parts import WIDTH, adamw, classify, cross_entropy, features, linear, momentum
from support.models.sequence import HEAD_SIZE, HEADS, HIDDEN, LENGTH, causal_attention

HEADS_FIRST = [0, 2, 1, 3]


def attend(query, key, value):
    scores = paddle.matmul(query, key, transpose_y=True) * HEAD_SIZE**-0.5
    return paddle.matmul(functional.softmax(scores), value).transpose(HEADS_FIRST)


def heads(x, count=HEADS):
    return x.reshape([0, 0, count, HEAD_SIZE]).transpose(HEADS_FIRST)


def output(mixed):
    return linear(mixed.reshape([0, 0, HIDDEN]), HIDDEN)


def feed_forward(x):
    return linear(functional.gelu(linear(x, 2 * HIDDEN)), HIDDEN)


def layer_with(attention, x=None):
    x = linear(features(LENGTH, HIDDEN) if x is None else x, HIDDEN)  # so that attention's input has a gradient
    x = x + attention(nn.LayerNorm(HIDDEN)(x))
    return classify(x + feed_forward(nn.LayerNorm(HIDDEN)(x))), adamw(clip_norm=1.0)


def masked_post_norm():
    mask = paddle.static.data("mask", [-1, 1, 1, LENGTH], "float32")
    layer = nn.TransformerEncoderLayer(HIDDEN, HEADS, 2 * HIDDEN, dropout=0.0, activation="gelu")
    return classify(layer(features(LENGTH, HIDDEN), mask)), adamw()


def fused_by_head():
    def attention(x):
        fused = linear(x, 3 * HIDDEN).reshape([0, 0, -1, 3 * HEAD_SIZE]).transpose(HEADS_FIRST)
        return output(attend(*paddle.split(fused, 3, axis=-1)))

    return layer_with(attention)


def fused_in_thirds():
    return layer_with(lambda x: output(attend(*map(heads, paddle.split(linear(x, 3 * HIDDEN), 3, axis=-1)))))


def fused_and_indexed():
    def attention(x):
        fused = linear(x, 3 * HIDDEN).reshape([0, 0, 3, HEADS, HEAD_SIZE]).transpose([2, 0, 3, 1, 4])
        return output(attend(fused[0], fused[1], fused[2]))

    return layer_with(attention)


def fused_and_sliced():
    """Fewer heads of key and value, so the sections differ in size."""

    def attention(x):
        fused, few = linear(x, 2 * HIDDEN), HEADS // 2
        key, value = (heads(part, few) for part in (fused[..., HIDDEN : -HIDDEN // 2], fused[..., -HIDDEN // 2 :]))
        return output(attend(heads(fused[..., :HIDDEN]), *(each.repeat_interleave(2, 1) for each in (key, value))))

    return layer_with(attention)


def fused_and_split_by_head():
    def attention(x):
        fused = linear(x, 2 * HIDDEN).reshape([0, 0, 2 * HEADS, HEAD_SIZE]).transpose(HEADS_FIRST)
        query, *shared = paddle.split(fused, [HEADS, HEADS // 2, -1], axis=1)
        return output(attend(query, *(each.repeat_interleave(2, 1) for each in shared)))

    return layer_with(attention)


def gate_with_up():
    def gated(x):
        gate, up = functional.dropout(linear(x, 4 * HIDDEN), 0.0).chunk(2, axis=-1)
        return linear(functional.silu(gate) * up, HIDDEN)

    return layer_with(gated)


def projected_then_fused():
    gate, up = linear(linear(features(), HIDDEN), 4 * HIDDEN).chunk(2, axis=-1)
    return cross_entropy(linear(functional.silu(gate) * up, WIDTH)), momentum()


def joined_branches():
    return layer_with(lambda x: linear(paddle.concat([linear(x, HIDDEN).tanh(), linear(x, HIDDEN // 2)], -1), HIDDEN))


def one_weight_in_thirds():
    def attention(x):
        weights = paddle.static.create_parameter([3 * HIDDEN, HIDDEN], "float32").chunk(3)
        return output(attend(*(heads(paddle.matmul(x, weight, transpose_y=True)) for weight in weights)))

    return layer_with(attention)


def measured_heads():
    """Every size comes from a `shape` op on a value that will be sharded, and a mask has a slope for each head."""

    def attention(x):
        query, key, value = (heads(linear(x, HIDDEN)) for _ in range(3))
        batch, count, length, size = (paddle.shape(query)[dim] for dim in range(4))
        slopes = paddle.linspace(0, 1, HEADS * LENGTH).reshape([1, HEADS, 1, LENGTH])
        scores = paddle.matmul(query, key, transpose_y=True).reshape([batch, count, length, length])
        scores = scores / count.astype("float32").detach() + slopes.expand([batch, count, length, length])
        mixed = paddle.matmul(functional.softmax(scores), value).transpose(HEADS_FIRST)
        return linear_from(mixed.reshape([batch, length, count * size]) * (value.numel() / x.numel()).detach(), HIDDEN)

    return layer_with(attention)


def linear_from(x, width):
    """For an input whose size Paddle does not know."""
    return nn.Linear(width, HIDDEN)(x)


def with_einsum():
    def attention(x):
        query, key, value = (linear(x, HIDDEN).reshape([0, 0, HEADS, HEAD_SIZE]) for _ in range(3))
        weights = functional.softmax(paddle.einsum("bqhd,bkhd->bhqk", query, key))
        return output(paddle.einsum("bhqk,bkhd->bqhd", weights, value))

    return layer_with(attention)


def inferred_heads():
    """The batch's size comes from a tensor and the heads are a -1, so Paddle knows neither."""

    def attention(x):
        batch = paddle.shape(x)[0]
        query, key, value = (linear(x, HIDDEN).reshape([batch, LENGTH, -1, HEAD_SIZE]) for _ in range(3))
        mask = paddle.static.data("mask", [-1, 1, 1, LENGTH])
        weights = functional.softmax(paddle.einsum("bqhd,bkhd->bhqk", query, key) + mask)
        return linear_from(paddle.einsum("bhqk,bkhd->bqhd", weights, value).reshape([batch, LENGTH, -1]), HIDDEN)

    return layer_with(attention)


def heads_in_the_batch():
    def attention(x):
        query, key, value = (heads(linear(x, HIDDEN)).reshape([-1, LENGTH, HEAD_SIZE]) for _ in range(3))
        mixed = paddle.bmm(functional.softmax(paddle.bmm(query, key.transpose([0, 2, 1]))), value)
        return output(mixed.reshape([-1, HEADS, LENGTH, HEAD_SIZE]).transpose(HEADS_FIRST))

    return layer_with(attention)


def grouped_queries():
    def shared(x):
        few = heads(linear(x, HIDDEN // 2), HEADS // 2)
        return few.unsqueeze(2).tile([1, 1, 2, 1, 1]).reshape([0, HEADS, LENGTH, HEAD_SIZE])

    return layer_with(lambda x: output(attend(heads(linear(x, HIDDEN)), shared(x), shared(x))))


def interleaved_groups():
    def shared(x):
        return paddle.repeat_interleave(heads(linear(x, HIDDEN // 2), HEADS // 2), 2, axis=1)

    return layer_with(lambda x: output(attend(heads(linear(x, HIDDEN)), shared(x), shared(x))))


def one_key_head():
    def shared(x):
        return linear(x, HEAD_SIZE).unsqueeze(1)

    return layer_with(lambda x: output(attend(heads(linear(x, HIDDEN)), shared(x), shared(x))))


def reshaped_with(sizes):
    def attention(x):
        leading = sizes(x)
        parts = (linear(x, HIDDEN).reshape([*leading, HEADS, HEAD_SIZE]).transpose(HEADS_FIRST) for _ in range(3))
        return linear(attend(*parts).reshape([*leading, HIDDEN]), HIDDEN)

    return attention


def inferred_batch():
    return layer_with(reshaped_with(lambda x: [-1, LENGTH]))


def run_time_sizes():
    return layer_with(reshaped_with(lambda x: [paddle.shape(x)[0], LENGTH]))


def fixed_batch():
    return layer_with(reshaped_with(lambda x: [BATCH, LENGTH]), paddle.static.data("x", [BATCH, LENGTH, HIDDEN]))


def parallel_branches():
    x = linear(features(LENGTH, HIDDEN), HIDDEN)
    normed = nn.LayerNorm(HIDDEN)(x)
    return classify(x + causal_attention(normed) + feed_forward(normed)), adamw()


def chain():
    x = features()
    for _ in range(5):
        x = paddle.tanh(linear(x, HIDDEN))
    return classify(x), paddle.optimizer.Lamb(0.02, epsilon=0.05)


def residual_without_norms():
    x = linear(features(), HIDDEN)
    for _ in range(2):
        x = x + feed_forward(x)
    return classify(x), momentum()


def product(op_type, x, y, **attributes):
    """The ops of Paddle 1.x, which no function makes any more."""
    helper = LayerHelper(op_type)
    out = helper.create_variable_for_type_inference("float32")
    helper.append_op(type=op_type, inputs={"X": x, "Y": y}, outputs={"Out": out}, attrs=attributes)
    return out


def old_mul():
    x = features(LENGTH, HIDDEN)
    for width in (2 * HIDDEN, HIDDEN):
        weight = paddle.static.create_parameter([x.shape[-1], width], "float32")
        x = paddle.tanh(product("mul", x, weight, x_num_col_dims=2, y_num_col_dims=1))
    return classify(nn.LayerNorm(HIDDEN)(x)), momentum()


def biased_pair():
    """Biases that start away from zero, so that one which is added twice shows at once."""
    x = features()
    for name, width in (("up", HIDDEN), ("down", WIDTH)):
        bias = paddle.ParamAttr(f"{name}.b", nn.initializer.Uniform(0.5, 1.0))
        x = paddle.tanh(linear(x, width, weight_attr=f"{name}.w", bias_attr=bias))
    return cross_entropy(x), momentum()


def clipped_pair():
    """The clip acts at every step."""
    return biased_pair()[0], momentum(grad_clip=nn.ClipGradByGlobalNorm(0.01))


def two_dropouts():
    """One between the column and the row, and one after them."""
    hidden = functional.dropout(paddle.tanh(linear(features(), 2 * HIDDEN)), 0.5)
    return cross_entropy(functional.dropout(linear(hidden, WIDTH), 0.5)), momentum()
