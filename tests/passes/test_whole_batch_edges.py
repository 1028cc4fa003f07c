"""Losses and hooks that look as if shares could stand in for the whole batch, and exact ones that look otherwise."""

import paddle
import pytest
from paddle.nn import functional

from support import compare
from support.commands import passes, report, rewrite, run
from support.models import losses

REPLICAS = ["--mesh", "dp=4", *passes("data-parallel")]
MICRO_STEPS = passes("gradient-merge:steps=4")
HALF = "amp:level=o2,init_loss_scaling=128"


def whole_part(value):
    return value.astype("int32").astype("float32")


def hooked(hook):
    """The hook takes the gradient of the logits and the tokens."""

    def loss(t):
        mean, optimizer = t.each.mean(), paddle.optimizer.Momentum(0.05)
        pairs, block = optimizer.backward(mean), mean.block
        gradient, end = block.var(t.logits.grad_name), len(block.ops)
        at = 1 + max(i for i, op in enumerate(block.ops) if gradient.name in op.output_arg_names)
        paddle.assign(hook(gradient, t), gradient)
        for offset in range(len(block.ops) - end):
            op = block.ops[end + offset]
            inputs = {slot: op.input(slot) for slot in op.input_names}
            outputs = {slot: op.output(slot) for slot in op.output_names}
            block._insert_op(at + offset, type=op.type, inputs=inputs, outputs=outputs, attrs=op.all_attrs())
            block._remove_op(end + offset + 1)
        optimizer.apply_gradients(pairs)
        return mean

    return lambda: losses.model(loss)()[0]


def soft_labels(t):
    labels = functional.one_hot(t.flat[1], losses.CLASSES) * 0.8 + 0.05
    return functional.cross_entropy(t.flat[0], labels, losses.class_weights(), soft_label=True)


EXACT = {
    "a rounded batch size": losses.model(lambda t: t.each.sum() / whole_part(t.batch.astype("float32") * 0.4) / 10),
    "soft labels with class weights": losses.model(soft_labels),
    "index_sample": losses.model(lambda t: paddle.index_sample(t.logits[:, 0], t.labels[:, :1]).square().mean()),
    "a hook that masks": hooked(lambda gradient, t: gradient * t.mask.unsqueeze(-1)),
    "a hook within each sample": hooked(lambda gradient, _: gradient - gradient.mean(1, keepdim=True)),
}
# With the op that the warning names.
MIXING = {
    "a rounded mean": (losses.model(lambda t: t.each.mean() + t.penalty * whole_part(t.mask.mean() * 3)), "cast"),
    "any token": (
        losses.model(lambda t: t.each.mean() + t.penalty * t.mask.sum().astype("bool").astype("float32")),
        "cast",
    ),
    "regrouped": (losses.model(lambda t: t.each.transpose([1, 0]).reshape([-1, 8]).max(1).mean()), "reshape2"),
    "a hook that centres": (hooked(lambda gradient, _: gradient - gradient.mean(0)), "elementwise_sub"),
    "a hook that reverses": (hooked(lambda gradient, _: gradient.flip(0)), "flip"),
    "a hook with a statistic": (hooked(lambda gradient, t: gradient * t.mask.mean()), "elementwise_mul"),
    "a hook with the batch size": (hooked(lambda gradient, t: gradient / t.batch.astype("float32")), "elementwise_div"),
    "a hook with one draw": (hooked(lambda gradient, _: gradient * paddle.rand([losses.CLASSES])), "uniform_random"),
    "a hook that quantises": (hooked(lambda gradient, _: whole_part(gradient * 500) / 500), "cast"),
}


@pytest.mark.parametrize("name", EXACT)
def test_it_is_exact_and_gets_no_warning(tmp_path, name):
    serial = losses.export(EXACT[name], tmp_path)
    for split in (REPLICAS, MICRO_STEPS):
        compare.assert_trains_alike(serial, rewrite(serial, "--strict", *split), mean_loss=False)


@pytest.mark.parametrize("name", MIXING)
def test_it_gets_one_warning_that_names_the_op(tmp_path, name):
    builder, op = MIXING[name]
    (warning,) = report("apply", losses.export(builder, tmp_path), *REPLICAS, "--stat")["warnings"]
    assert op in warning.partition("(")[0]


def test_a_hook_is_followed_through_the_casts_of_amp(tmp_path):
    arguments = "--mesh", "dp=2", *passes(HALF, "recompute", "data-parallel"), "--stat"
    assert report("apply", losses.export(MIXING["a hook that centres"][0], tmp_path / "a"), *arguments)["warnings"]
    assert not report("apply", losses.export(EXACT["a hook that masks"], tmp_path / "b"), *arguments)["warnings"]


def test_the_epsilon_of_a_micro_step_with_nothing_to_count_does_not_overflow(tmp_path):
    serial = losses.export(losses.model(lambda t: t.each.sum() / (t.mask.sum() + 1e-6) + t.penalty), tmp_path)
    job = rewrite(serial, "--strict", "--mesh", "dp=2", *passes(HALF, "data-parallel", "gradient-merge:steps=4"))
    compare.assert_trains_alike(serial, job, "float16", mean_loss=False)


def test_verify_lets_the_forward_pass_move_a_parameter_in_a_step_that_overflows(tmp_path):
    def shrinks():
        layer = paddle.nn.Linear(8, 8)
        paddle.assign(layer.weight * 0.9, layer.weight)
        return layer(paddle.static.data("x", [-1, 8])).square().mean(), paddle.optimizer.SGD(0.1)

    serial = losses.models.export(shrinks, tmp_path)
    run("verify", serial, rewrite(serial, *passes(HALF)))
