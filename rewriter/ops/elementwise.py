"""Ops that work on each element alone."""

from functools import partial

from ..ir import Shape
from .row import Dims, Effect, Factors, Operands, Precision, UnsureError
from .rules import FOLLOW, REARRANGING, Shapes, alike, like, no_flops, pure, relate
from .sizes import broadcast, own_dims, same_shape, trailing_dims
from .traits import Trait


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


_unary = partial(pure, alike("X Out"), like("X"))
_of_two = partial(pure, _binary, _binary_shapes)

ROWS = {
    "abs ceil floor gelu hard_swish logsigmoid mish relu round silu sqrt swish": _unary(FOLLOW),
    "cos erf relu6 sigmoid sign sin softsign tanh": _unary(FOLLOW, traits={Trait.BOUNDED}),
    "celu elu leaky_relu": _unary(FOLLOW, constants="alpha"),
    "hard_shrink thresholded_relu": _unary(FOLLOW, constants="threshold"),
    "brelu": _unary(FOLLOW, constants="t_min t_max"),
    "clip": _unary(FOLLOW, constants="min max", traits={Trait.CLAMPS}),
    "hard_sigmoid": _unary(FOLLOW, constants="slope offset"),
    "scale": _unary(FOLLOW, constants="scale bias", full_slots="ScaleTensor", traits={Trait.LINEAR, Trait.SCALES}),
    "selu": _unary(FOLLOW, constants="scale alpha"),
    "softshrink": _unary(FOLLOW, constants="lambda"),
    "stanh": _unary(FOLLOW, constants="scale_a scale_b"),
    "acos acosh asin asinh atan atanh cosh digamma erfinv exp expm1 lgamma log log10 log1p log2 logit reciprocal "
    "rsqrt sinh softplus square tan tanh_shrink": _unary(),
    "pow": _unary(constants="factor"),
    "bitwise_not isfinite_v2 isinf_v2 isnan_v2 logical_not": _unary(),
    "assign": _unary(FOLLOW, flops=no_flops, adds_up=True, traits=REARRANGING),
    "cast": _unary(Precision.ANY, adds_up=True, traits={*REARRANGING, Trait.CASTS}),
    "prelu": pure(_prelu, like("X"), FOLLOW),
    "dropout": pure(
        alike("X Out Mask"), like("X", "Out Mask"), FOLLOW, effect=Effect.RANDOM, traits={Trait.TAKES_SEED}
    ),
    "rrelu": pure(alike("X Out Noise"), like("X", "Out Noise"), effect=Effect.RANDOM),
    "elementwise_add": _of_two(
        FOLLOW, grad_shape_only="X Y", traits={Trait.LINEAR, Trait.ADDS, Trait.ADDS_HALF_TO_FLOAT}
    ),
    "elementwise_sub": _of_two(FOLLOW, grad_shape_only="X Y", traits={Trait.LINEAR}),
    "elementwise_mul": _of_two(FOLLOW, traits={Trait.MULTIPLIES}),
    "elementwise_div": _of_two(FOLLOW, traits={Trait.DIVIDES}),
    "elementwise_max elementwise_min grad_add": _of_two(FOLLOW),
    "elementwise_floordiv elementwise_fmax elementwise_fmin elementwise_mod elementwise_pow": _of_two(),
    "equal greater_equal greater_than less_equal less_than not_equal": _of_two(),
    "bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor": _of_two(),
    "where": pure(_where, _where_shapes, FOLLOW, grad_shape_only="X Y"),
    "sum": pure(
        alike("X Out"), _sum_shapes, FOLLOW, flops=_sum_flops, adds_up=True, traits={Trait.LINEAR, Trait.SUMS_INPUTS}
    ),
    "fake_dequantize_max_abs": pure(shapes=like("X"), effect=Effect.STATEFUL, traits={Trait.DEQUANTIZES}),
    # In training they move their scales.
    "fake_quantize_dequantize_moving_average_abs_max fake_quantize_moving_average_abs_max": pure(
        shapes=like("X"), effect=Effect.STATEFUL, traits={Trait.QUANTIZES}
    ),
}
