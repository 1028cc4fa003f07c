"""Dynamic-mode layers with their optimizers, and dynamic training as the oracle for `export_layer`."""

import numpy as np
import paddle
from paddle import nn, optimizer
from paddle.nn import functional
from paddle.static import InputSpec

VOCABULARY, SEQUENCE, HIDDEN, HEADS = 12, 4, 8, 2
TOKENS = [InputSpec([None, SEQUENCE], "int64"), InputSpec([None, SEQUENCE], "int64")]
ROWS = [InputSpec([None, 4], "float32", "x"), InputSpec([None, 1], "float32", "y")]


class Block(nn.Layer):
    """Its rotary tables are buffers that no state_dict holds, and its mask is one that it does."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(HIDDEN, HIDDEN, bias_attr=False) for _ in range(3))
        self.out, self.norm = nn.Linear(HIDDEN, HIDDEN), nn.LayerNorm(HIDDEN)
        self.up, self.down = nn.Linear(HIDDEN, 2 * HIDDEN), nn.Linear(2 * HIDDEN, HIDDEN)
        angles = np.outer(np.arange(SEQUENCE), [1, 0.1, 1, 0.1]).astype("float32")
        self.register_buffer("cos", paddle.to_tensor(np.cos(angles)), persistable=False)
        self.sin = paddle.to_tensor(np.sin(angles))
        self.register_buffer("mask", paddle.triu(paddle.full([SEQUENCE, SEQUENCE], -1e4), 1))

    def heads(self, x):
        return x.reshape([0, 0, HEADS, HIDDEN // HEADS]).transpose([0, 2, 1, 3])

    def rotated(self, x):
        first, second = paddle.split(x, 2, axis=-1)
        return x * self.cos + paddle.concat([-second, first], -1) * self.sin

    def forward(self, x):
        query, key = self.rotated(self.heads(self.query(x))), self.rotated(self.heads(self.key(x)))
        weights = functional.softmax(paddle.matmul(query, key, transpose_y=True) + self.mask)
        context = paddle.matmul(weights, self.heads(self.value(x)))
        x = self.norm(x + self.out(context.transpose([0, 2, 1, 3]).reshape([0, 0, HIDDEN])))
        return x + self.down(functional.gelu(self.up(x)))


class Decoder(nn.Layer):
    """With a tied weight, a frozen one, an unused one, and a constant that the trace captures."""

    def __init__(self):
        super().__init__()
        self.embedding, self.pooler = nn.Embedding(VOCABULARY, HIDDEN), nn.Linear(HIDDEN, 2)
        self.blocks = nn.LayerList([Block(), Block()])
        self.head = nn.Layer()
        self.head.weight = self.embedding.weight
        self.blocks[0].up.weight.stop_gradient = True
        self.constants = {"prior": paddle.to_tensor(np.linspace(0, 1, VOCABULARY, dtype="float32"))}

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        self.last_hidden = [x]
        logits = paddle.matmul(x, self.head.weight, transpose_y=True) + self.constants["prior"]
        return functional.cross_entropy(logits, labels), logits


class Regression(nn.Layer):
    def __init__(self, body=None, **settings):
        super().__init__()
        self.first, self.body = nn.Linear(4, 6, paddle.ParamAttr(**settings), False), body or nn.Tanh()
        self.last = nn.Linear(6, 1)

    def forward(self, x, y):
        return functional.mse_loss(self.last(self.body(self.first(x))), y)


def decoder():
    layer = Decoder()
    decayed = {each.name for each in layer.parameters() if each.ndim > 1}
    settings = {"weight_decay": 0.5, "apply_decay_param_fun": decayed.__contains__, "epsilon": 1e-2}
    clip = nn.ClipGradByGlobalNorm(0.5)
    return layer, TOKENS, optimizer.AdamW(0.05, parameters=layer.parameters(), grad_clip=clip, **settings)


def batches(inputs, count=3):
    random = np.random.default_rng(0)
    if inputs is TOKENS:
        return [
            dict(zip(("tokens", "labels"), random.integers(VOCABULARY, size=(2, 8, SEQUENCE)))) for _ in range(count)
        ]
    shapes = {spec.name: (8, *spec.shape[1:]) for spec in inputs}
    return [{name: random.normal(size=shape).astype("float32") for name, shape in shapes.items()} for _ in range(count)]


def train(layer, update, feeds):
    """In dynamic mode. Returns the losses."""
    losses = []
    for feed in feeds:
        result = layer(*map(paddle.to_tensor, feed.values()))
        loss = result[0] if isinstance(result, tuple) else result
        loss.backward()
        update.step()
        update.clear_grad()
        losses.append(loss.item())
    return losses


def weights(layer):
    return {key: tensor.numpy().copy() for key, tensor in layer.state_dict().items()}
