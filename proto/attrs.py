"""Attributes of ops and of variables, to and from bytes."""

import operator
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from meshpass.errors import MeshpassError
from meshpass.ir.attrs import Attr, AttrKind
from meshpass.proto import wire
from meshpass.proto.wire import FIXED32, FIXED64, FRAMED, VARINT, Fields, WireError, framed_field, integer_field

_NAME, _KIND = 1, 2
_SINGLE, _DOUBLE = struct.Struct("<f"), struct.Struct("<d")


class _Codec(NamedTuple):
    wire_type: int
    decode: Callable[[bytes], Any]
    encode: Callable[[Any], bytes]
    default: Any


def _integer_encoder(bits: int) -> Callable[[Any], bytes]:
    def encode(value: Any) -> bytes:
        number = operator.index(value)
        if not -(1 << bits - 1) <= number < 1 << bits - 1:
            raise OverflowError
        return wire.varint(number)

    return encode


def _decode_complex(value: bytes) -> complex:
    fields = Fields(value)
    real, imaginary = (_FLOAT64.decode(fields.required(part, FIXED64, "half a complex number")) for part in (1, 2))
    return complex(real, imaginary)


def _encode_complex(value: complex) -> bytes:
    return _Place(1, _FLOAT64).encode(value.real) + _Place(2, _FLOAT64).encode(value.imag)


def _decode_scalar(value: bytes) -> Any:
    fields = Fields(value)
    kind = fields.integer(1)
    if kind not in _SCALARS:
        raise WireError(f"a scalar has the unknown type {kind}")
    return _SCALARS[kind][1].decode(fields)


def _encode_scalar(value: Any) -> bytes:
    for kind, (python_type, place) in _SCALARS.items():
        if isinstance(value, python_type):
            return integer_field(1, kind) + place.encode(value)
    raise TypeError


_INT32 = _Codec(VARINT, wire.to_int32, _integer_encoder(32), 0)
_INT64 = _Codec(VARINT, wire.to_int, _integer_encoder(64), 0)
_BOOL = _Codec(VARINT, lambda value: wire.to_int(value) != 0, lambda value: b"\1" if value else b"\0", False)
_FLOAT32 = _Codec(FIXED32, lambda value: _SINGLE.unpack(value)[0], _SINGLE.pack, 0.0)
_FLOAT64 = _Codec(FIXED64, lambda value: _DOUBLE.unpack(value)[0], _DOUBLE.pack, 0.0)
_TEXT = _Codec(FRAMED, wire.to_text, wire.from_text, "")
_COMPLEX = _Codec(FRAMED, _decode_complex, _encode_complex, 0j)
_SCALAR = _Codec(FRAMED, _decode_scalar, _encode_scalar, False)


class _Place(NamedTuple):
    """The field that holds a value."""

    number: int
    codec: _Codec
    repeated: bool = False

    def decode(self, fields: Fields) -> Any:
        values = fields.values(self.number, self.codec.wire_type)
        if self.repeated:
            return tuple(map(self.codec.decode, values))
        return self.codec.decode(values[-1]) if values else self.codec.default

    def encode(self, value: Any) -> bytes:
        if self.repeated != isinstance(value, tuple):
            raise TypeError
        if self.repeated and self.codec is _TEXT:  # long lists of few distinct texts, such as operands' mappings
            fields = {item: framed_field(self.number, wire.from_text(item)) for item in set(value)}
            return b"".join(map(fields.__getitem__, value))
        wire_type, _, encode, _ = self.codec
        items = value if self.repeated else (value,)
        return b"".join([wire.plain_field(self.number, wire_type, encode(item)) for item in items])


# bool comes before int, of which it is a subclass.
_SCALARS: dict[int, tuple[type, _Place]] = {
    1: (bool, _Place(2, _BOOL)),
    2: (int, _Place(3, _INT64)),
    3: (float, _Place(4, _FLOAT64)),
    4: (complex, _Place(5, _COMPLEX)),
}

