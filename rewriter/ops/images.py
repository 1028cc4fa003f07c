"""Ops on batches of images: convolution, pooling and resizing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from ..ir import Shape
from .row import Dims, Factors, Operands, UnsureError
from .rules import FOLLOW, HALF, Shapes, alike, along, given_sizes, like, moving, per_element, pure, relate
from .sizes import or_open, position, product, replaced, same_size
from .traits import Trait

T = TypeVar("T")
_BATCH, _CHANNELS, _FILTERS = 0, 1, 2


def channels_last(o: Operands) -> bool:
    return any(o.static(name, "") in ("NLC", "NWC", "NHWC", "NDHWC") for name in ("data_format", "data_layout"))


def _parts(o: Operands, slot: str) -> tuple[int, int, Shape]:
    """The batch size, the count of channels and the spatial sizes."""
    shape = o.shape(slot)
    return (shape[0], shape[-1], shape[1:-1]) if channels_last(o) else (shape[0], shape[1], shape[2:])


def _image(o: Operands, batch: T, channels: T, space: Sequence[T]) -> tuple[T, ...]:
    return (batch, *space, channels) if channels_last(o) else (batch, channels, *space)


def _image_dims(o: Operands, slot: str, channels: int | None) -> Dims:
    space: Dims = (None,) * (len(o.shape(slot)) - 2)
    return _image(o, _BATCH, channels, space)


def _paddings(o: Operands, count: int) -> list[int]:
    """For each spatial dimension, the padding on both sides together."""
    given = o.static("paddings", (0,) * count)
    if o.static("padding_algorithm", "EXPLICIT") == "VALID":
        return [0] * count
    return [2 * given[i] if len(given) == count else given[2 * i] + given[2 * i + 1] for i in range(count)]


def _window_counts(o: Operands, space: Shape, window: Sequence[int]) -> Shape:
    strides = o.static("strides", (1,) * len(space))
    if o.static("padding_algorithm", "EXPLICIT") == "SAME":
        return tuple(-1 if size < 0 else -(-size // stride) for size, stride in zip(space, strides))
    counts = []
    for size, width, padding, stride in zip(space, window, _paddings(o, len(space)), strides, strict=True):
        room = size + padding - width + (stride - 1 if o.static("ceil_mode", False) else 0)
        counts.append(-1 if size < 0 else int(room / stride) + 1)  # Paddle rounds towards zero
    return tuple(counts)


def _dilated(o: Operands) -> list[int]:
    kernel = o.shape("Filter")[2:]
    return [(size - 1) * gap + 1 for size, gap in zip(kernel, o.static("dilations", (1,) * len(kernel)))]


def _convolution(o: Operands, *, transposed: bool = False) -> Factors:
    o.without("Bias", "ResidualData")
    channels, filters = (_CHANNELS, _FILTERS) if o.static("groups", 1) == 1 else (None, None)
    kernel = (None,) * (len(o.shape("Filter")) - 2)
    weights = (channels, filters, *kernel) if transposed else (filters, channels, *kernel)
    image, result = _image_dims(o, "Input", channels), _image_dims(o, "Input", filters)
    return relate(o, Input=image, Filter=weights, Output=result, summed=["Output"])


def convolution_shapes(o: Operands) -> Shapes:
    batch, channels, space = _parts(o, "Input")
    filters, channels_in_group = o.shape("Filter")[:2]
    same_size(channels, channels_in_group * o.static("groups", 1))
    return {"Output": [_image(o, batch, filters, _window_counts(o, space, _dilated(o)))]}


def _transposed_shapes(o: Operands) -> Shapes:
    batch, channels, space = _parts(o, "Input")
    same_size(channels, o.shape("Filter")[0])
    if o.static("padding_algorithm", "EXPLICIT") == "SAME":
        raise UnsureError("padding_algorithm")
    count = len(space)
    extras = o.static("output_padding", ()) or (0,) * count
    each = zip(space, o.static("strides", (1,) * count), _paddings(o, count), _dilated(o), extras)
    grown = [-1 if size < 0 else (size - 1) * stride - pad + width + extra for size, stride, pad, width, extra in each]
    filters = o.shape("Filter")[1] * o.static("groups", 1)
    return {"Output": [_image(o, batch, filters, o.static("output_size", ()) or grown)]}


def filter_flops(slot: str) -> Callable[[Operands, int], int]:
    return per_element(2, lambda o: o.shape(slot) + o.shape("Filter")[1:])


def _each_channel(o: Operands) -> Factors:
    dims = _image_dims(o, "X", _CHANNELS)
    return relate(o, X=dims, Out=dims, Mask=dims)


def _each_image(o: Operands) -> Factors:
    dims = _image_dims(o, "X", None)
    return relate(o, X=dims, Out=dims, MidOut=dims)


def _pool_shapes(o: Operands) -> Shapes:
    batch, channels, space = _parts(o, "X")
    if o.static("global_pooling", False):
        space = (1,) * len(space)
    else:
        window = o.static("ksize")
        space = window if o.static("adaptive", False) else _window_counts(o, space, window)
    return {slot: [_image(o, batch, channels, space)] for slot in ("Out", "Mask")}


def _resize_shapes(o: Operands) -> Shapes:
    batch, channels, space = _parts(o, "X")
    scale = o.static("scale", ())
    scales = scale if isinstance(scale, tuple) else (scale,) * len(space)
    if o.has("Scale"):
        scales = o.numbers("Scale")
        scales *= len(space) // len(scales)
    if o.has("OutSize") or o.has("SizeTensor"):
        given = () if (-1,) in o.shapes("OutSize") else or_open(o.given("out_w", "SizeTensor", "OutSize"))
        space = given if len(given) == len(space) else (-1,) * len(space)
    elif None in scales:
        space = (-1,) * len(space)
    elif scales and scales[0] > 0:
        # The small excess undoes the rounding of a scale that is stored in 32 bits.
        space = tuple(-1 if size < 0 else int(size * by * (1 + 6e-8)) for size, by in zip(space, scales, strict=True))
    else:
        space = tuple(o.static(name) for name in ("out_d", "out_h", "out_w")[-len(space) :])
    return {"Out": [_image(o, batch, channels, space)]}


def _pixel_shuffle_shapes(o: Operands) -> Shapes:
    batch, channels, space = _parts(o, "X")
    by = o.static("upscale_factor", 1)
    return {"Out": [_image(o, batch, max(channels // by**2, -1), [max(size * by, -1) for size in space])]}


def _maxout_shapes(o: Operands) -> Shapes:
    x = o.shape("X")
    axis = position(o.static("axis", 1), len(x))
    return {"Out": [replaced(x, axis, max(x[axis] // o.static("groups"), -1))]}


def _pad3d_shapes(o: Operands) -> Shapes:
    batch, channels, space = _parts(o, "X")
    given = given_sizes(o, "paddings", "Paddings")  # the innermost dimension first
    each = zip(space, given[-2::-2], given[::-2], strict=True)
    grown = [
        -1 if size < 0 or before is None or after is None else before + size + after for size, before, after in each
    ]
    return {"Out": [_image(o, batch, channels, grown)]}


def _unfold_shapes(o: Operands) -> Shapes:
    batch, channels, *space = o.shape("X")
    kernel, paddings = o.static("kernel_sizes"), o.static("paddings")
    each = zip(space, kernel, o.static("dilations"), o.static("strides"), paddings[:2], paddings[2:], strict=True)
    counts = [
        -1 if size < 0 else (size + before + after - (width - 1) * gap - 1) // stride + 1
        for size, width, gap, stride, before, after in each
    ]
    return {"Y": [(batch, product([channels, *kernel]), product(counts))]}


def _fold_shapes(o: Operands) -> Shapes:
    batch, columns, _ = o.shape("X")
    return {"Y": [(batch, max(columns // product(o.static("kernel_sizes")), -1), *o.static("output_sizes"))]}


ROWS = {
    "conv2d conv3d depthwise_conv2d": pure(_convolution, convolution_shapes, HALF, flops=filter_flops("Output")),
    "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose": pure(
        partial(_convolution, transposed=True), _transposed_shapes, HALF, flops=filter_flops("Input")
    ),
    "pool2d pool3d": pure(_each_channel, _pool_shapes, FOLLOW),
    "max_pool2d_with_index": pure(_each_channel, _pool_shapes, HALF),
    "max_pool3d_with_index": pure(_each_channel, _pool_shapes),
    "bicubic_interp_v2 bilinear_interp bilinear_interp_v2 linear_interp_v2 nearest_interp nearest_interp_v2 "
    "trilinear_interp_v2": pure(_each_channel, _resize_shapes, grad_shape_only="X", traits={Trait.RESIZES}),
    "pad3d": moving(_each_channel, _pad3d_shapes, FOLLOW, constants="value", grad_shape_only="X"),
    "pixel_shuffle": moving(_each_image, _pixel_shuffle_shapes, FOLLOW),
    "channel_shuffle": moving(_each_image, like("X"), FOLLOW),
    "fold": pure(shapes=_fold_shapes),
    "unfold": pure(shapes=_unfold_shapes),
    "maxout": pure(alike("X Out", along("axis", 1)), _maxout_shapes),
    "lrn": pure(_each_image, like("X", "Out MidOut")),
}
