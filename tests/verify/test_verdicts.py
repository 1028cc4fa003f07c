"""Equal, different, or cannot tell: each verdict on small models that once got another."""

import json

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional
from paddle.static import data

from support import descs
from support.commands import invoke, passes, refusal, report, rewrite, run
from support.models import owned
from support.models.parts import adamw, classify, features, linear, momentum
from support.tamper import Tampered, by, having

REPLICATE = "--mesh", "dp=2", "-p", "data-parallel"
SHARE = *REPLICATE, "-p", "gradient-merge:steps=2"
SPLIT = "--mesh", "mp=2", "-p", "tensor-parallel"
EXIT_CODES = {"equal": 0, "different": 1, "cannot_tell": 2}


def verdict(expected, serial, job, *options):
    result = invoke("verify", serial, job, *options, "--format", "json")
    assert result.exit_code == EXIT_CODES[expected], result.output
    found = json.loads(result.stdout)
    assert (found["verdict"], found["ok"]) == (expected, expected == "equal")
    assert (found["reason"] is not None) == (expected == "cannot_tell")
    return found


def feeds_in(folder, **arrays):
    np.savez(folder / "feeds.npz", **arrays)
    return "--feeds", folder / "feeds.npz"


def contrastive(encode):
    def in_batch_negatives():
        scores = paddle.matmul(encode(linear(features(), 4)), linear(data("y", [-1, 8]), 4), transpose_y=True)
        return paddle.mean(paddle.logsumexp(scores, 1)), momentum()

    return in_batch_negatives


def run_by_paddle(x):
    return paddle.linalg.matrix_power(x.reshape([-1, 2, 2]), 2).reshape([-1, 4])


@pytest.mark.parametrize("encode", [paddle.tanh, functional.dropout, run_by_paddle], ids=lambda f: f.__name__)
def test_in_batch_negatives_differ_from_the_whole_batch(model, encode):
    serial = model(contrastive(encode))
    verdict("different", serial, rewrite(serial, *REPLICATE))
    verdict("equal", serial, rewrite(serial, "-p", "recompute"))


def subtracts_a_moving_mean():
    x, mean = features(), paddle.static.create_global_var([8], 0.0, "float32", True)
    centred = x - mean
    paddle.assign(0.5 * mean + x.mean(0), mean)
    return classify(centred), momentum()


@pytest.mark.parametrize("builder", [subtracts_a_moving_mean, owned.read_between_writes])
def test_state_that_follows_a_micro_batch_differs_and_the_warning_is_repeated(model, builder):
    found = verdict("different", model(builder), rewrite(model(builder), *SHARE))
    assert found["warnings"]
    assert not set(found["warnings"]) & set(found["notes"])


def test_agreement_in_spite_of_a_caveat_cannot_tell(model, tmp_path):
    """With equal samples, a micro-batch has the mean of the whole batch. The job's own warnings are not needed."""
    serial = model(subtracts_a_moving_mean)
    job = Tampered(rewrite(serial, *REPLICATE), tmp_path / "job")
    del job.manifest["warnings"]
    alike = feeds_in(tmp_path, x=np.ones((8, 8)), label=np.arange(8)[:, None])
    assert "agree on these batches, but may not" in verdict("cannot_tell", serial, job.save(), *alike)["reason"]
    assert run("verify", serial, job.folder, *alike, status=2).stdout.startswith("cannot tell: the two agree")


def time_major_dropout():
    steps = linear(features(3, 8), 8).transpose([1, 0, 2])
    dropped = functional.dropout(steps.reshape([-1, 8])).reshape([3, -1, 8]) + functional.dropout(steps)
    return classify(dropped.transpose([1, 0, 2])), momentum()


def drops_whole_samples():
    hidden = linear(features(), 8)
    return classify(hidden * paddle.floor(paddle.rand([paddle.shape(hidden)[0], 1]) + 0.7)), momentum()


@pytest.mark.parametrize("builder", [time_major_dropout, drops_whole_samples])
def test_draws_for_each_sample_are_put_together_for_the_whole_batch(model, builder):
    found = verdict("equal", model(builder), rewrite(model(builder), *SHARE))
    assert "micro-batch by micro-batch" not in found["summary"]


def test_one_draw_for_the_whole_batch_cannot_tell(model):
    def noisy_weights():
        weights = paddle.static.create_parameter([8, 8], "float32")
        return classify(paddle.matmul(features(), functional.dropout(weights))), momentum()

    found = verdict("cannot_tell", model(noisy_weights), rewrite(model(noisy_weights), *SHARE))
    assert "agree on these batches" in found["reason"]
    assert any("was given the one draw" in note for note in found["notes"])


