"""Small computations that make Paddle 3 emit each op that the reader translates.

A case takes `x`, a float tensor of the shape [-1, 4, 6, 6] that has a gradient, and `y`, integers under 4 of the shape
[-1, 6]. It returns a tensor, or several.
"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn, optimizer
from paddle.vision import ops as vision

init = nn.initializer


def weight(*shape, start=None):
    return paddle.create_parameter(list(shape), "float32", default_initializer=start or init.Uniform(0.2, 0.9))


def rows(x):
    """[-1, 6, 4]: a row of four for each of `y`'s integers."""
    return x.mean(3).transpose([0, 2, 1])


def unit(x):
    return F.sigmoid(x) * 0.8 + 0.1


def size(x, axis=0):
    return paddle.shape(x)[axis]


def each(functions, names, prepare=lambda x: x):
    return lambda x, y: [getattr(functions, name)(prepare(x)) for name in names.split()]


def binary(names):
    return lambda x, y: [getattr(paddle, name)(unit(x), weight(6)) for name in names.split()]


def assigned(x, y):
    mixed = paddle.static.setitem(x * 2, (slice(None), 0, slice(None, None, 2)), x[:, 1, :3])
    plain = paddle.ones([3, 4])
    before = plain + 1
    plain[1] = 7
    return mixed, before, plain * 2


def recurrent(kind, **options):
    return lambda x, y: kind(4, 5, **options)(rows(x))[0]


def attention(x, y):
    q = x.transpose([0, 2, 1, 3])
    attend = F.scaled_dot_product_attention
    return attend(q, q * 2, q + 1, is_causal=True), attend(q, q * 2, q + 1, attn_mask=weight(1, 1, 6, 6))


def unused_results(x, y):
    return paddle.split(x, 2, 1)[1], paddle.unbind(x, 1)[2], paddle.split(x, [1, -1, 2], 2)[0], x.unstack(1)[0]


def shared_gradients(x, y):
    w, v = weight(6), weight(6)
    return x * x + x, paddle.add_n([w, v, w]) * x, paddle.concat([x, x], 1), paddle.stack([x, x * 2, x])


def residual_parameters(x, y):
    return x * paddle.add_n([weight(6), weight(6)])


def counter(x, y):
    steps, average = weight(1, start=init.Constant(0)), weight(6, start=init.Constant(1))
    steps.stop_gradient = average.stop_gradient = True
    paddle.increment(steps)
    paddle.assign(average * 0.9 + x.detach().mean([0, 1, 2]), average)
    return x * average + steps


