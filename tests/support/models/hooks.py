"""Models that do more with their gradients than hand them to an optimizer."""

import functools

import paddle
from paddle import nn

from support.models.parts import WIDTH, classify, features, linear, momentum

# What a hook makes of a gradient, given the activation. The gradient's elements are about 0.02.
LINEAR_HOOKS = {
    "reversal": lambda gradient, _: gradient * -0.5,
    "mask": lambda gradient, value: gradient * (value > 0).astype("float32"),
    "centring": lambda gradient, _: gradient - gradient.mean(axis=-1, keepdim=True),
}
OTHER_HOOKS = {
    "clip": lambda gradient, _: paddle.clip(gradient, -0.01, 0.01),
    "bias": lambda gradient, _: gradient + 0.01,
    "decay": lambda gradient, value: gradient + value * 0.02,
    "product": lambda gradient, _: gradient * gradient * 20,
    "normalise": lambda gradient, _: gradient / (paddle.linalg.norm(gradient, axis=-1, keepdim=True) * 10),
    "unknown": lambda gradient, _: paddle.atan2(gradient, paddle.full_like(gradient, 0.05)) * 0.02,
}


def _two_layers():
    hidden = paddle.tanh(linear(features(), WIDTH))
    return hidden, classify(hidden)


def _gradient_of(value):
    return value.block.var(value.grad_name)


def _after_its_writer(gradient, work):
    """Put the ops that `work` appends into the backward pass, right after the gradient is complete."""
    block = gradient.block
    end = len(block.ops)
    at = max(i for i, op in enumerate(block.ops) if gradient.name in op.output_arg_names) + 1
    work()
    for offset in range(len(block.ops) - end):
        op = block.ops[end + offset]
        inputs = {slot: op.input(slot) for slot in op.input_names}
        outputs = {slot: op.output(slot) for slot in op.output_names}
        block._insert_op(at + offset, type=op.type, inputs=inputs, outputs=outputs, attrs=op.all_attrs())
        block._remove_op(end + offset + 1)


def add_hook(name, value):
    gradient, hook = _gradient_of(value), (LINEAR_HOOKS | OTHER_HOOKS)[name]
    _after_its_writer(gradient, lambda: paddle.assign(hook(gradient, value), gradient))


@functools.cache
def hooked(name):
    def builder():
        (hidden, loss), optimizer = _two_layers(), momentum()
        pairs = optimizer.backward(loss)
        add_hook(name, hidden)
        optimizer.apply_gradients(pairs)
        return loss

    return builder


def error_clip():
    """Paddle's own clip of an activation's gradient, which works in place."""
    hidden, loss = _two_layers()
    hidden.error_clip = nn.clip.ErrorClipByValue(0.01)
    return loss, momentum()


def partly_by_hand():
    (_, loss), optimizer = _two_layers(), momentum()
    pairs = optimizer.backward(loss)
    optimizer.apply_gradients(pairs[:2])
    for parameter, gradient in pairs[2:]:
        paddle.assign(parameter - 0.1 * gradient, parameter)
    return loss


@functools.cache
def recorded(when):
    """State follows the mean size of an activation's gradient: in the backward pass, or after the update."""

    def builder():
        (hidden, loss), optimizer = _two_layers(), momentum()
        saliency = paddle.static.create_global_var([WIDTH], 0.0, "float32", persistable=True, name="saliency")
        pairs, gradient = optimizer.backward(loss), _gradient_of(hidden)

        def record():
            paddle.assign(0.9 * saliency + gradient.abs().mean(axis=0), saliency)

        if when == "during":
            _after_its_writer(gradient, record)
        optimizer.apply_gradients(pairs)
        if when == "after":
            record()
        return loss

    return builder


def copied():
    """State holds a gradient itself, through ops that are all linear."""
    (hidden, loss), optimizer = _two_layers(), momentum()
    last = paddle.static.create_global_var([WIDTH], 0.0, "float32", persistable=True, name="saliency")
    pairs = optimizer.backward(loss)
    paddle.assign(_gradient_of(hidden).sum(axis=0), last)
    optimizer.apply_gradients(pairs)
    return loss


def gradient_penalty():
    """The loss holds a gradient, so one backward pass runs before the loss's own."""
    x = features()
    x.stop_gradient = False
    score = linear(paddle.tanh(linear(x, WIDTH)), 1)
    (slope,) = paddle.static.gradients(score, x)
    return score.mean() + paddle.square(paddle.square(slope).sum(axis=1) - 1).mean(), momentum(0.01)


def error_clip_in_float64():
    hidden = paddle.tanh(linear(features(), WIDTH).astype("float64"))
    hidden.error_clip = nn.clip.ErrorClipByValue(0.01)
    return classify(hidden.astype("float32")), momentum()


def clip_of_an_overflow():
    """Times 1024, the clipped gradient overflows float16. No parameter's gradient does."""
    hidden = linear(features(), WIDTH)
    hidden.error_clip = nn.clip.ErrorClipByValue(0.01)
    return paddle.matmul(hidden, paddle.full([WIDTH, 1], 1e4)).mean(), momentum()


def error_clip_in_a_branch():
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    x = first(features())

    def branch():
        hidden = paddle.tanh(x)
        hidden.error_clip = nn.clip.ErrorClipByValue(0.01)
        return second(hidden)

    return classify(paddle.static.nn.cond(first.weight.abs().sum() > 0, branch, lambda: x * 2)), momentum()


def error_clip_in_each_layer():
    x = features()
    for _ in range(4):
        x = x + linear(paddle.tanh(linear(x, 2 * WIDTH)), WIDTH)
        x.error_clip = nn.clip.ErrorClipByValue(0.01)
    return classify(x), momentum()