def test_the_draws_of_an_op_that_paddle_runs_are_not_taken_for_rounding(model):
    def mixes():
        return classify(features() * paddle.distribution.Dirichlet(paddle.ones([8])).sample()), momentum()

    assert "draws random numbers" in refusal("verify", model(mixes), rewrite(model(mixes), "-p", "amp"))


def token_losses(**options):
    logits, labels = linear(features(6, 8), 4), data("labels", [-1, 6, 1], "int64")
    return functional.cross_entropy(logits, labels, **options)


def ignores_padding():
    return token_losses(ignore_index=0), momentum()


def selects_counted_tokens():
    """Only an ignored label, which is -100, gives a loss of 0."""
    losses = token_losses(reduction="none")
    return paddle.gather_nd(losses, paddle.nonzero(losses > 0)).mean(), momentum()


def divides_by_a_mask():
    mask = data("mask", [-1, 6, 1])
    return (token_losses(reduction="none") * mask).sum() / mask.sum(), momentum()


def selects_by_a_mask():
    return paddle.masked_select(
        token_losses(reduction="none"), data("mask", [-1, 6, 1]).astype("bool")
    ).mean(), momentum()


@pytest.mark.parametrize("builder", [ignores_padding, selects_counted_tokens, divides_by_a_mask, selects_by_a_mask])
def test_made_up_padding_shows_whether_micro_batches_count_by_their_tokens(model, builder):
    serial = model(builder)
    assert verdict("equal", serial, rewrite(serial, *SHARE))["notes"] == []
    unweighted = rewrite(serial, "-p", "gradient-merge:steps=2,avg=true")
    assert "the gradient that reaches the update" in verdict("different", serial, unweighted)["mismatch"]["problem"]


@pytest.mark.parametrize("builder", [ignores_padding, selects_counted_tokens])
def test_a_micro_batch_may_have_no_counted_token(model, tmp_path, builder):
    labels = np.full((8, 6, 1), 0 if builder is ignores_padding else -100)
    labels[2:, :3] = 1
    given = feeds_in(tmp_path, x=np.random.default_rng(0).normal(size=(8, 6, 8)), labels=labels)
    verdict("equal", model(builder), rewrite(model(builder), *SHARE), *given)


def summed(batch):
    def summed_likelihood():
        scores = functional.log_softmax(linear(data("x", [batch, 8]), 4))
        return functional.nll_loss(scores, data("label", [batch], "int64"), reduction="sum"), momentum(0.01)

    return summed_likelihood


@pytest.mark.parametrize("batch", [-1, 4], ids=["open", "fixed"])
def test_the_micro_batches_of_a_summed_loss_add_up(model, tmp_path, batch):
    serial = model(summed(batch))
    added, averaged = (rewrite(serial, "-p", f"gradient-merge:steps=2,avg={avg}") for avg in ("false", "true"))
    for job in (added, averaged, rewrite(serial, *SHARE)):
        verdict("equal", serial, job)
    halved = Tampered(averaged, tmp_path / "job")
    halved.set("scale", by("gradient-merge"), which=None, attributes={"scale": lambda scale: scale / 2})
    assert "0.5 times what it should be" in verdict("different", serial, halved.save())["mismatch"]["problem"]


def normalises_time_major_rows():
    """The micro-batches take turns in the rows that the layer sees first, and it is then called again."""
    norm, steps = nn.BatchNorm1D(8), linear(features(3, 8), 8, bias_attr=False).transpose([1, 0, 2])
    normalised = norm(steps.reshape([-1, 8])).reshape([3, -1, 8])
    return classify(norm(paddle.tanh(normalised).mean(0))), momentum()


@pytest.mark.parametrize("builder", ["convnet", normalises_time_major_rows])
def test_batch_norm_is_compared_micro_batch_by_micro_batch_and_the_verdict_says_so(model, builder):
    line = run("verify", model(builder), rewrite(model(builder), *SHARE)).stdout.splitlines()[0]
    assert line.startswith("verified")
    assert line.endswith("but batch norm was compared micro-batch by micro-batch")
    assert "batch norm" not in run("verify", model(builder), rewrite(model(builder), "-p", "recompute")).stdout


def test_batch_norm_hides_no_other_dependence_on_the_batch(model):
    serial = model(contrastive(lambda x: nn.BatchNorm1D(4)(x)))
    verdict("different", serial, rewrite(serial, *REPLICATE))