LAYERS = {
    "unary": each(paddle, "abs asinh atan ceil cos cosh erf exp expm1 floor round sign sin sinh square stanh tanh neg"),
    "unary_in_range": each(
        paddle, "acos asin atanh digamma erfinv lgamma log log10 log1p log2 logit reciprocal rsqrt sqrt tan", unit
    ),
    "acosh": lambda x, y: paddle.acosh(unit(x) + 1),
    "activations": each(
        F,
        "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax mish relu relu6 "
        "selu sigmoid silu softmax softplus softshrink softsign swish tanhshrink thresholded_relu glu",
    ),
    "activation_options": lambda x, y: [
        *(F.gelu(x, True), F.leaky_relu(x, 0.3), F.elu(x, 0.4), F.softplus(x, 2, 1), F.hardtanh(x, -0.3, 0.6)),
        *(F.softshrink(x, 0.2), F.hardshrink(x, 0.2), F.softmax(x, 1), F.maxout(x, 2), paddle.logit(unit(x), 0.3)),
        *(nn.PReLU(4)(x), nn.PReLU()(x), F.rrelu(x, training=False), F.thresholded_relu(x, 0.3)),
    ],
    "binary": binary("add subtract multiply divide maximum minimum pow fmax fmin"),
    "integers": lambda x, y: [y // 2, y % 3, y & (y + 1), y | (y + 1), y ^ (y + 1), ~y, x],
    "comparisons": lambda x, y: [y == 1, y != 1, y < 2, y <= 2, y > 2, y >= 2, x.isnan(), x.isinf(), x.isfinite(), x],
    "logic": lambda x, y: [
        *(f(y > 0, y < 3) for f in (paddle.logical_and, paddle.logical_or, paddle.logical_xor)),
        *(paddle.logical_not(y > 1), (y > 0).all(1), (y > 2).any(), x),
    ],
    "scalars": lambda x, y: [
        *(2 - x, 3 / unit(x), x**2, unit(x) ** 0.3, x.clip(-0.2, 0.4), x.clip(min=0.1), x.astype("float64")),
        *(paddle.scale(x, 2.0, 3.0, False), paddle.assign(x), x.detach() * x, paddle.increment(paddle.ones([1]))),
        *(paddle.scale(x, y.astype("float32").mean()), x.clip(max=y.astype("float32").mean())),
    ],
    "reductions": lambda x, y: [
        *(f(unit(x), axis) for f in (paddle.sum, paddle.mean, paddle.max, paddle.min) for axis in (None, 1, [1, 3])),
        *(x.sum(-1, keepdim=True), unit(x).prod(1), x.amax(1), x.amin(2), x.logsumexp(1), x.logsumexp(), (y > 1).sum()),
        *(x.argmax(1), x.argmin(), x.cumsum(1), x.cumsum(), unit(x).cumprod(2), x.var(1), x.numel()),
    ],
    "vector_norms": lambda x, y: [
        *(paddle.norm(x, 2, 1), paddle.norm(x, "fro", [2, 3]), F.normalize(x), paddle.dist(x, weight(6))),
        *(F.cosine_similarity(x, x + 1), nn.clip.clip_by_norm(x.detach(), 1.0)),
    ],
    "products": lambda x, y: [
        *(x @ x, paddle.matmul(x, weight(6, 6), True, True), nn.Linear(6, 3)(x), paddle.bmm(x[:, 0], x[:, 1])),
        *(paddle.dot(x[:, 0, 0], x[:, 1, 1]), paddle.addmm(weight(1, 3), x[:, 0, 0], weight(6, 3), 0.5, 2.0)),
        *(nn.Bilinear(6, 6, 3)(x[:, 0, 0], x[:, 1, 1]), paddle.mv(x[:, 0, 0], weight(6))),
    ],
    "einsum": lambda x, y: paddle.einsum("bhqd,bhkd->bhqk", x, x + 1),
    "reshapes": lambda x, y: [
        *(x.reshape([0, -1]), x.flatten(1, 2), x.unsqueeze([1, -1]), x[:, :1].squeeze(1), x.transpose([0, 3, 1, 2])),
        *(x.tile([1, 2, 1, 1]), x[:, :1].expand([-1, 3, -1, -1]), weight(6).expand_as(x), x.flip([1]), x.roll(2, 2)),
        *(weight(6).expand_as(x[0]), x.tril(), x.triu(1), x.roll(1), x.repeat_interleave(2, 1)),
    ],
    "computed_shapes": lambda x, y: [
        *(x.reshape([size(x), 4, 36]), x.reshape([size(x) * 4, -1]), weight(1, 6).expand([size(x), 6])),
        *(weight(1, 6).tile([size(x), 2]), paddle.full([size(x), 3], 2.0), paddle.zeros(paddle.shape(x)) + x),
        *(weight(9, 2)[: size(x)], paddle.arange(size(x)), (x + 1).flatten().reshape(paddle.shape(x))),
        *(paddle.full([2], size(x), "float32"), weight(19, 2)[1 : size(x) * 2 : 2]),
    ],
    "slices": lambda x, y: [
        x[:, 1],
        x[:, 1:, :-2],
        x[..., ::2],
        x[:, None, 2],
        x[:, ::-1],
        x[:, 3:0:-2],
        x[0, 0, 0, 0],
    ],
    "joins": lambda x, y: [
        *(paddle.concat([x, x * 2], -1), paddle.stack([x, x * 2], 1), *paddle.split(x, 2, 1), *x.unbind(1)),
        *(*paddle.split(x, [1, -1, 2], 2), *x.unstack(2), paddle.concat([x, paddle.ones_like(x).detach()], 1)),
    ],
    "unused_results": unused_results,
    "shared_gradients": shared_gradients,
    "residual_parameters": residual_parameters,
    "assigned": assigned,
    "counter": counter,
    "indexing": lambda x, y: [
        *(paddle.gather(x, y[0], 1), paddle.index_select(x, y[0], 2), paddle.gather_nd(weight(4, 3), y.unsqueeze(-1))),
        *(paddle.take_along_axis(rows(x), y.unsqueeze(-1), 2, broadcast=False), F.one_hot(y, 4), *x.topk(2)),
        *(paddle.scatter(weight(4, 2), y[0], weight(6, 2), overwrite=False), x.argsort(1), x.sort(2)),
        *(nn.Embedding(4, 3)(y), nn.Embedding(4, 3, padding_idx=1)(y), F.sequence_mask(y, 5)),
    ],
    "masks": lambda x, y: [
        *(paddle.where(x > 0, x, x * 3), x.masked_select(x > 0), paddle.nonzero(y), x.masked_fill(x > 0, -2.0)),
        *(x.masked_fill((y > 1)[:, None, None], 0.5), F.softmax(x.masked_fill(paddle.eye(6) > 0, float("-inf")))),
        *(
            paddle.where(x > 0, x, 0.0),
            weight(6).masked_fill(y > 1, 2.0),
            x.detach().masked_fill(x > 0, weight(1).sum()),
        ),
    ],
    "tensor_indices": lambda x, y: [weight(4, 3)[y], x[x > 0], x[:, y[0]], rows(x)[y > 0]],
    "constants": lambda x, y: [
        *(paddle.arange(1, 7, 2), paddle.linspace(0, 1, 6), paddle.eye(3, 4), paddle.full_like(x, 2.5), x),
        *(paddle.to_tensor([1, 2]), paddle.assign(np.array([[0.5, 2]], "float32")), paddle.to_tensor([True, False])),
        *(paddle.full([2], 2**40 + 1, "int64"), paddle.full([2], 0.1, "float64"), paddle.full([2], True, "bool")),
        *(paddle.arange(0, 1, 0.25), paddle.empty([0, 2]), paddle.shape(paddle.empty_like(x))),
    ],
    "convolutions": lambda x, y: [
        *(nn.Conv2D(4, 2, 3, 2, 1)(x), nn.Conv2D(4, 4, 3, groups=4, padding="SAME")(x), nn.Conv1D(4, 2, 3)(x[:, :, 0])),
        *(nn.Conv2DTranspose(4, 2, 3, 2, output_padding=1)(x), nn.Conv2DTranspose(4, 4, 2, groups=4)(x)),
        *(nn.Conv3D(1, 2, 2)(x.unsqueeze(1)), nn.Conv3DTranspose(1, 2, 2)(x.unsqueeze(1))),
        *(nn.Conv2D(6, 2, 2, data_format="NHWC")(x), nn.Conv2DTranspose(4, 2, 3, 2)(x, output_size=[14, 14])),
    ],
    "pools": lambda x, y: [
        *(F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 4, ceil_mode=True), F.adaptive_avg_pool2d(x, 2)),
        *(F.adaptive_max_pool2d(x, 2), *F.max_pool2d(x, 2, return_mask=True), F.avg_pool1d(x[:, 0], 2)),
        *(F.avg_pool3d(x.unsqueeze(1), 2), F.adaptive_max_pool3d(x.unsqueeze(1), 2)),
    ],
    "images": lambda x, y: [
        *(F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2), F.unfold(x, 2), F.fold(weight(2, 4, 25), 6, 2)),
        *(F.pad(x, [1, 2, 0, 1], value=0.5), F.pad(x, [1, 1, 2, 0], "reflect"), F.pad(x, [0, 0, 1, 0, 0, 2, 1, 1])),
    ],
    "resizing": lambda x, y: [
        *(F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        *(F.interpolate(x, [4, 9], mode="bilinear", align_corners=True), F.interpolate(x, [size(x), 4])),
        F.interpolate(x[:, 0], [9], mode="linear", data_format="NCW"),
        F.interpolate(x.unsqueeze(1), [3, 4, 5], mode="trilinear", data_format="NCDHW"),
    ],
    "norms": lambda x, y: [
        *(nn.LayerNorm(6)(x), nn.LayerNorm([6, 6], weight_attr=False, bias_attr=False)(x), nn.GroupNorm(2, 4)(x)),
        *(nn.BatchNorm2D(4)(x), nn.BatchNorm2D(4, use_global_stats=True)(x), nn.BatchNorm1D(4)(x[:, :, 0, 0])),
        *(nn.InstanceNorm2D(4)(x), nn.LocalResponseNorm(3)(x), nn.BatchNorm(4, act="relu")(x)),
    ],
    "plain_batch_norm": lambda x, y: nn.BatchNorm2D(4, weight_attr=False, bias_attr=False)(x),
    "cross_entropies": lambda x, y: [
        *(F.cross_entropy(rows(x), y), F.cross_entropy(rows(x), y, ignore_index=1)),
        *(F.cross_entropy(rows(x), y, paddle.arange(1.0, 5.0)), F.cross_entropy(rows(x), y, label_smoothing=0.1)),
        *(F.cross_entropy(F.softmax(rows(x)), y, use_softmax=False), F.nll_loss(x[:, :, 0, 0], y[:, 0])),
    ],
    "losses": lambda x, y: [
        *(f(unit(x), unit(x * 2).detach()) for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.kl_div)),
        *(f(unit(x), unit(x * 2).detach()) for f in (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)),
        *(F.log_loss(unit(x[:, 0, 0, :1]), (y[:, :1] > 1).astype("float32")), F.label_smooth(unit(x))),
        paddle._C_ops.sigmoid_cross_entropy_with_logits(x, unit(x).detach(), None, False, -100),
        paddle.metric.accuracy(x[:, :, 0, 0], y[:, :1]),
    ],
    "dropouts_that_keep_all": lambda x, y: [F.dropout(x, 0.4, training=False), F.dropout(x, 1e-12)],
    "lstm": recurrent(nn.LSTM, direction="bidirect"),
    "gru": recurrent(nn.GRU, num_layers=2),
    "encoder": lambda x, y: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)(rows(x), paddle.ones([6, 6]).tril() > 0),
    "attention": attention,
    "beyond_the_op_table": lambda x, y: [
        *(paddle.lerp(x, x * x, 0.3), *paddle.broadcast_tensors([x, x[:, :1]]), F.pixel_unshuffle(x, 2)),
        *(F.grid_sample(x, x[..., :2].tanh()), paddle.index_put(x, [paddle.to_tensor([1])], weight(1, 4, 6, 6))),
        *(x[paddle.arange(size(x)), y[:, 0]], paddle.index_sample(x[:, 0, 0], y)),
    ],
    "swiglu": lambda x, y: [F.swiglu(x), F.swiglu(x, x * 2)],
}


