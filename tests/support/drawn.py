"""Small models, losses, meshes and pipelines, drawn from a seed."""

import math
import random

import paddle
from paddle import nn

from support import descs
from support.models import CLIPS, DECAYS, OPTIMIZERS, hooks, losses
from support.models.parts import linear

WIDTH, LENGTH, WORDS = losses.WIDTH, losses.LENGTH, 12
SCALAR = "scalar"  # begins the name of each 0-D parameter
ACTIVATIONS = [paddle.tanh, nn.functional.gelu, nn.functional.silu, nn.functional.sigmoid]
MESHES = ["", "dp=2", "dp=4", "mp=2", "mp=4", "dp=2,mp=2", "mp=2,dp=2", "mp=2,sp=2", "dp=4,mp=2"]
# No two runs of Paddle share the random number of the loss that is left out.
MIXING = {name: loss for name, (loss, _) in losses.MIXING.items() if name != "one draw for all"}
LOSSES = losses.MEANS | losses.WEIGHTED | losses.SEVERAL_COUNTS | MIXING


def draw_loss(seed):
    """A key of LOSSES."""
    draw = random.Random(f"loss {seed}")
    (family,) = draw.choices([losses.MEANS, losses.WEIGHTED, losses.SEVERAL_COUNTS, MIXING], [7, 10, 1, 2])
    return draw.choice(list(family))


def draw_model(seed):
    """A builder: residual branches, masks, shared, frozen and 0-D weights, state, and any loss and update."""

    def builder():
        draw = random.Random(seed)
        decay = draw.choice([None, None, *DECAYS.values()])
        labels = paddle.static.data("labels", [-1, LENGTH], "int64")

        def layer(x, width):
            weights = paddle.ParamAttr(trainable=draw.random() > 0.15, regularizer=decay() if decay else None)
            return linear(x, width, weight_attr=weights, bias_attr=draw.choice([None, None, False]))

        def mlp(x):
            return layer(draw.choice(ACTIVATIONS)(layer(x, 2 * WIDTH)), WIDTH)

        def gated(x):
            return layer(nn.functional.silu(layer(x, 2 * WIDTH)) * layer(x, 2 * WIDTH), WIDTH)

        def attention(x):
            q, k, v = (layer(x, WIDTH).reshape([0, 0, 4, 2]).transpose([0, 2, 1, 3]) for _ in range(3))
            scores = draw.choice(MASKS)(paddle.matmul(q, k, transpose_y=True) * 0.5, labels)
            mixed = paddle.matmul(nn.functional.softmax(scores), v)
            return layer(mixed.transpose([0, 2, 1, 3]).reshape([0, 0, WIDTH]), WIDTH)

        def twice(x):
            shared = nn.Linear(WIDTH, WIDTH)
            return shared(paddle.tanh(shared(x)))

        def halves(x):
            first, second = paddle.split(layer(x, WIDTH), 2, axis=-1)
            return paddle.concat([paddle.tanh(second), first * paddle.sum(second, -1, keepdim=True) * 0.3], -1)

        table = nn.Embedding(WORDS, WIDTH) if draw.random() < 0.5 else None
        x = (
            table(paddle.static.data("ids", [-1, LENGTH], "int64"))
            if table
            else paddle.static.data("x", [-1, LENGTH, WIDTH])
        )
        for block in [mlp, *draw.choices([mlp, gated, attention, twice, halves], k=draw.randint(0, 2))]:
            y = block(nn.LayerNorm(WIDTH)(x) if draw.random() < 0.5 else x)
            y = draw.choice(GATES)(y) if draw.random() < 0.25 else y
            y = y * (labels != 1).astype("float32").unsqueeze(-1) if draw.random() < 0.1 else y
            x = x + y if draw.random() < 0.7 else y
        hidden = draw.choice(FORWARD_STATE)(x) if draw.random() < 0.2 else x
        if table and draw.random() < 0.5:
            weight = table.weight
            logits = paddle.matmul(hidden, weight, transpose_y=True)[:, :, : losses.CLASSES]
        else:
            last = nn.Linear(WIDTH, losses.CLASSES)
            weight, logits = last.weight, last(hidden)
        loss = LOSSES[draw_loss(seed)](losses.Tokens(logits, labels, weight))
        _train(draw, loss, hidden)
        return loss

    return builder


