"""Dynamic-mode models, written as their users write them. Most take tokens and labels, and return the loss."""

import paddle
import paddle.nn.functional as F
from paddle import nn

VOCAB, HIDDEN, HEADS = 12, 8, 2


class Encoder(nn.Layer):
    """Paddle's own transformer layers, a padding mask, and a loss that ignores the padding."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCAB, HIDDEN), nn.Embedding(16, HIDDEN)
        layer = nn.TransformerEncoderLayer(HIDDEN, HEADS, 16, 0.0, "gelu", normalize_before=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(HIDDEN, VOCAB)

    def forward(self, tokens, labels):
        x = self.words(tokens) + self.places(paddle.arange(tokens.shape[1]))
        logits = self.head(self.encoder(x, (tokens != 0)[:, None, None, :]))
        return F.cross_entropy(logits.reshape([-1, VOCAB]), labels.reshape([-1]), ignore_index=0)


class Block(nn.Layer):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.gain = attend, self.create_parameter([HIDDEN], default_initializer=nn.initializer.Constant(1))
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN, bias_attr=False), nn.Linear(HIDDEN, HIDDEN)
        self.gate, self.up, self.down = nn.Linear(HIDDEN, 16), nn.Linear(HIDDEN, 16), nn.Linear(16, HIDDEN)
        self.register_buffer("angles", paddle.outer(paddle.arange(16.0), paddle.to_tensor([1, 0.1, 1, 0.1])))

    def rotate(self, x):
        angles, half = self.angles[: x.shape[1]].unsqueeze([0, 2]), x.shape[-1] // 2
        return x * angles.cos() + paddle.concat([-x[..., half:], x[..., :half]], -1) * angles.sin()

    def forward(self, x):
        batch, length, _ = x.shape
        normed = x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
        q, k, v = self.qkv(normed).reshape([batch, length, HEADS, 3 * HIDDEN // HEADS]).chunk(3, -1)
        x = x + self.out(self.attend(self.rotate(q), self.rotate(k), v).reshape([batch, length, HIDDEN]))
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def by_masked_fill(q, k, v):
    q, k, v = (each.transpose([0, 2, 1, 3]) for each in (q, k, v))
    future = paddle.ones([q.shape[2], q.shape[2]]).triu(1).astype("bool")
    scores = (q @ k.transpose([0, 1, 3, 2]) / 2).masked_fill(future, float("-inf"))
    return (F.softmax(scores) @ v).transpose([0, 2, 1, 3])


def by_paddle(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Decoder(nn.Layer):
    """As LLaMA, with a tied embedding and shifted labels."""

    def __init__(self, attend, loss):
        super().__init__()
        self.words, self.blocks = nn.Embedding(VOCAB, HIDDEN), nn.Sequential(Block(attend), Block(attend))
        self.loss = loss

    def forward(self, tokens, labels):
        logits = paddle.matmul(self.blocks(self.words(tokens)), self.words.weight, transpose_y=True)
        return self.loss(logits[:, :-1], labels[:, 1:])


def selected(logits, labels):
    each = F.cross_entropy(logits, labels.unsqueeze(2), reduction="none", ignore_index=0)
    return each[each > 0].mean()


def masked(logits, labels):
    mask = (labels > 0).astype("float32")
    return (F.cross_entropy(logits, labels.unsqueeze(2), reduction="none").squeeze(2) * mask).sum() / mask.sum()


def weighted(logits, labels):
    weights = paddle.arange(1, VOCAB + 1).astype("float32")
    return F.cross_entropy(logits.reshape([-1, VOCAB]), labels.flatten(), weights, ignore_index=0)


class Tagger(nn.Layer):
    """The stored training sample."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCAB, 4, weight_attr="words")
        self.body = nn.Sequential(nn.Linear(4, 8, "up", False), nn.GELU(), nn.Linear(8, 4, "down", False))

    def forward(self, tokens, labels):
        x = self.body(self.words(tokens)).reshape([paddle.shape(tokens)[0] * 5, 4])
        logits = paddle.matmul(x, self.words.weight, transpose_y=True)
        return F.cross_entropy(logits, labels.flatten(), ignore_index=0)


class Reader(nn.Layer):
    """The stored inference sample, which takes images."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.rows = nn.Conv2D(4, 2, 3), nn.BatchNorm2D(2), nn.LSTM(16, 3)
        self.head = nn.Linear(3, 2)

    def forward(self, x):
        rows = self.rows(self.norm(self.conv(x)).flatten(2))[0]
        return self.head(rows[:, -1] * paddle.to_tensor([1.0, 2.0, 3.0]))


MODELS = {
    "encoder": Encoder,
    "masked_fill": lambda: Decoder(by_masked_fill, masked),
    "scaled_dot_product": lambda: Decoder(by_paddle, selected),
    "weighted": lambda: Decoder(by_paddle, weighted),
}