def test_a_fixed_batch_size_is_named_in_the_verdicts_line(model):
    def fixed_feeds():
        return paddle.mean((linear(data("x", [4, 8]), 2) - data("y", [4, 2])) ** 2 * data("gain", [1])), momentum()

    line = verdict("equal", model(fixed_feeds), rewrite(model(fixed_feeds), *SHARE))["summary"]
    assert line.endswith("fixes the batch size, so it was compared micro-batch by micro-batch")


def test_a_reshape_that_fixes_the_batch_size_is_found_by_running_it(model):
    def fixed_reshape():
        return paddle.mean(linear(features().reshape([4, 8]), 2) ** 2), momentum()

    result = invoke("verify", model(fixed_reshape), rewrite(model(fixed_reshape), *SHARE))
    assert "the file fixes the batch size" in result.stdout
    assert "compared 3 updates" in result.stdout


def test_a_fixed_batch_size_with_a_loss_that_is_no_mean_or_sum_cannot_tell(model):
    def masked_mean():
        mask = data("mask", [4, 1])
        return (linear(data("x", [4, 8]), 1) ** 2 * mask).sum() / mask.sum(), momentum()

    serial = model(masked_mean)
    assert "neither a mean nor a sum" in verdict("cannot_tell", serial, rewrite(serial, *REPLICATE))["reason"]


def test_no_noise_excuses_a_large_error_in_half_precision(model, tmp_path):
    """Angles in the thousands lose whole radians, in the job and under noise alike."""

    def large_angles():
        return classify(paddle.sin(linear(features(), 8))), momentum(1e-6)

    serial, random = model(large_angles), np.random.default_rng(0)
    job = rewrite(serial, "-p", "amp:init_loss_scaling=1")
    given = feeds_in(tmp_path, x=random.normal(size=(8, 8)) * 3000, label=np.arange(8)[:, None])
    assert "excuses no more than 25%" in verdict("cannot_tell", serial, job, *given)["reason"]
    verdict("equal", serial, job)


def overlap():
    """Made-up boxes are too small to overlap, and the clip then stops every gradient."""
    inside = paddle.clip(paddle.minimum(linear(features(), 2) + 300, data("box", [-1, 2])) - 50, min=0)
    return paddle.mean(1 - inside[:, 0] * inside[:, 1] / 1e5), momentum()


def test_gradients_that_are_all_zero_show_nothing(model, tmp_path):
    serial, job = model(overlap), rewrite(model(overlap), *REPLICATE)
    assert "a comparison of zeros shows nothing" in verdict("cannot_tell", serial, job)["reason"]
    verdict("equal", serial, job, *feeds_in(tmp_path, x=np.eye(8), box=np.full((8, 2), 400)))


def test_apply_writes_nothing_where_it_cannot_tell(model, tmp_path):
    arguments = "apply", model(overlap), *passes("amp"), "--verify", "-o", tmp_path / "job"
    result = run(*arguments, status=2)
    assert "cannot tell: every gradient" in result.stdout
    assert "was not written" in result.stderr
    assert json.loads(run(*arguments, "--format", "json", status=2).stdout)["verify"]["verdict"] == "cannot_tell"
    assert list(tmp_path.iterdir()) == []


def test_one_gradient_that_is_always_zero_is_named(model):
    def dead_branch():
        x = features()
        return classify(x + functional.relu(linear(x, 8) - 100)), momentum()

    found = verdict("equal", model(dead_branch), rewrite(model(dead_branch), *REPLICATE))
    assert any("linear_0" in note and "was zero in every update" in note for note in found["notes"])


def gradient_penalty():
    x = features()
    x.stop_gradient = False
    score = linear(paddle.tanh(linear(x, 8)), 1)
    (slope,) = paddle.static.gradients(score, x)
    return paddle.mean(score) + 2 * paddle.mean(slope * slope), momentum()


def test_a_gradient_penalty_is_compared_and_a_fault_in_it_shows(model, tmp_path):
    serial = model(gradient_penalty)
    assert verdict("equal", serial, rewrite(serial, "-p", "amp:init_loss_scaling=128"))["errors"]["gradient"] > 0
    job = Tampered(rewrite(serial, "-p", "amp:init_loss_scaling=128"), tmp_path / "job")
    job.set("scale", having("scale", 2.0), which=-1, attributes={"scale": 3.0})
    verdict("different", serial, job.save())


