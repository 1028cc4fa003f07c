"""Tensors made from attributes and from shapes."""

from typing import Any

import numpy as np

from ...ir import DType, Shape
from ...ir.numbers import Array
from ..call import Call, Kernel, Results
from .operands import integers, number, numpy_type

_VALUE_LISTS = ("values", "fp32_values", "fp64_values", "int32_values", "int64_values", "bool_values")


def given_shape(call: Call) -> Shape:
    return integers(call, "shape", "ShapeTensor", "ShapeTensorList")


def _constant(call: Call) -> Any:
    text = call.attr("str_value", "")
    if text and call.get("ValueTensor") is None:
        return int(text) if text.lstrip("-").isdigit() else float(text)  # a float would round a large int64
    return number(call, "value", 0.0, "ValueTensor")


def _fill_like(call: Call) -> Results:
    dtype = call["X"].dtype if call.attr("dtype", -1) == -1 else numpy_type(call)
    return {"Out": np.full(call["X"].shape, number(call, "value", 0.0), dtype)}


def _fill_batch_like(call: Call) -> Results:
    shape = list(given_shape(call))
    shape[call.attr("output_dim_idx", 0)] = call["Input"].shape[call.attr("input_dim_idx", 0)]
    return {"Out": np.full(shape, _constant(call), numpy_type(call))}


def _empty(call: Call) -> Results:
    """Values that spoil whatever reads them."""
    dtype = numpy_type(call)
    spoiled = np.iinfo(dtype).max // 3 if dtype.kind in "iu" else np.nan
    return {"Out": np.full(given_shape(call), spoiled, dtype)}


def listed_values(call: Call) -> Array:
    values = next((found for name in _VALUE_LISTS if (found := call.attr(name))), ())
    return np.array(values, numpy_type(call)).reshape(given_shape(call))


def _range(call: Call) -> Results:
    start, end, step = (call[slot].item() for slot in ("Start", "End", "Step"))
    if not step:
        raise ValueError("the step is 0")
    return {"Out": np.arange(start, end, step).astype(call["Start"].dtype)}


def _linspace(call: Call) -> Results:
    dtype = numpy_type(call)
    start, stop = (call[slot].astype(dtype).item() for slot in ("Start", "Stop"))
    return {"Out": np.linspace(start, stop, call["Num"].item()).astype(dtype)}


def _eye(call: Call) -> Results:
    rows, columns = number(call, "num_rows"), number(call, "num_columns", -1)
    return {"Out": np.eye(rows, rows if columns == -1 else columns, dtype=numpy_type(call))}


def _sequence_mask(call: Call) -> Results:
    lengths, longest = call["X"], number(call, "maxlen", -1, "MaxLenTensor")
    steps = np.arange(lengths.max() if longest < 0 else longest)
    return {"Y": (steps < lengths[..., None]).astype(numpy_type(call, "out_dtype", DType.INT64))}


KERNELS = {
    "fill_constant": Kernel(lambda call: {"Out": np.full(given_shape(call), _constant(call), numpy_type(call))}),
    "fill_any_like fill_zeros_like": Kernel(_fill_like),
    "fill_constant_batch_size_like": Kernel(_fill_batch_like),
    "empty": Kernel(_empty),
    "assign_value": Kernel(lambda call: {"Out": listed_values(call)}),
    "range": Kernel(_range),
    "linspace": Kernel(_linspace),
    "eye": Kernel(_eye),
    "sequence_mask": Kernel(_sequence_mask),
    "shape": Kernel(lambda call: {"Out": np.array(call["Input"].shape, np.int32)}),
    "size": Kernel(lambda call: {"Out": np.array(call["Input"].size, np.int64)}),
}
