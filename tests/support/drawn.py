"""Small models, meshes and pipelines, drawn from a seed."""

import random

import paddle
from paddle import nn

from support import descs
from support.models import CLIPS, DECAYS, OPTIMIZERS
from support.models.parts import classify, linear

WIDTH, LENGTH, WORDS = 8, 4, 12
ACTIVATIONS = [paddle.tanh, nn.functional.gelu, nn.functional.silu, nn.functional.sigmoid]
MESHES = ["", "dp=2", "dp=4", "mp=2", "mp=4", "dp=2,mp=2", "mp=2,dp=2", "mp=2,sp=2", "dp=4,mp=2"]


def draw_model(seed):
    """A builder: residual branches, attention, shared and frozen weights, and any optimizer, clip and decay."""

    def builder():
        draw = random.Random(seed)
        decay = draw.choice([None, None, *DECAYS.values()])

        def layer(x, width):
            weights = paddle.ParamAttr(trainable=draw.random() > 0.15, regularizer=decay() if decay else None)
            return linear(x, width, weight_attr=weights, bias_attr=draw.choice([None, None, False]))

        def mlp(x):
            return layer(draw.choice(ACTIVATIONS)(layer(x, 2 * WIDTH)), WIDTH)

        def gated(x):
            return layer(nn.functional.silu(layer(x, 2 * WIDTH)) * layer(x, 2 * WIDTH), WIDTH)

        def attention(x):
            q, k, v = (layer(x, WIDTH).reshape([0, 0, 4, 2]).transpose([0, 2, 1, 3]) for _ in range(3))
            weights = nn.functional.softmax(paddle.matmul(q, k, transpose_y=True) * 0.5)
            return layer(paddle.matmul(weights, v).transpose([0, 2, 1, 3]).reshape([0, 0, WIDTH]), WIDTH)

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
            x = x + y if draw.random() < 0.7 else y
        if table and draw.random() < 0.5:
            labels = paddle.static.data("label", [-1, LENGTH, 1], "int64")
            loss = nn.functional.cross_entropy(paddle.matmul(x, table.weight, transpose_y=True), labels)
        else:
            loss = classify(x)
        clip = draw.choice([None, lambda: nn.ClipGradByGlobalNorm(0.2), *CLIPS.values()])
        return loss, draw.choice(list(OPTIMIZERS.values()))(grad_clip=clip() if clip else None)

    return builder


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
    return [*arguments, *(word for spec in passes for word in ("-p", spec))], precision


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
