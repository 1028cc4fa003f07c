"""What ops compute from small tensors of known numbers, which is how a traced model works out its sizes."""

import math
import operator
import struct
from collections.abc import Callable, Mapping
from functools import partial

from ..ir import FLOATS, HALF, DType, Var
from .row import MOST_NUMBERS, Number, Numbers, Operands, UnsureError
from .sizes import product

NumberRule = Callable[[Operands], Numbers]


def holds_few_numbers(var: Var) -> bool:
    """A scalar or a short vector, though it may have more dimensions of size 1."""
    count = max(var.shape, default=1)
    return 0 < count <= MOST_NUMBERS and product(var.shape) == count and var.dtype not in HALF


def stored_as(dtype: int | None, number: Number | None) -> Number | None:
    if number is None or not math.isfinite(number):
        return None
    if dtype == DType.FLOAT32:
        return float(struct.unpack("f", struct.pack("f", number))[0])
    return number if dtype in FLOATS else int(bool(number) if dtype == DType.BOOL else number)


def _each(function: Callable[..., Number | None], *slots: str) -> NumberRule:
    def rule(o: Operands) -> Numbers:
        operands = [o.numbers(slot) for slot in slots]
        count = max(map(len, operands))
        columns = zip(*[each * count if len(each) == 1 else each for each in operands], strict=True)
        return tuple(None if None in column else function(*column) for column in columns)

    return rule


def _of_all(function: Callable[..., Number]) -> NumberRule:
    return lambda o: (None if None in (x := o.numbers("X")) else function(x),)


def _shape(o: Operands) -> Numbers:
    return tuple(size if size >= 0 else None for size in o.shape("Input"))


def _size(o: Operands) -> Numbers:
    return (count if (count := product(o.shape("Input"))) >= 0 else None,)


def _filled(o: Operands) -> Numbers:
    value = o.numbers("ValueTensor")[0] if o.has("ValueTensor") else float(o.attr("str_value") or o.static("value"))
    return (value,) * product(o.shape("Out"))


def _listed(o: Operands) -> Numbers:
    listed = (o.attr(name) for name in ("int32_values", "int64_values", "fp32_values", "values"))
    return tuple(next(filter(None, listed), ()))


def _slice(o: Operands) -> Numbers:
    start, end, stride = (
        o.given(name.lower(), f"{name}Tensor", f"{name}TensorList", default=(1,))
        for name in ("Starts", "Ends", "Strides")
    )
    if None in (*start, *end) or len(start) != 1 or stride != (1,):
        raise UnsureError("starts")
    return o.numbers("Input")[start[0] : end[0]]


def _gather(o: Operands) -> Numbers:
    x = o.numbers("X")
    return tuple(None if index is None else x[int(index)] for index in o.numbers("Index"))


def _scale(o: Operands) -> Numbers:
    o.without("ScaleTensor")
    scale, bias, after = o.static("scale", 1.0), o.static("bias", 0.0), o.static("bias_after_scale", True)
    if o.variables("X")[0].dtype not in FLOATS and (scale % 1 or bias % 1):
        raise UnsureError("Paddle's kernels differ in where they round")
    return _each(lambda x: x * scale + bias if after else (x + bias) * scale, "X")(o)


def _selected(o: Operands) -> Numbers:
    (branch,) = o.numbers("Mask")
    choices = [o.numbers_of(name) for name in o.names("X")]
    if branch is not None:
        return choices[int(branch)]
    return tuple(each[0] if len(set(each)) == 1 else None for each in zip(*choices, strict=True))


def _unless_negative(function: Callable[[Number, Number], Number], x: Number, y: Number) -> Number | None:
    """Paddle's versions round a negative quotient in different directions."""
    return function(x, y) if x >= 0 and y > 0 else None


def _in_order(o: Operands) -> Numbers:
    return o.numbers("X")


# Each rule gives the elements of all the op's results, in their order.
RULES: dict[str, NumberRule] = {
    "shape": _shape,
    "size": _size,
    "fill_constant": _filled,
    "assign_value": _listed,
    "assign cast concat flatten_contiguous_range memcpy reshape reshape2 share_data split squeeze2 stack unbind "
    "unsqueeze2 unstack": _in_order,
    "slice strided_slice": _slice,
    "gather index_select": _gather,
    "select_input": _selected,
    "scale": _scale,
    "increment": lambda o: _each(partial(operator.add, o.static("step", 1.0)), "X")(o),
    "pow": lambda o: _each(lambda x: math.pow(x, *o.numbers("FactorTensor") or [o.static("factor")]), "X")(o),
    "abs": _each(abs, "X"),
    "ceil": _each(math.ceil, "X"),
    "floor": _each(math.floor, "X"),
    "round": _each(lambda x: None if x % 1 == 0.5 else round(x), "X"),  # Paddle's versions break ties differently
    "sqrt": _each(math.sqrt, "X"),
    "logical_not": _each(operator.not_, "X"),
    "elementwise_add": _each(operator.add, "X", "Y"),
    "elementwise_sub": _each(operator.sub, "X", "Y"),
    "elementwise_mul": _each(operator.mul, "X", "Y"),
    "elementwise_div": _each(operator.truediv, "X", "Y"),
    "elementwise_floordiv": _each(partial(_unless_negative, operator.floordiv), "X", "Y"),
    "elementwise_mod": _each(operator.mod, "X", "Y"),
    "elementwise_pow": _each(math.pow, "X", "Y"),
    "elementwise_max": _each(max, "X", "Y"),
    "elementwise_min": _each(min, "X", "Y"),
    "equal": _each(operator.eq, "X", "Y"),
    "not_equal": _each(operator.ne, "X", "Y"),
    "less_than": _each(operator.lt, "X", "Y"),
    "less_equal": _each(operator.le, "X", "Y"),
    "greater_than": _each(operator.gt, "X", "Y"),
    "greater_equal": _each(operator.ge, "X", "Y"),
    "where": _each(lambda condition, x, y: x if condition else y, "Condition", "X", "Y"),
    "reduce_prod": _of_all(math.prod),
    "reduce_sum": _of_all(sum),
    "reduce_max": _of_all(max),
    "reduce_min": _of_all(min),
}
# The op types that only pick or rearrange the elements of their operand.
MOVING = frozenset(name for names, rule in RULES.items() if rule in (_in_order, _slice) for name in names.split())

# The slots in which a larger number gives no smaller a result, or no smaller a shape. Only there does an upper bound
# lead to another: n - k has none in k.
RISING: Mapping[str, str] = {
    "assign cast ceil concat elementwise_div elementwise_floordiv elementwise_sub flatten_contiguous_range floor "
    "gather increment index_select memcpy reduce_max reduce_min reduce_prod reduce_sum round scale select_input "
    "share_data split sqrt squeeze2 stack unbind unsqueeze2 unstack": "X",
    "elementwise_add elementwise_max elementwise_min elementwise_mul": "X Y",
    "slice strided_slice": "Input",
    "reshape reshape2": "X Shape ShapeTensor",
    "empty gaussian_random randint uniform_random": "ShapeTensor ShapeTensorList",
    "fill_constant": "ShapeTensor ShapeTensorList ValueTensor",
    "expand_v2": "Shape expand_shapes_tensor",
    "tile": "RepeatTimes repeat_times_tensor",
    "range": "End",
    "linspace": "Num",
    "one_hot_v2": "depth_tensor",
    "sequence_mask": "MaxLenTensor",
}