def legacy(op_type, inputs, outputs, **attrs):
    """An op that Paddle 2.6 has no function for. `outputs` gives each slot's dtype."""
    helper = paddle.base.layer_helper.LayerHelper(op_type)
    results = {slot: helper.create_variable_for_type_inference(dtype) for slot, dtype in outputs.items()}
    helper.append_op(type=op_type, inputs=inputs, outputs=results, attrs=attrs)
    return [*results.values()]


def boxes_and_scores(x):
    corners = unit(x).reshape([0, 4, 36]).transpose([0, 2, 1]) + paddle.to_tensor([0.0, 0.0, 1.0, 1.0])
    return corners, unit(x * 3).reshape([0, 4, 36])


def suppressed(x, y):
    boxes, scores = boxes_and_scores(x)
    attrs = {"score_threshold": 0.6, "nms_top_k": 20, "keep_top_k": 7, "nms_threshold": 0.4}
    attrs |= {"normalized": True, "nms_eta": 1.0, "background_label": -1}
    if paddle.framework.in_pir_mode():
        kept = paddle._C_ops.multiclass_nms3(boxes, scores, None, *attrs.values())
    else:
        outputs = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
        kept = legacy("multiclass_nms3", {"BBoxes": boxes, "Scores": scores}, outputs, **attrs)
    return *kept, *vision.matrix_nms(boxes, scores, 0.6, 0.3, 20, 7, return_index=True), vision.nms(boxes[0], 0.5)


