"""Programs with sub-blocks."""

import paddle
from paddle import nn
from paddle.static.nn.control_flow import ConditionalBlock

from support.models.parts import WIDTH, classify, features, linear, momentum


def schedule():
    """The learning rate falls at every step, by a counter and conditional blocks as in Paddle 1.x."""
    loss = classify(paddle.tanh(linear(features(), WIDTH)))
    main = paddle.static.default_main_program()
    with main._lr_schedule_guard():
        step = paddle.optimizer.lr.autoincreased_step_counter("@LR_DECAY_COUNTER@", begin=0).astype("float32")
        rate = paddle.static.create_global_var([1], 0.4, "float32", persistable=True, name="learning_rate")
        for boundary, value in [(1, 0.2), (2, 0.1), (3, 0.01)]:
            reached = paddle.greater_equal(step, paddle.full([1], boundary, "float32"))
            with ConditionalBlock([reached], is_scalar_condition=True).block():
                paddle.assign(paddle.full([1], value, "float32"), rate)
    optimizer = momentum()
    optimizer._learning_rate_map[main] = rate  # the constructor no longer takes a variable
    return loss, optimizer


def cond():
    """Branches on a weight, which every replica and micro-step sees alike. Both branches use the same layer."""
    first, inner = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    x = paddle.tanh(first(features()))
    x = paddle.static.nn.cond(first.bias.abs().sum() > 0, lambda: paddle.tanh(inner(x)), lambda: inner(x) * 0.5)
    return classify(x), momentum()


def while_loop():
    layer = nn.Linear(WIDTH, WIDTH)
    start, end = paddle.full([1], 0, "int64"), paddle.full([1], 3, "int64")
    _, x = paddle.static.nn.while_loop(
        lambda i, _: i < end, lambda i, x: (i + 1, paddle.tanh(layer(x))), [start, linear(features(), WIDTH)]
    )
    return classify(x), momentum()


BUILDERS = [schedule, cond, while_loop]
