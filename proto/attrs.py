"""Attributes of ops and of variables, to and from bytes."""

import operator
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from google.protobuf.message import DecodeError

from meshpass.errors import MeshpassError
from meshpass.ir.attrs import Attr, AttrKind

from .schema import as_field, from_text, message_class, other_fields, require_fields, to_name, to_text

_OpAttr, _VariableAttr = message_class("OpAttr"), message_class("VariableAttr")
_IN_OP, IN_VARIABLE = 4, 7
# For each type of scalar, its Python type and its field. bool comes before int, of which it is a subclass.
_SCALARS = {1: (bool, "b"), 2: (int, "i"), 3: (float, "r"), 4: (complex, "c")}


def _decode_scalar(scalar: Any) -> Any:
    if not scalar.ListFields():  # as with other kinds, a value that is absent has its default
        return False
    if scalar.type not in _SCALARS:
        raise DecodeError(f"a scalar has the unknown type {scalar.type}")
    python_type, field = _SCALARS[scalar.type]
    if not scalar.IsInitialized():
        raise DecodeError("half a complex number is missing")
    return complex(scalar.c.r, scalar.c.i) if python_type is complex else getattr(scalar, field)


def _encode_scalar(value: Any) -> dict[str, Any]:
    for kind, (python_type, field) in _SCALARS.items():
        if isinstance(value, python_type):
            return {"type": kind, field: {"r": value.real, "i": value.imag} if isinstance(value, complex) else value}
    raise TypeError


def _float32(value: Any) -> Any:
    """Raises for a number that is too large, where the library would write infinity."""
    return struct.unpack("<f", struct.pack("<f", value))[0]


# How an item is decoded, and how it is encoded.
_Conversion = tuple[Callable[[Any], Any], Callable[[Any], Any]]
_INT, _BOOL = (int, lambda value: int(operator.index(value))), (bool, bool)
_FLOAT32, _FLOAT64 = (float, _float32), (float, lambda value: value)
_TEXT, _SCALAR = (to_text, from_text), (_decode_scalar, _encode_scalar)

# For each kind: the field that holds the value, how an item converts, and whether the value is a list.
_Fields = dict[int, tuple[str, _Conversion, bool]]
_OP_FIELDS: _Fields = {
    AttrKind.INT: ("i", _INT, False),
    AttrKind.FLOAT: ("f", _FLOAT32, False),
    AttrKind.STRING: ("s", _TEXT, False),
    AttrKind.INTS: ("ints", _INT, True),
    AttrKind.FLOATS: ("floats", _FLOAT32, True),
    AttrKind.STRINGS: ("strings", _TEXT, True),
    AttrKind.BOOLEAN: ("b", _BOOL, False),
    AttrKind.BOOLEANS: ("bools", _BOOL, True),
    AttrKind.BLOCK: ("block_idx", _INT, False),
    AttrKind.LONG: ("l", _INT, False),
    AttrKind.BLOCKS: ("blocks_idx", _INT, True),
    AttrKind.LONGS: ("longs", _INT, True),
    AttrKind.FLOAT64S: ("float64s", _FLOAT64, True),
    AttrKind.VAR: ("var_name", _TEXT, False),
    AttrKind.VARS: ("vars_name", _TEXT, True),
    AttrKind.FLOAT64: ("float64", _FLOAT64, False),
    AttrKind.SCALAR: ("scalar", _SCALAR, False),
    AttrKind.SCALARS: ("scalars", _SCALAR, True),
}
_VAR_FIELDS: _Fields = {kind: _OP_FIELDS[kind] for kind in (AttrKind.INT, AttrKind.STRING, AttrKind.INTS)}


def kind_name(kind: int) -> str:
    return AttrKind(kind).name if kind in _OP_FIELDS else f"kind {kind}"


def decode_op_attr(encoded: bytes) -> Attr:
    return _decode(_OpAttr.FromString(encoded), _OP_FIELDS, as_field(_IN_OP, encoded))


def decode_var_attr(encoded: bytes) -> Attr:
    """One Attr may sit on both ops and variables, which encode it differently. Its `raw` is left to the ops."""
    return _decode(_VariableAttr.FromString(encoded), _VAR_FIELDS, None)


def _decode(message: Any, fields: _Fields, raw: bytes | None) -> Attr:
    """An attribute of a kind that is not known has the bytes of its other fields as its value."""
    require_fields(message, "an attribute", "name", "type")
    name, kind = to_name(message.name), message.type
    if kind not in fields:
        return Attr(name, kind, other_fields(message, "name", "type"), raw)
    field, (decode, _), is_list = fields[kind]
    value = getattr(message, field)
    return Attr(name, kind, tuple(map(decode, value[:])) if is_list else decode(value), raw)


def encode_op_attr(attr: Attr) -> bytes:
    """Encodes the attribute and keeps the bytes in `attr.raw`."""
    attr.raw = as_field(_IN_OP, _encode(attr, _OpAttr, _OP_FIELDS, "an op"))
    return attr.raw


@lru_cache(maxsize=1 << 14)  # safe, since variables hold no floats: 0.0 equals -0.0, but their bytes differ
def encode_var_attr(name: str, kind: int, value: Any) -> bytes:
    return as_field(IN_VARIABLE, _encode(Attr(name, kind, value), _VariableAttr, _VAR_FIELDS, "a variable"))


def _encode(attr: Attr, make: Callable[..., Any], fields: _Fields, owner: str) -> bytes:
    name, kind, value = attr.name, attr.kind, attr.value
    if kind not in fields:
        if not isinstance(value, bytes):
            raise MeshpassError(f"attribute {name!r} is {kind_name(kind)}, which Paddle cannot load on {owner}")
        return other_fields(make(name=from_text(name), type=kind)) + value
    field, (_, encode), is_list = fields[kind]
    try:
        if is_list != isinstance(value, tuple):
            raise TypeError
        converted = list(map(encode, value)) if is_list else encode(value)
        return other_fields(make(name=from_text(name), type=kind, **{field: converted}))
    except (AttributeError, OverflowError, TypeError, ValueError, struct.error):
        raise MeshpassError(f"attribute {name!r} is {kind_name(kind)} and cannot hold {value!r}") from None