def anchored(x, y):
    priors, variances = vision.prior_box(x, x.tile([1, 1, 4, 4]), [4.0], [8.0], [1.0, 2.0], flip=True)
    priors, shifts = priors.reshape([-1, 4]), x.reshape([0, 36, 4]).tile([1, 4, 1])
    sizes = (y[:, :2] * 8 + 32).astype("int32")
    return [
        *(priors, variances, vision.box_coder(priors, [0.1, 0.1, 0.2, 0.2], shifts, "decode_center_size")),
        *vision.yolo_box(x.tile([1, 3, 1, 1]), sizes, [10, 13, 16, 30], 1, 0.4, 8),
        *paddle.meshgrid(x[0, 0, 0], x[0, :, 0, 0]),
    ]


def sampled(x, y):
    regions, counts = boxes_and_scores(x)[0][:, :2].reshape([-1, 4]) * 2, (y[:, 0] * 0 + 2).astype("int32")
    offsets, mask = x.tile([1, 2, 1, 1])[:, :, 1:, 1:], unit(x)[:, :, 1:, 1:]
    return vision.roi_align(x, regions, counts, 2), vision.deform_conv2d(x, offsets, weight(3, 4, 2, 2), mask=mask)


def scattered(x, y):
    return [
        paddle.put_along_axis(rows(x), y.unsqueeze(-1), rows(x)[:, :, :1] * 2, 2, broadcast=False),
        paddle.scatter_nd_add(weight(4, 2), y[0].unsqueeze(-1), weight(6, 2)),
    ]


