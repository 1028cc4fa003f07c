"""Constant operands, and the attributes that they become."""

import math
import struct
from collections.abc import Callable
from typing import Any

from meshpass.errors import MeshpassError
from meshpass.ir import FLOATS, Attr, AttrKind, DType
from meshpass.ir.attrs import make_attr
from meshpass.ir.build import LISTED_DTYPES

from ..validate import MOST_DIMENSIONS
from .graph import Value, Values

Number = bool | int | float
FOLDED = ("full", "full_int_array", "stack")  # the ops that go when all their readers hold them as attributes
_LARGEST_INT, _LARGEST_FLOAT = 2**31 - 1, 3.4028235e38


def constant_of(value: Value) -> tuple[Number, ...] | None:
    """The elements of a small tensor, if its maker's attributes give them."""
    maker = value.maker
    if maker is None or value.persistable or len(value.shape) > 1 or not 0 <= math.prod(value.shape) <= MOST_DIMENSIONS:
        return None
    if maker.type == "full":
        return (in_dtype(maker.attrs.get("value"), value.dtype),) * math.prod(value.shape)
    if maker.type == "full_int_array" and isinstance(listed := maker.attrs.get("value"), tuple):
        return tuple(in_dtype(each, value.dtype) for each in listed)
    return None


def elements_of(operand: Values) -> Values | None:
    """The scalars that a list or a stack consists of, as a computed shape does."""
    maker = operand[0].maker
    if len(operand) == 1 and maker is not None and maker.type == "stack" and not operand[0].persistable:
        operand = tuple(maker.reads)
    return operand if all(value.shape in ((), (1,)) for value in operand) else None


def in_dtype(number: object, dtype: int | None) -> Number:
    if not isinstance(number, int | float) or not (dtype in FLOATS or math.isfinite(number)):
        raise MeshpassError(f"the constant {number!r:.40}")
    if dtype in FLOATS:
        return float(number)
    # JSON holds integers as doubles, which round the largest int64 upward.
    return bool(number) if dtype == DType.BOOL else min(int(number), 2**63 - 1)


def _float32(number: Number) -> float:
    if abs(number) > _LARGEST_FLOAT:
        return math.copysign(math.inf, number)
    return float(struct.unpack("f", struct.pack("f", number))[0])


def _exact_float(number: Number) -> float:
    if isinstance(number, int) and _float32(number) != number:
        raise MeshpassError(f"the integer {number}, which its float32 attribute cannot hold")
    return _float32(number)


# For each kind in the table: the attribute's kind, and what converts one item.
_SINGLE: dict[str, tuple[AttrKind, Callable[[Number], Number]]] = {
    "int": (AttrKind.INT, int),
    "long": (AttrKind.LONG, int),
    "float": (AttrKind.FLOAT, _exact_float),
    "double": (AttrKind.FLOAT64, float),
}
_LISTS: dict[str, tuple[AttrKind, Callable[[Number], Number]]] = {
    "ints": (AttrKind.INTS, int),
    "indices": (AttrKind.INTS, lambda index: max(-_LARGEST_INT, min(int(index), _LARGEST_INT))),
    "longs": (AttrKind.LONGS, int),
    "floats": (AttrKind.FLOATS, _float32),
}
LIST_KINDS = frozenset(_LISTS)
# Paddle 2.6 lists the values of a tensor under a name for each dtype, and Paddle 3 as scalars.
TYPED_LISTS = {dtype: next(iter(lists.items())) for dtype, lists in LISTED_DTYPES.items()}


def attributes(name: str, kind: str, value: Any, dtype: int | None) -> list[Attr]:
    """The attributes that hold a value. `dtype` is that of the op's result."""
    try:
        return _attributes(name, kind or {tuple: "ints", float: "float"}.get(type(value), ""), value, dtype)
    except (KeyError, OverflowError, TypeError, ValueError):
        raise MeshpassError(f"{name}={value!r:.40}") from None


def _attributes(name: str, kind: str, value: Any, dtype: int | None) -> list[Attr]:
    if kind in _SINGLE:
        single, convert = _SINGLE[kind]
        return [make_attr(name, convert(value), single)]
    if kind in _LISTS:
        plural, convert = _LISTS[kind]
        return [make_attr(name, tuple(map(convert, value)), plural)]
    if kind == "dtype":
        return [make_attr(name, dtype)]
    if kind == "number":  # the text keeps the digits that a float32 loses
        number = in_dtype(value, dtype)
        return [make_attr(name, _float32(number)), make_attr("str_value", str(number + 0))]
    if kind == "numbers":
        if dtype not in TYPED_LISTS:
            raise MeshpassError("listed values of a dtype that is not bool, int32, int64, float32 or float64")
        typed, plural = TYPED_LISTS[dtype]
        numbers = tuple(in_dtype(each, dtype) for each in value)
        return [make_attr(name, numbers, AttrKind.SCALARS), make_attr(typed, numbers, plural)]
    return [make_attr(name, value)]
