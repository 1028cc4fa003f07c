"""Losses of every kind, on one small model and on batches whose shares count very different numbers of tokens.

Each function takes `Tokens`, and returns the loss.
"""

from typing import NamedTuple

import numpy as np
import paddle
from paddle.nn import functional

from support import feeds, models

LENGTH, WIDTH, CLASSES = 4, 8, 4
PAD = 0


class Tokens(NamedTuple):
    logits: object  # [batch, length, classes]
    labels: object  # [batch, length], with PAD where a token does not count
    weight: object  # of the last layer

    @property
    def each(self):
        """The loss of each token."""
        return functional.cross_entropy(self.logits, self.labels.unsqueeze(-1), reduction="none").squeeze(-1)

    @property
    def counted(self):
        return self.labels != PAD

    @property
    def mask(self):
        return self.counted.astype("float32")

    @property
    def flat(self):
        return functional.log_softmax(self.logits.reshape([-1, CLASSES])), self.labels.reshape([-1])

    @property
    def batch(self):
        return paddle.shape(self.logits)[0]

    @property
    def penalty(self):
        return self.weight.square().sum() * 0.1


def scalar(value):
    return paddle.static.create_parameter([1], "float32", default_initializer=paddle.nn.initializer.Constant(value))


def class_weights():
    return paddle.assign(np.array([0, 0.5, 3, 20], "float32"))


def masked_mean(t):
    return (t.each * t.mask).sum() / t.mask.sum()


def ignore_index(t):
    return functional.cross_entropy(t.logits, t.labels.unsqueeze(-1), ignore_index=PAD)


def selected(t):
    return paddle.masked_select(t.each, t.counted)


def gathered(t):
    return paddle.gather(t.each.reshape([-1]), paddle.nonzero(t.counted.reshape([-1])).reshape([-1])).mean()


def time_major(t):
    logits, labels = t.logits.transpose([1, 0, 2]), t.labels.transpose([1, 0])
    return functional.cross_entropy(logits.reshape([-1, CLASSES]), labels.reshape([-1, 1]), ignore_index=PAD)


def picked_by_number(t):
    return t.logits[:, 0][paddle.arange(t.batch), t.labels[:, 0]].square().mean()


def uncertainty(t):
    log_variance = scalar(0.3)
    return (paddle.exp(-log_variance) * ignore_index(t) + log_variance).sum()


def selected_share(t):
    values = selected(t)
    return values.sum() / (paddle.shape(values)[0].astype("float32") + 1)


def in_batch(t):
    rows = t.logits.mean(1)
    return functional.cross_entropy(paddle.matmul(rows, rows, transpose_y=True), paddle.arange(t.batch).unsqueeze(-1))


def stored_mean(t):
    seen = paddle.static.create_global_var([1], 0.0, "float32", persistable=True)
    paddle.assign(seen * 0.9 + t.logits.mean().reshape([1]), seen)
    return t.each.mean()


def annealed(t):
    step = paddle.increment(paddle.static.create_global_var([1], 0.0, "float32", persistable=True))
    return (t.each.mean() + step * 0.3 * t.logits.square().mean()).sum()