def _train(draw, loss, hidden):
    clip = draw.choice([None, lambda: nn.ClipGradByGlobalNorm(0.2), *CLIPS.values()])
    name = draw.choice(list(OPTIMIZERS))
    if name not in ("sgd", "momentum", "nesterov") and any(not p.shape for p in loss.block.all_parameters()):
        clip = draw.choice([None, CLIPS["value"]])  # a norm makes a 0-D gradient 1-D, which these optimizers reject
    optimizer = OPTIMIZERS[name](grad_clip=clip() if clip else None)
    pairs = optimizer.backward(loss)
    if draw.random() < 0.1 and hidden.block.has_var(hidden.grad_name):
        hooks.add_hook(draw.choice([*hooks.LINEAR_HOOKS, "clip"]), hidden)
    by_hand = [pairs.pop(draw.randrange(len(pairs)))] if len(pairs) > 1 and draw.random() < 0.05 else []
    optimizer.apply_gradients(pairs)
    for parameter, gradient in by_hand:
        paddle.assign(parameter - 0.1 * gradient, parameter)
    for update in draw.sample(AFTER_THE_OPTIMIZER, draw.choice([0, 0, 0, 1, 2])):
        update(draw.choice(pairs)[0])


def _state(shape, value=0.0):
    return paddle.static.create_global_var(shape, value, "float32", persistable=True)


def _scalar(value):
    name = paddle.utils.unique_name.generate(SCALAR)
    return paddle.static.create_parameter([], "float32", name, default_initializer=nn.initializer.Constant(value))


def _padding(labels):
    return (labels == losses.PAD).unsqueeze([1, 2])


def _warm_up(x):
    return x * (paddle.increment(_state([1])) * 0.1 + 0.5)


def _running_mean(x):
    mean = _state([WIDTH])
    paddle.assign(0.5 * mean + 0.5 * x.detach().mean([0, 1]), mean)
    return x - mean


def _teacher(x):
    """A copy of a weight follows it, in the forward pass."""
    student, teacher = nn.Linear(WIDTH, WIDTH), _state([WIDTH, WIDTH], 0.05)
    paddle.assign(0.5 * teacher + (0.5 * student.weight).detach(), teacher)
    teacher.stop_gradient = True
    return student(x) + 0.5 * paddle.matmul(x, teacher)


def _average(parameter):
    average = _state(parameter.shape)
    paddle.assign(0.9 * average + 0.1 * parameter, average)


def _decay_more_and_more(parameter):
    paddle.assign(parameter * (1 - 0.01 * paddle.increment(_state([]))), parameter)


def _limit_the_norm(parameter):
    paddle.assign(parameter / paddle.sqrt(parameter.square().sum() * 0.25 + 1e-6).clip(min=1), parameter)


MASKS = [
    lambda scores, _: scores,
    lambda scores, _: scores + paddle.triu(paddle.full([LENGTH, LENGTH], -1e9), diagonal=1),
    lambda scores, labels: scores + _padding(labels).astype("float32") * -8,
    lambda scores, labels: paddle.where(_padding(labels), paddle.full_like(scores, -1e9), scores),
]
GATES = [lambda y: y * _scalar(0.7), lambda y: y / paddle.exp(_scalar(0.2)), lambda y: _scalar(0.1) + y]
FORWARD_STATE = [_warm_up, _running_mean, _teacher, lambda x: nn.BatchNorm1D(LENGTH)(x)]
AFTER_THE_OPTIMIZER = [
    _average,
    _decay_more_and_more,
    _limit_the_norm,
    lambda parameter: paddle.assign(parameter.clip(-0.4, 0.4), parameter),
]