# Their rows have no gradient op, so these are run only as inference models.
FORWARD_ONLY = {"suppressed": suppressed, "anchored": anchored, "sampled": sampled, "scattered": scattered}

# Two executors draw other numbers, so these are compared by their distributions.
DRAWS = {
    "dropout": lambda x, y: [
        F.dropout(paddle.ones([4000]) + x.mean() * 0, 0.3),
        F.dropout2d(paddle.ones([50, 80, 1, 1]), 0.2),
    ],
    "random": lambda x, y: [
        *(paddle.uniform([4000], min=2, max=5), paddle.normal(3.0, 2.0, [4000]), paddle.randint(2, 9, [4000])),
        *(paddle.randperm(50), paddle.bernoulli(paddle.full([4000], 0.7)), paddle.poisson(paddle.full([4000], 3.0))),
        *(paddle.multinomial(paddle.arange(1.0, 5.0), 4000, True), paddle.ones([4000]).exponential_(0.5)),
        *(paddle.rand([size(x), 1000]), F.gumbel_softmax(paddle.ones([1000, 4]) + x.mean())),
    ],
    "initializers": lambda x, y: [
        *(weight(60, 60, start=start) * 1 for start in (init.TruncatedNormal(1, 2, -1, 4), init.XavierNormal())),
        *(weight(60, 60, start=start) * 1 for start in (init.KaimingUniform(), init.Normal(2))),
        weight(2, start=init.Assign(np.array([1, 2], "float32"))) * 1,
    ],
}

L1, L2 = paddle.regularizer.L1Decay, paddle.regularizer.L2Decay
UPDATES = {
    "sgd_l1": lambda: optimizer.SGD(0.1, weight_decay=L1(0.1)),
    "sgd_l2_clip": lambda: optimizer.SGD(0.1, weight_decay=L2(0.1), grad_clip=nn.ClipGradByNorm(0.1)),
    "momentum": lambda: optimizer.Momentum(0.1, 0.8, use_nesterov=True, weight_decay=0.1),
    "adam": lambda: optimizer.Adam(0.1, 0.8, 0.9, 0.01, weight_decay=0.1),
    "adamw": lambda: optimizer.AdamW(0.1, epsilon=0.01, grad_clip=nn.ClipGradByGlobalNorm(0.1)),
    "scheduled": lambda: optimizer.AdamW(optimizer.lr.StepDecay(0.1, 5), epsilon=0.01),
    "adamax": lambda: optimizer.Adamax(0.1, epsilon=0.01),
    "adagrad": lambda: optimizer.Adagrad(0.1, 0.01),
    "adadelta": lambda: optimizer.Adadelta(0.1, 0.01),
    "rmsprop": lambda: optimizer.RMSProp(0.1, epsilon=0.01, momentum=0.5, centered=True),
    "rmsprop_plain": lambda: optimizer.RMSProp(0.1, epsilon=0.01),
    "lamb": lambda: optimizer.Lamb(0.1, epsilon=0.01),
}
