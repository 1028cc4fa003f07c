"""The benchmark's GPT: narrow, since a rewrite's work goes by the ops and not by their sizes.

python model.py LAYERS FOLDER
"""

import sys
from pathlib import Path

import paddle
from paddle import nn
from paddle.nn import functional

WIDTH, HEADS, WORDS, LENGTH, BATCH, DROPOUT = 16, 4, 64, 8, 8, 0.1


class Layer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norms = nn.LayerList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)])
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def __call__(self, x):
        x = x + functional.dropout(self.out(self.attend(self.norms[0](x))), DROPOUT)
        return x + functional.dropout(self.down(functional.gelu(self.up(self.norms[1](x)))), DROPOUT)

    def attend(self, x):
        query, key, value = (by_head(project(x)) for project in (self.query, self.key, self.value))
        scores = paddle.matmul(query, key, transpose_y=True) * (WIDTH // HEADS) ** -0.5
        attended = paddle.matmul(functional.dropout(functional.softmax(scores), DROPOUT), value)
        return attended.transpose([0, 2, 1, 3]).reshape([0, 0, WIDTH])


def by_head(x):
    return x.reshape([0, 0, HEADS, WIDTH // HEADS]).transpose([0, 2, 1, 3])


class AdamW(paddle.optimizer.AdamW):
    def __init__(self):
        super().__init__(1e-3, grad_clip=nn.ClipGradByGlobalNorm(1.0))

    def _update_param_device_map(self, pairs, block):
        """No op here names a device, and Paddle's search for one takes ten minutes at 480 layers."""


def declare_feeds():
    return {name: paddle.static.data(name, [BATCH, LENGTH], "int64") for name in ("tokens", "positions", "labels")}


def loss_of(feeds, layers, wrap=lambda layer: layer):
    x = nn.Embedding(WORDS, WIDTH)(feeds["tokens"]) + nn.Embedding(LENGTH, WIDTH)(feeds["positions"])
    for _ in range(layers):
        x = wrap(Layer())(x)
    logits = nn.Linear(WIDTH, WORDS, bias_attr=False)(nn.LayerNorm(WIDTH)(x))
    return functional.softmax_with_cross_entropy(logits, feeds["labels"].unsqueeze(-1)).mean()


def save(layers, folder):
    paddle.enable_static()
    AdamW().minimize(loss_of(declare_feeds(), layers))
    folder.mkdir(parents=True, exist_ok=True)
    programs = {"startup": paddle.static.default_startup_program(), "main": paddle.static.default_main_program()}
    for title, program in programs.items():
        (folder / f"{title}.pdmodel").write_bytes(program.desc.serialize_to_string())


if __name__ == "__main__":
    save(int(sys.argv[1]), Path(sys.argv[2]))
