"""The forms in which an op gives back its input."""

from collections.abc import Callable, Mapping

from ..ir import FLOATS, DType, Op, Var
from .row import Operands
from .rules import UNCOVERED
from .table import by_type

_WIDE_INTEGERS = {DType.INT16, DType.INT32, DType.INT64}
# For each dtype, the others that hold all its values.
_WIDER: dict[int | None, set[DType]] = {
    DType.BOOL: {DType.UINT8, DType.INT8, *_WIDE_INTEGERS, *FLOATS},
    DType.UINT8: {*_WIDE_INTEGERS, *FLOATS},
    DType.INT8: {*_WIDE_INTEGERS, *FLOATS},
    DType.INT16: {DType.INT32, DType.INT64, DType.FLOAT32, DType.FLOAT64},
    DType.INT32: {DType.INT64, DType.FLOAT64},
    DType.FLOAT16: {DType.FLOAT32, DType.FLOAT64},
    DType.BFLOAT16: {DType.FLOAT32, DType.FLOAT64},
    DType.FLOAT32: {DType.FLOAT64},
}


def holds_exactly(wide: int | None, narrow: int | None) -> bool:
    return wide == narrow or wide in _WIDER.get(narrow, ())


def _drops_nothing(o: Operands) -> bool:
    """In test mode, the older implementation multiplies by the share that training kept."""
    upscales = o.static("dropout_implementation", "") == "upscale_in_train"
    return bool((o.static("is_test", False) and upscales) or o.static("dropout_prob") == 0)


_RULES: dict[str, Callable[[Operands], bool]] = by_type(
    {
        "assign concat sum": lambda o: True,
        "cast": lambda o: o.static("in_dtype") == o.static("out_dtype"),
        "dropout dropout_nd": _drops_nothing,
        "scale": lambda o: o.static("scale", 1) == 1 and o.static("bias", 0) == 0,
        "transpose transpose2": lambda o: o.static("axis") == tuple(range(len(o.shape("X")))),
    }
)


def is_identity(op: Op, variables: Mapping[str, Var]) -> bool:
    """Whether Out equals X at every run, whatever sizes are fed."""
    rule = _RULES.get(op.type)
    if rule is None or op.reads != (op.input("X"),) or op.output("Out") is None:
        return False
    try:
        return rule(Operands(op, variables))
    except UNCOVERED:
        return False