# An attribute's owner is told by the field of the owner that holds it, and so by the first byte of `raw`.
ON_OP, ON_VAR = 4, 7
OP_ATTR_TAG, VAR_ATTR_TAG = wire.make_tag(ON_OP, FRAMED), wire.make_tag(ON_VAR, FRAMED)
_PLACES: dict[int, dict[int, _Place]] = {
    ON_OP: {
        AttrKind.INT: _Place(3, _INT32),
        AttrKind.FLOAT: _Place(4, _FLOAT32),
        AttrKind.STRING: _Place(5, _TEXT),
        AttrKind.INTS: _Place(6, _INT32, True),
        AttrKind.FLOATS: _Place(7, _FLOAT32, True),
        AttrKind.STRINGS: _Place(8, _TEXT, True),
        AttrKind.BOOLEAN: _Place(10, _BOOL),
        AttrKind.BOOLEANS: _Place(11, _BOOL, True),
        AttrKind.BLOCK: _Place(12, _INT32),
        AttrKind.LONG: _Place(13, _INT64),
        AttrKind.BLOCKS: _Place(14, _INT32, True),
        AttrKind.LONGS: _Place(15, _INT64, True),
        AttrKind.FLOAT64S: _Place(16, _FLOAT64, True),
        AttrKind.VAR: _Place(17, _TEXT),
        AttrKind.VARS: _Place(18, _TEXT, True),
        AttrKind.FLOAT64: _Place(19, _FLOAT64),
        AttrKind.SCALAR: _Place(20, _SCALAR),
        AttrKind.SCALARS: _Place(21, _SCALAR, True),
    },
    ON_VAR: {
        AttrKind.INT: _Place(3, _INT32),
        AttrKind.STRING: _Place(4, _TEXT),
        AttrKind.INTS: _Place(5, _INT32, True),
    },
}


def kind_name(kind: int) -> str:
    return AttrKind(kind).name if kind in _PLACES[ON_OP] else f"kind {kind}"


def decode_attr(raw: bytes, owner: int) -> Attr:
    """An attribute of a kind that is not known has the bytes of its other fields as its value."""
    fields = Fields(wire.unframed(raw))
    name = wire.to_text(fields.required(_NAME, FRAMED, "an attribute's name"))
    kind = wire.to_int32(fields.required(_KIND, VARINT, "an attribute's type"))
    place = _PLACES[owner].get(kind)
    return Attr(name, kind, place.decode(fields) if place else fields.rest(), raw)


def encode_op_attr(attr: Attr) -> bytes:
    if attr.raw is None:
        attr.raw = _encode(attr.name, attr.kind, attr.value, ON_OP)
    return attr.raw if attr.raw[0] == OP_ATTR_TAG else _encode_shared(attr.name, attr.kind, attr.value, ON_OP)


def encode_var_attr(attr: Attr) -> bytes:
    """One Attr may sit on both ops and variables, which encode it differently. Its `raw` is left to the ops."""
    if attr.raw is not None and attr.raw[0] == VAR_ATTR_TAG:
        return attr.raw
    return _encode_shared(attr.name, attr.kind, attr.value, ON_VAR)


def _encode(name: str, kind: int, value: Any, owner: int) -> bytes:
    place = _PLACES[owner].get(kind)
    if place is None and not isinstance(value, bytes):
        holder = "an op" if owner == ON_OP else "a variable"
        raise MeshpassError(f"attribute {name!r} is {kind_name(kind)}, which Paddle cannot load on {holder}")
    try:
        encoded = place.encode(value) if place else value
    except (AttributeError, OverflowError, TypeError, UnicodeError, struct.error):
        raise MeshpassError(f"attribute {name!r} is {kind_name(kind)} and cannot hold {value!r}") from None
    return framed_field(owner, _head(name, kind) + encoded)


@lru_cache(maxsize=4096)
def _head(name: str, kind: int) -> bytes:
    return framed_field(_NAME, wire.from_text(name)) + integer_field(_KIND, kind)


# Only for what variables can hold: equal floats, such as 0.0 and -0.0, may differ in their bytes.
_encode_shared = lru_cache(maxsize=4096)(_encode)