MEANS = {
    "mean": lambda t: t.each.mean(),
    "mean of sums": lambda t: t.each.sum(1).mean() + t.penalty,
    "sum over the batch size": lambda t: t.each.sum() / t.batch.astype("float32"),
    "batchmean": lambda t: functional.kl_div(t.flat[0], functional.one_hot(t.flat[1], CLASSES), "batchmean"),
    "mean of each sample's masked mean": lambda t: ((t.each * t.mask).sum(1) / (t.mask.sum(1) + 1)).mean(),
    "einsum": lambda t: paddle.einsum("btc,btc->b", t.logits, t.logits).mean(),
    "two views joined": lambda t: paddle.concat([t.logits, t.logits * 2]).square().mean(),
    "picked by number": picked_by_number,
    "taken along an axis": lambda t: paddle.take_along_axis(t.logits, t.labels.unsqueeze(-1), 2, False).square().mean(),
}
# Exact under any mesh and any number of micro-steps.
WEIGHTED = {
    "sum": lambda t: t.each.sum() * 0.1,
    "sum in the op": lambda t: functional.nll_loss(*t.flat, reduction="sum"),
    "sum and penalty": lambda t: t.each.sum() * 0.1 + t.penalty,
    "sum and mean": lambda t: t.each.sum() * 0.1 + t.logits.square().mean(),
    "masked mean": masked_mean,
    "ignore_index": ignore_index,
    "class weights": lambda t: functional.cross_entropy(t.logits, t.labels.unsqueeze(-1), class_weights()),
    # Paddle's CPU kernel writes out of bounds for a label that is ignore_index, so PAD has a weight of 0 instead.
    "nll_loss": lambda t: functional.nll_loss(*t.flat, class_weights()),
    "epsilon": lambda t: (t.each * t.mask).sum() / (t.mask.sum() + 1e-8) + 1,
    "over the positives": lambda t: t.each.sum() / t.counted.astype("int64").sum().clip(min=1).astype("float32"),
    "ratio of means": lambda t: (t.each * t.mask).mean() / t.mask.mean(),
    "normalised weights": lambda t: (t.each * (t.mask / t.mask.sum())).sum(),
    "masked_select": lambda t: selected(t).mean(),
    "sum of a selection": lambda t: selected(t).sum() * 0.1,
    "share of a selection": selected_share,
    "boolean index": lambda t: t.each[t.counted].mean(),
    "selected rows": lambda t: functional.cross_entropy(t.logits[t.counted], t.labels[t.counted]),
    "gather": gathered,
    "time major": time_major,
    "masked mean and penalty": lambda t: masked_mean(t) + t.penalty,
    "selection and penalty": lambda t: paddle.add_n([selected(t).mean(), t.penalty]),
    "one count for two terms": lambda t: ignore_index(t) + ignore_index(t._replace(logits=t.logits * 2)) * 0.5,
    "learned weight": uncertainty,
}
# Exact across replicas. One accumulator cannot hold terms with different counts.
SEVERAL_COUNTS = {
    "masked mean and mean": lambda t: ignore_index(t) + t.logits.square().mean(),
    "two masks": lambda t: masked_mean(t) + paddle.masked_select(t.each, t.labels > 1).mean(),
}
# With the op that the warning names.
MIXING = {
    "in-batch negatives": (in_batch, "matmul_v2"),
    "hard examples": (lambda t: paddle.topk(t.each.reshape([-1]), 3)[0].mean(), "top_k_v2"),
    "root of a mean": (lambda t: t.each.mean().sqrt(), "sqrt"),
    "largest": (lambda t: t.each.max(), "reduce_max"),
    "centred": (lambda t: (t.logits - t.logits.mean(0)).square().mean(), "elementwise_sub"),
    "dice": (lambda t: (t.each * t.mask).sum() / t.each.sum(), "elementwise_div"),
    "neighbours": (lambda t: (t.logits * paddle.roll(t.logits, 1, 0)).mean(), "roll"),
    "softmax over the batch": (lambda t: (functional.softmax(t.each, 0) * t.each).sum(), "softmax"),
    "spread by a reshape": (lambda t: t.each.reshape([2, -1]).prod(0).mean(), "reshape2"),
    "weighted by position": (lambda t: (t.each.mean(1) * paddle.arange(t.batch).astype("float32")).mean(), "mul"),
    "one draw for all": (lambda t: t.each.mean() * paddle.rand([]), "uniform_random"),
    "unknown op": (lambda t: paddle.logcumsumexp(t.each, 0).mean(), "logcumsumexp"),
    "stored statistic": (stored_mean, "assign"),
}


def model(loss, optimizer=lambda: paddle.optimizer.Momentum(0.05)):
    def builder():
        x = paddle.static.data("x", [-1, LENGTH, WIDTH])
        labels = paddle.static.data("labels", [-1, LENGTH], "int64")
        hidden = paddle.nn.Linear(2 * WIDTH, WIDTH)(paddle.tanh(paddle.nn.Linear(WIDTH, 2 * WIDTH)(x)))
        last = paddle.nn.Linear(WIDTH, CLASSES)
        return loss(Tokens(last(hidden + x), labels, last.weight)), optimizer()

    return builder


def uneven_labels(random):
    """[step, batch, length]. A quarter of each batch has no counted token, and the rest has more and more."""
    density = np.maximum(np.linspace(-0.4, 1, feeds.BATCH), 0)
    density = np.stack([np.roll(density, step * feeds.BATCH // 4) for step in range(feeds.STEPS)])[..., None]
    shape = feeds.STEPS, feeds.BATCH, LENGTH
    return random.integers(1, CLASSES, shape) * (random.random(shape) < density)


def export(builder, folder):
    """As `models.export`, with uneven labels."""
    saved = dict(np.load(models.export(builder, folder) / "feeds.npz"))
    np.savez(folder / "feeds.npz", **saved | {"labels": uneven_labels(np.random.default_rng(0))})
    return folder
