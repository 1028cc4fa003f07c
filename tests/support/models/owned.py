"""Models that are hard on sharding."""

import functools

import paddle
from paddle import nn

from support.models.parts import WIDTH, adamw, classify, features, linear, momentum

SPELLINGS = {
    "sum": paddle.add_n,
    "stack": lambda terms: paddle.sum(paddle.stack(terms)),
    "concat": lambda terms: paddle.sum(paddle.concat([term.reshape([1]) for term in terms])),
}


@functools.cache
def clipped_by(spelling, dtypes=("float32",)):
    """A global norm that adds the squares of each dtype, and then those sums, as one of Paddle's versions does."""
    add = SPELLINGS[spelling]

    class Clip(nn.clip.ClipGradBase):
        def _static_clip(self, pairs):
            with paddle.static.default_main_program()._optimized_guard(list(pairs[-1])):
                groups = ([g for _, g in pairs if str(g.dtype).endswith(dtype)] for dtype in dtypes)
                sums = [add([paddle.sum(paddle.square(g)) for g in group]).astype("float32") for group in groups]
                factor = 0.1 / (paddle.sqrt(add(sums) if len(sums) > 1 else sums[0]) + 0.1)
                return [(p, g * factor.astype(g.dtype)) for p, g in pairs]

    def builder():
        x = features()
        for dtype in dtypes * 3:
            x = paddle.tanh(paddle.matmul(x.astype(dtype), paddle.static.create_parameter([WIDTH, WIDTH], dtype)))
        loss = classify(x.astype("float32"))
        pairs = Clip()(paddle.static.append_backward(loss))
        for dtype in dtypes:  # an optimizer has one learning rate, and so one dtype
            optimizer = momentum()
            optimizer._dtype = dtype
            optimizer.apply_gradients([(p, g) for p, g in pairs if str(p.dtype).endswith(dtype)])
        return loss

    return builder


def copied_start():
    """Startup copies one parameter to another, as for a target network."""
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    block = paddle.static.default_startup_program().global_block()
    block.append_op(type="assign", inputs={"X": first.weight.name}, outputs={"Out": block.var(second.weight.name)})
    return classify(paddle.tanh(second(paddle.tanh(first(features()))))), momentum()


def moving_average():
    loss = classify(paddle.tanh(linear(features(), WIDTH)))
    adamw(clip_norm=0.5).minimize(loss)
    paddle.static.ExponentialMovingAverage(0.5).update()
    return loss


def read_between_writes():
    """The layer runs again after the optimizer, and before its parameters are clamped."""
    x, layer = features(), nn.Linear(WIDTH, WIDTH)
    loss = classify(paddle.tanh(layer(x)))
    momentum().minimize(loss)
    paddle.assign(layer(x).mean(0), paddle.static.create_global_var([WIDTH], 0.0, "float32", True, name="seen"))
    for parameter in layer.parameters():
        paddle.assign(paddle.clip(parameter, -0.3, 0.3), parameter)
    return loss


def target_network():
    """A frozen layer follows a trained one."""
    x, frozen = features(), paddle.ParamAttr(trainable=False)
    online, target = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, weight_attr=frozen, bias_attr=frozen)
    loss = classify(paddle.tanh(online(x) + target(x)))
    momentum().minimize(loss)
    paddle.assign((target.weight + online.weight) * 0.5, target.weight)
    return loss


def two_optimizers():
    """Each has half of the gradients, and a global norm of its own."""
    loss, first = classify(paddle.tanh(linear(features(), WIDTH))), momentum(grad_clip=nn.ClipGradByGlobalNorm(0.1))
    pairs = first.backward(loss)
    first.apply_gradients(pairs[:2])
    adamw(clip_norm=0.1).apply_gradients(pairs[2:])
    return loss


def shape_first():
    """The first op to read the weight reads its shape alone, and long before its values are needed."""
    last = nn.Linear(WIDTH, WIDTH)
    x = features() * (paddle.numel(last.weight).astype("float32") / 100)
    for _ in range(60):
        x = x * 1.01
    return classify(paddle.tanh(last(x))), momentum()


def reads_velocity():
    """A forward op reads the optimizer's state."""
    layer, optimizer = nn.Linear(WIDTH, WIDTH), momentum()
    loss = classify(paddle.tanh(layer(features())))
    optimizer.minimize(loss)
    block = paddle.static.default_main_program().global_block()
    velocity = optimizer._get_accumulator("velocity", layer.weight)
    inputs = {"X": layer.weight, "Y": velocity}
    ahead = block.create_var(name="ahead", shape=[WIDTH, WIDTH], dtype="float32")
    block._prepend_op(type="elementwise_add", inputs=inputs, outputs={"Out": ahead})
    next(op for op in block.ops if op.type == "matmul_v2")._rename_input(layer.weight.name, ahead.name)
    return loss


def wide():
    """Sixteen weights of 1 MiB, which dwarf the activations."""
    x = features(512)
    for _ in range(16):
        x = paddle.tanh(linear(x, 512))
    return classify(x), adamw()


WHOLE_NORMS = {
    "global norm": lambda: adamw(clip_norm=0.05),
    "clip by norm": lambda: momentum(grad_clip=nn.ClipGradByNorm(0.01), weight_decay=0.01),
    "lamb": lambda: paddle.optimizer.Lamb(0.02, epsilon=0.05),
    "lars": lambda: paddle.incubate.optimizer.LarsMomentumOptimizer(1.0, 0.9),
}


@functools.cache
def lopsided(optimizer="global norm"):
    """One weight is just over 1 MiB, and far larger than the others."""
    return lambda: (classify(linear(linear(features(), 514).tanh(), 516).tanh()), WHOLE_NORMS[optimizer]())
