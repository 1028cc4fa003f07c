"""The options vocab and sequence of tensor-parallel."""

from collections import Counter

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional

from support import feeds
from support.cluster import Cluster
from support.commands import manifest_of, passes, refusal, report, rewrite, run
from support.compare import assert_trains_alike
from support.models import variants
from support.models.parts import linear, momentum
from support.models.sequence import HIDDEN, LENGTH, causal_attention

WORDS = 12
MESH = "--mesh", "mp=2"


def language_model(*, words=WORDS, tied=False, padding=None, loss=functional.cross_entropy, length=LENGTH):
    def builder():
        tokens, labels = (paddle.static.data(name, [-1, length], "int64") for name in ("tokens", "labels"))
        table = nn.Embedding(words, HIDDEN, padding_idx=padding)
        x = table(tokens) + paddle.static.create_parameter([HIDDEN], "float32")
        x = x + variants.feed_forward(nn.LayerNorm(HIDDEN)(x))
        x = nn.LayerNorm(HIDDEN)(x + causal_attention(nn.LayerNorm(HIDDEN)(x)) if length == LENGTH else x)
        logits = paddle.matmul(x, table.weight, transpose_y=True) if tied else linear(x, words)
        return loss(logits, labels), momentum(grad_clip=nn.ClipGradByGlobalNorm(0.5))

    return builder


def smoothed(logits, labels):
    targets = functional.label_smooth(functional.one_hot(labels, WORDS), epsilon=0.1)
    return functional.cross_entropy(logits, targets, soft_label=True)


def without_last_word(logits):
    return logits + paddle.to_tensor([0.0] * (WORDS - 1) + [-float("inf")])


def with_a_banned_word(logits, labels):
    return functional.cross_entropy(without_last_word(logits), labels, ignore_index=WORDS - 1)


def soft_with_a_banned_word(logits, labels):
    targets = 0.7 * functional.one_hot(labels % 5, WORDS) + 0.3 * functional.one_hot(labels % 5 + 6, WORDS)
    return functional.cross_entropy(without_last_word(logits), targets, soft_label=True)


def with_byte_labels(logits, labels):
    return functional.softmax_with_cross_entropy(logits, labels.unsqueeze(-1).astype("uint8")).mean()


MODELS = {
    "untied": language_model(),
    "tied, with padding": language_model(tied=True, padding=7),
    "ignored labels": language_model(
        loss=lambda logits, labels: functional.cross_entropy(logits, labels, ignore_index=8)
    ),
    "flattened": language_model(loss=lambda x, y: functional.cross_entropy(x.reshape([-1, WORDS]), y.reshape([-1]))),
    "soft labels": language_model(loss=smoothed),
    "a banned word": language_model(loss=with_a_banned_word),
    "soft labels, and a banned word": language_model(loss=soft_with_a_banned_word),
    "labels of one byte": language_model(loss=with_byte_labels),
}


def collectives(cluster):
    return {kind: count // feeds.STEPS for kind, count in Counter(call.kind for call in cluster.log).items()}


@pytest.mark.parametrize("name", MODELS)
def test_a_split_vocabulary_trains_alike_and_gathers_nothing(model, name):
    serial = model(MODELS[name])
    job = rewrite(serial, *MESH, "-p", "tensor-parallel:vocab=true")
    cluster = assert_trains_alike(serial, job)
    assert collectives(cluster).keys() == {"all_reduce"}
    assert manifest_of(job)["state"]["embedding_0.w_0"]["dims_mapping"] == [0, -1]
    assert not any(call.shape[-1:] == (WORDS // 2,) for call in cluster.log)
    assert report("check", job)["findings"] == []


@pytest.mark.parametrize("name", ["tied, with padding", "ignored labels"])
def test_both_options_combine_with_the_other_passes(model, name):
    serial, others = model(MODELS[name]), ["amp:level=o2,init_loss_scaling=64", "recompute", "sharding:stage=2"]
    specs = "tensor-parallel:vocab=true,sequence=true", *others, "gradient-merge:steps=2"
    job = rewrite(serial, "--mesh", "dp=2,mp=2", *passes(*specs), "--strict")
    assert_trains_alike(serial, job, "float16", mean_loss=False)
    assert report("check", job)["findings"] == []
    assert report("verify", serial, job, "--updates", 2)["ok"]


@pytest.mark.parametrize("soft", [False, True])
def test_a_cross_entropy_in_half_adds_up_more_words_than_half_can_count(model, soft):
    def builder():
        words, labels = 2**17, paddle.static.data("labels", [-1], "int64")
        logits = linear(nn.Embedding(words, 1)(labels), words)
        targets = functional.one_hot(labels, words) if soft else labels
        return functional.cross_entropy(logits, targets, soft_label=soft), momentum()

    serial, amp = model(builder), "amp:custom_white_list=softmax_with_cross_entropy,init_loss_scaling=64"
    job = rewrite(serial, *MESH, *passes("tensor-parallel:vocab=true,search=false", amp))
    batch = {"labels": np.array([3, 100_000])}
    assert Cluster(job).step(batch) == pytest.approx(Cluster(serial).step(batch), rel=2e-3)
    assert report("check", job)["findings"] == []


def test_another_loss_gets_gathered_logits_and_a_note(model):
    serial = model(language_model(loss=lambda logits, _: functional.log_softmax(logits).square().mean()))
    assert "the logits are gathered" in run("apply", serial, *MESH, "-p", "tensor-parallel:vocab=true").stderr
    assert_trains_alike(serial, rewrite(serial, *MESH, "-p", "tensor-parallel:vocab=true"))


@pytest.mark.parametrize(
    ("builder", "option", "words"),
    [
        (language_model(words=13), "vocab", "a vocabulary of 13, which mp=2 does not divide. Pad it to 14"),
        (language_model(length=5), "sequence", "sequences of 5, which mp=2 does not divide. Pad them to 6"),
        (language_model(length=-1), "sequence", "leaves the sequence length open"),
        ("mlp", "sequence", "no split layer has a result of the shape"),
    ],
)
def test_refusals(model, builder, option, words):
    assert words in refusal("apply", model(builder), *MESH, "-p", f"tensor-parallel:{option}=true")


def test_each_pair_scatters_once_in_each_direction(model):
    serial = model(MODELS["untied"])
    job = rewrite(serial, *MESH, "-p", "tensor-parallel:vocab=true,sequence=true")
    cluster = assert_trains_alike(serial, job)
    # Forward: the embedding and two pairs. Backward: two pairs and the output layer.
    assert collectives(cluster)["reduce_scatter"] == 6
    assert not any(call.kind == "all_reduce" and call.shape[1:] == (LENGTH, HIDDEN) for call in cluster.log)
    assert report("check", job)["findings"] == []


@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_saved_activations_stay_split(model, name):
    def activations(options):
        job = rewrite(model(name), *MESH, "-p", f"tensor-parallel:vocab=true{options}")
        return job, report("stats", job, "--batch", 64)["ranks"][0]["activation_bytes"]

    (job, split), (_, whole) = activations(",sequence=true"), activations("")
    serial = report("stats", model(name), "--batch", 64)["ranks"][0]["activation_bytes"]
    assert split < 0.6 * serial < whole
    assert_trains_alike(model(name), job)


def test_each_shard_of_the_sequence_gets_a_mask_of_its_own(model):
    job = rewrite(model("gpt_dropout"), *MESH, *passes("tensor-parallel:sequence=true", "recompute"))
    assert report("verify", model("gpt_dropout"), job, "--updates", 2)["ok"]