def draw_pipeline(seed, serial):
    """Arguments of `apply`, with the passes in any order, and the precision to expect."""
    draw = random.Random(seed)
    mesh = draw.choice(MESHES)
    sizes = {axis: int(size) for axis, size in (item.split("=") for item in mesh.split(",") if item)}
    arguments, passes, precision = ["--mesh", mesh] if mesh else [], [], "float32"
    if "dp" in sizes:
        bucket = draw.choice(["0", "0.001", "32"])
        replicate = f"data-parallel:bucket_mb={bucket},rings={draw.choice([1, 2])}"
        shard = f"sharding:stage={draw.randint(1, 3)},degree={draw.choice([2, sizes['dp']])}"
        passes += draw.choice([[replicate], [shard], [shard], [replicate, shard]])
    axes = {axis: size for axis, size in sizes.items() if axis != "dp"}
    if axes:
        passes.append("tensor-parallel")
        if len(axes) > 1 or draw.random() < 0.6:
            arguments += [word for shard in _draw_shards(draw, serial, axes) for word in ("--shard", shard)]
    if mesh and draw.random() < 0.25:
        passes.append("annotate")
    if draw.random() < 0.4:
        precision = draw.choice(["float16", "float16", "bfloat16"])
        static = ",use_dynamic_loss_scaling=false"
        scaling = draw.choice(
            [",init_loss_scaling=256", f",init_loss_scaling=64{static}", f",init_loss_scaling=1{static}"]
        )
        level = draw.choice(["level=o1", "level=o2", "defer_grad_cast=true"])
        passes.append(f"amp:dtype={precision},{level}{scaling if precision == 'float16' else ''}")
        passes += ["master-grad"] * (draw.random() < 0.4)
    passes += ["recompute"] * (draw.random() < 0.5)
    passes += ["gradient-merge:steps=2"] * (draw.random() < 0.5 or not passes)
    draw.shuffle(passes)
    if seed % 3:
        mesh, passes = _with_large_model_options(random.Random(f"options {seed}"), sizes, passes)
        arguments = [*(["--mesh", mesh] if mesh else []), *arguments[2 if sizes else 0 :]]
    return [*arguments, *(word for spec in passes for word in ("-p", spec))], precision


def _with_large_model_options(draw, sizes, passes):
    """The mesh and the passes again, with stages, a split vocabulary or sequence, or other accumulators."""
    options = {
        "tensor-parallel": [":vocab=true", ":sequence=true", ":vocab=true,sequence=true", ""],
        "sharding": [",accumulate=replica", "", ""],
    }
    passes = [spec + draw.choice(options.get(spec.partition(":")[0], [""])) for spec in passes]
    axes, ranks = list(sizes.items()), math.prod(sizes.values())
    if ranks <= 4 and draw.random() < 0.75:
        axes.insert(draw.randint(0, len(axes)), ("pp", draw.choice([2, 3, 4]) if ranks <= 2 else 2))
        passes = [spec for spec in passes if not spec.startswith("gradient-merge")]
        passes.insert(draw.randint(0, len(passes)), f"pipeline:micro_batches={draw.choice([1, 2, 2, 4])}")
    return ",".join(f"{axis}={size}" for axis, size in axes), passes


def _draw_shards(draw, serial, axes):
    """Valid mappings, sensible or not, for parameters, activations, gradients and optimizer state alike."""
    variables = descs.schema.ProgramDesc.FromString((serial / "main.pdmodel").read_bytes()).blocks[0].vars
    shapes = {var.name: list(var.type.lod_tensor.tensor.dims) for var in variables}
    weights = [var.name for var in variables if var.is_parameter and len(shapes[var.name]) == 2]
    others = [name for name, shape in shapes.items() if shape and shape[0] != 0]
    found = {}
    for axis, size in axes.items():
        for name in draw.sample(weights, 2) + draw.sample(others, draw.choice([0, 2, 6])):
            mapping = found.get(name, ["-"] * len(shapes[name]))
            dims = [dim for dim, n in enumerate(shapes[name]) if n > 0 and n % size == 0 and mapping[dim] == "-"]
            if dims and axis not in mapping:
                mapping[draw.choice(dims)] = axis
                found[name] = mapping
    return [f"{name}={','.join(mapping)}" for name, mapping in found.items()]
