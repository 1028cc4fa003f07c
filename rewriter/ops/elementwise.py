"""Ops that work on each element alone."""

from meshpass.ir import Shape
from meshpass.ops.row import Dims, Effect, Factors, Operands, Precision, UnsureError
from meshpass.ops.rules import (
    FOLLOW,
    Shapes,
    alike,
    broadcast,
    like,
    no_flops,
    own_dims,
    pure,
    relate,
    same_shape,
    trailing_dims,
)


def _offsets(o: Operands) -> tuple[int, int]:
    """Where the first dimensions of X and Y lie in the result. `axis` places the shorter operand."""
    gap = len(o.shape("X")) - len(o.shape("Y"))
    axis = o.static("axis", -1)
    if axis == -1 or not (o.shape("X") and o.shape("Y")):
        axis = abs(gap)
    if not 0 <= axis <= abs(gap):
        raise UnsureError("axis")
    return (0, axis) if gap > 0 else (axis, 0)


def _binary(o: Operands) -> Factors:
    x, y = o.shape("X"), o.shape("Y")
    x_at, y_at = _offsets(o)
    out = tuple(range(max(len(x), len(y))))
    return relate(o, X=out[x_at : x_at + len(x)], Y=out[y_at : y_at + len(y)], Out=out)


def _binary_shapes(o: Operands) -> Shapes:
    shapes = o.shape("X"), o.shape("Y")
    rank = max(map(len, shapes))
    x, y = (shape + (1,) * (rank - at - len(shape)) for shape, at in zip(shapes, _offsets(o)))
    return {"Out": [broadcast(x, y)]}


def _where(o: Operands) -> Factors:
    rank = len(o.shape("Out"))
    condition, x, y = (trailing_dims(o.shape(slot), rank) for slot in ("Condition", "X", "Y"))
    return relate(o, Condition=condition, X=x, Y=y, Out=tuple(range(rank)))


def _where_shapes(o: Operands) -> Shapes:
    return {"Out": [broadcast(o.shape("Condition"), broadcast(o.shape("X"), o.shape("Y")))]}


def _slope_dims(o: Operands, x: Shape) -> Dims:
    mode = o.static("mode", "all")
    if mode == "channel":
        return (1 if o.static("data_format", "NCHW").startswith("NC") else len(x) - 1,)
    return own_dims(x, whole=(0,)) if mode == "element" else (None,) * len(o.shape("Alpha"))


def _prelu(o: Operands) -> Factors:
    x = o.shape("X")
    return relate(o, X=own_dims(x), Alpha=_slope_dims(o, x), Out=own_dims(x))


def _sum_shapes(o: Operands) -> Shapes:
    # Paddle skips a term that has no elements.
    return {"Out": [same_shape([shape for shape in o.shapes("X") if 0 not in shape])]}


def _sum_flops(o: Operands, batch: int) -> int:
    return sum(term.elements(batch) for term in o.variables("X")[1:])


_EACH = alike("X Out"), like("X")
_BINARY = _binary, _binary_shapes

ROWS = {
    "abs ceil cos erf floor gelu hard_swish logsigmoid mish relu relu6 round sigmoid sign silu sin softsign sqrt "
    "swish tanh": pure(*_EACH, FOLLOW),
    "celu elu leaky_relu": pure(*_EACH, FOLLOW, constants="alpha"),
    "hard_shrink thresholded_relu": pure(*_EACH, FOLLOW, constants="threshold"),
    "brelu": pure(*_EACH, FOLLOW, constants="t_min t_max"),
    "clip": pure(*_EACH, FOLLOW, constants="min max"),
    "hard_sigmoid": pure(*_EACH, FOLLOW, constants="slope offset"),
    "scale": pure(*_EACH, FOLLOW, constants="scale bias", full_slots="ScaleTensor"),
    "selu": pure(*_EACH, FOLLOW, constants="scale alpha"),
    "softshrink": pure(*_EACH, FOLLOW, constants="lambda"),
    "stanh": pure(*_EACH, FOLLOW, constants="scale_a scale_b"),
    "acos acosh asin asinh atan atanh cosh digamma erfinv exp expm1 lgamma log log10 log1p log2 logit reciprocal "
    "rsqrt sinh softplus square tan tanh_shrink": pure(*_EACH),
    "pow": pure(*_EACH, constants="factor"),
    "bitwise_not isfinite_v2 isinf_v2 isnan_v2 logical_not": pure(*_EACH),
    "assign": pure(*_EACH, FOLLOW, flops=no_flops, adds_up=True),
    "cast": pure(*_EACH, Precision.ANY, adds_up=True),
    "prelu": pure(_prelu, like("X"), FOLLOW),
    "dropout": pure(alike("X Out Mask"), like("X", "Out Mask"), FOLLOW, effect=Effect.RANDOM),
    "rrelu": pure(alike("X Out Noise"), like("X", "Out Noise"), effect=Effect.RANDOM),
    "elementwise_add elementwise_sub": pure(*_BINARY, FOLLOW, grad_shape_only="X Y"),
    "elementwise_div elementwise_max elementwise_min elementwise_mul grad_add": pure(*_BINARY, FOLLOW),
    "elementwise_floordiv elementwise_fmax elementwise_fmin elementwise_mod elementwise_pow": pure(*_BINARY),
    "equal greater_equal greater_than less_equal less_than not_equal": pure(*_BINARY),
    "bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor": pure(*_BINARY),
    "where": pure(_where, _where_shapes, FOLLOW, grad_shape_only="X Y"),
    "sum": pure(alike("X Out"), _sum_shapes, FOLLOW, flops=_sum_flops, adds_up=True),
    # In training they move their scales.
    "fake_dequantize_max_abs fake_quantize_dequantize_moving_average_abs_max "
    "fake_quantize_moving_average_abs_max": pure(shapes=like("X"), effect=Effect.STATEFUL),
}
