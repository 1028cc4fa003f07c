"""Variables, to and from bytes."""

from functools import lru_cache
from typing import NamedTuple

from meshpass.errors import MeshpassError
from meshpass.ir.attrs import Attr
from meshpass.ir.variable import Shape, Var
from meshpass.proto import wire
from meshpass.proto.attrs import ON_VAR, decode_attr, encode_var_attr
from meshpass.proto.near_misses import SCHEMA_OF_2017
from meshpass.proto.validate import check_shape, checked_var_attr
from meshpass.proto.wire import FRAMED, VARINT, Fields, framed_field, integer_field

IN_BLOCK = 3
_NAME, _TYPE, _PERSISTABLE, _IS_FEED, _IS_PARAMETER, _STOP_GRADIENT = 1, 2, 3, 4, 5, 6
_KIND = 1  # of VariableType
_TENSOR, _LOD_LEVEL = 1, 2  # of NestedTensor
_DTYPE, _DIMS = 1, 2  # of Tensor
_NAME_TAG = wire.make_tag(_NAME, FRAMED)

# For each kind of variable that holds a tensor, the field of VariableType that describes it.
_NESTED_TENSOR_FIELDS = {7: 3, 13: 4}
_TENSOR_FIELDS = {8: 2, 25: 8, 26: 9, 27: 10, 30: 11, 31: 12} | _NESTED_TENSOR_FIELDS


class _Hidden(NamedTuple):
    """What the IR leaves out: one flag, and the other fields of each nested message."""

    stop_gradient: bool = False
    variable: bytes = b""
    type: bytes = b""
    nested_tensor: bytes = b""
    tensor: bytes = b""


class _Description(NamedTuple):
    """All of a variable but its name. It repeats from layer to layer."""

    dtype: int | None
    shape: Shape
    persistable: bool
    kind: int
    lod_level: int
    is_parameter: bool
    is_feed: bool
    attrs: dict[str, Attr]
    hidden: _Hidden


def decode_var(raw: bytes, at: int, names: dict[bytes, str]) -> Var:
    """The variable whose fields start at `at`. Its `stored` is its fields without the name."""
    if at + 1 < len(raw) and raw[at] == _NAME_TAG and raw[at + 1] < 0x80:
        name_end = at + 2 + raw[at + 1]
        name, stored = raw[at + 2 : name_end], raw[name_end:]
    else:
        fields = Fields(raw[at:])
        name = fields.required(_NAME, FRAMED, "a variable's name")
        stored = fields.rest()
    try:
        dtype, shape, persistable, kind, lod_level, is_parameter, is_feed, attrs, _ = _describe(stored)
    except MeshpassError as error:
        raise MeshpassError(f"variable {names[name]!r}: {error}") from None
    return Var(names[name], dtype, shape, persistable, kind, lod_level, is_parameter, is_feed, attrs, None, stored, raw)


@lru_cache(maxsize=1 << 14)
def _describe(stored: bytes) -> _Description:
    variable = Fields(stored)
    if variable.values(_NAME):
        raise wire.WireError("a variable has two names")
    var_type = variable.message(_TYPE)
    if not var_type and variable.values(_TYPE, VARINT):
        raise MeshpassError(f"its type is a bare number, so this is {SCHEMA_OF_2017}")
    kind = wire.to_int32(var_type.required(_KIND, VARINT, "a variable's type"))
    tensor = var_type.message(_TENSOR_FIELDS[kind]) if kind in _TENSOR_FIELDS else Fields(b"")
    nested = Fields(b"")
    if kind in _NESTED_TENSOR_FIELDS:
        nested, tensor = tensor, tensor.message(_TENSOR)
    dtype = wire.to_int32(tensor.required(_DTYPE, VARINT, "a tensor's data type")) if tensor else None
    shape = tuple(tensor.integers(_DIMS))
    check_shape(shape)
    lod_level = nested.integer(_LOD_LEVEL)
    persistable, is_feed, is_parameter, stop_gradient = (
        variable.integer(number) != 0 for number in (_PERSISTABLE, _IS_FEED, _IS_PARAMETER, _STOP_GRADIENT)
    )
    decoded = (_decode_attr(value) for value in variable.values(ON_VAR))
    attrs = {attr.name: attr for attr in decoded}
    hidden = _Hidden(stop_gradient, variable.rest(), var_type.rest(), nested.rest(), tensor.rest())
    return _Description(dtype, shape, persistable, kind, lod_level, is_parameter, is_feed, attrs, hidden)


@lru_cache(maxsize=4096)
def _decode_attr(value: bytes) -> Attr:
    return checked_var_attr(decode_attr(framed_field(ON_VAR, value), ON_VAR))


def encode_var(var: Var) -> bytes:
    """Encodes the variable and keeps the bytes in `var.raw`.

    Fields at their defaults are left out, whether or not the file had them, so the bytes never tell a variable's past.
    """
    description = _encode_description(
        var.dtype, var.shape, var.kind, var.lod_level, var.persistable, var.is_feed, var.is_parameter, var.stored
    )
    parts = [framed_field(_NAME, wire.from_text(var.name)), description]
    try:
        parts += map(encode_var_attr, map(var.attrs.__getitem__, sorted(var.attrs)))
    except MeshpassError as error:
        raise MeshpassError(f"cannot write variable {var.name!r}: {error}") from None
    if var.stored:
        parts.append(_describe(var.stored).hidden.variable)
    var.raw = framed_field(IN_BLOCK, b"".join(parts))
    return var.raw


@lru_cache(maxsize=1 << 14)
def _encode_description(
    dtype: int | None,
    shape: Shape,
    kind: int,
    lod_level: int,
    persistable: bool,
    is_feed: bool,
    is_parameter: bool,
    stored: bytes | None,
) -> bytes:
    hidden = _describe(stored).hidden if stored else _Hidden()
    var_type = integer_field(_KIND, kind)
    if kind in _TENSOR_FIELDS and dtype is not None:
        tensor = integer_field(_DTYPE, dtype) + b"".join([integer_field(_DIMS, size) for size in shape]) + hidden.tensor
        if kind in _NESTED_TENSOR_FIELDS:
            level = integer_field(_LOD_LEVEL, lod_level) if lod_level else b""
            tensor = framed_field(_TENSOR, tensor) + level + hidden.nested_tensor
        var_type += framed_field(_TENSOR_FIELDS[kind], tensor)
    flags = {
        _PERSISTABLE: persistable,
        _IS_FEED: is_feed,
        _IS_PARAMETER: is_parameter,
        _STOP_GRADIENT: hidden.stop_gradient,
    }
    set_flags = [integer_field(number, 1) for number, value in flags.items() if value]
    return framed_field(_TYPE, var_type + hidden.type) + b"".join(set_flags)