def test_so_is_one_whose_gradients_are_merged(model):
    """Paddle names the gradients of the second backward pass grad/grad/x@GRAD."""
    serial = model(gradient_penalty)
    assert verdict("equal", serial, rewrite(serial, "-p", "gradient-merge:steps=2"))["errors"]["gradient"] > 0


def fed_rate():
    loss, optimizer = classify(features()), momentum()
    optimizer._learning_rate_map[paddle.static.default_main_program()] = data("rate", [1])
    return loss, optimizer


@pytest.mark.parametrize("batch", [1, 4])
def test_every_replica_is_fed_the_same_learning_rate(model, batch):
    verdict("equal", model(fed_rate), rewrite(model(fed_rate), *SHARE), "--batch", batch)


def learned_temperature():
    scale = paddle.static.create_parameter([], "float32", default_initializer=nn.initializer.Constant(0.5))
    return classify(linear(paddle.tanh(linear(features(), 16)), 8) * paddle.exp(scale)), adamw(0.3)


@pytest.mark.parametrize("arguments", [SPLIT, SHARE, ("-p", "amp")], ids=" ".join)
def test_a_0d_parameter_behind_a_clip(model, arguments):
    verdict("equal", model(learned_temperature), rewrite(model(learned_temperature), *arguments))


def clipped_by_norm():
    return classify(paddle.tanh(linear(features(), 16))), momentum(grad_clip=nn.ClipGradByNorm(0.05))


def test_a_gradient_whose_clip_gives_another_layout_reaches_the_update(model):
    serial = model(clipped_by_norm)
    shards = "--shard", "linear_0.w_0=-,mp", "--shard", "clip_by_norm_1.tmp_0=-,-"
    job = rewrite(serial, *shards, *SPLIT)
    assert b"clip_by_norm_1.tmp_0.local.square" in (job / "rank0/main.pdmodel").read_bytes()
    verdict("equal", serial, job)


def test_every_broadcast_of_a_tensor_parallel_startup_is_needed(model, tmp_path):
    serial, job = model("gpt_dropout"), rewrite(model("gpt_dropout"), *SPLIT)
    startup = descs.load(job / "rank0/startup.pdmodel")
    count = sum(op.type == "broadcast" for op in startup.blocks[0].ops)
    problems = []
    for which in range(count):
        tampered = Tampered(job, tmp_path / str(which))
        tampered.drop("broadcast", by("tensor-parallel"), which=which, program="startup")
        problems.append(verdict("different", serial, tampered.save(), "--updates", 2)["mismatch"]["problem"])
    assert any("not those of one tensor" in problem for problem in problems)
    assert any("differs from its replica" in problem for problem in problems)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damaged_feeds_get_a_message_that_names_the_file(model, tmp_path, save):
    serial, path = model("line"), tmp_path / "feeds.npz"
    job = rewrite(serial, *REPLICATE)
    save(path, **np.load(serial / "feeds.npz"))
    intact = path.read_bytes()
    assert report("verify", serial, job, "--feeds", path)["ok"]
    method = intact.index(b"PK\1\2") + 10  # of compression, in the archive's directory
    for start, length in [(60, 40), (80, 8), (200, 40), (method, 1), (len(intact) - 22, 22)]:
        path.write_bytes(intact[:start] + b"\xff" * length + intact[start + length :])
        assert f"cannot read the feeds in {path}" in refusal("verify", serial, job, "--feeds", path)


@pytest.mark.parametrize("bucket", [0, 32])
def test_a_gradient_that_overflows_only_in_the_sum_of_the_replicas_lowers_the_loss_scale(model, bucket):
    def shifted():
        return linear(features() * 0.01, 1).mean(), momentum()  # the bias has a gradient of 1 on each replica

    specs = "amp:level=o2,init_loss_scaling=40000", f"data-parallel:bucket_mb={bucket}"
    serial = model(shifted)
    found = verdict("equal", serial, rewrite(serial, "--mesh", "dp=2", *passes(*specs)))
    assert any("the loss scale overflows" in note for note in found["notes"])


def test_indices_that_paddle_declares_as_floats_stay_integers(model):
    def most_frequent():
        hidden = linear(features(), 8)
        return classify(hidden + paddle.mode(hidden, 1)[0].unsqueeze(1)), momentum()

    found = verdict("equal", model(most_frequent), rewrite(model(most_frequent), "-p", "recompute"))
    assert "mode_grad has no kernel here, so Paddle ran it" in found["notes"]
