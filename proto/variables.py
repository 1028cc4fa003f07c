"""Variables, to and from bytes."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from meshpass.errors import MeshpassError
from meshpass.ir.attrs import Attr
from meshpass.ir.variable import Shape, Var

from .attrs import IN_VARIABLE, decode_var_attr, encode_var_attr
from .near_misses import SCHEMA_OF_2017
from .schema import as_field, from_text, message_class, other_fields, require_fields
from .validate import check_shape, checked_var_attr

_Variable = message_class("Variable")
_IN_BLOCK, _NAME = 3, 1
_BARE_TYPE = (2, 0)  # the field number and the wire type of a variable's type in 2017

# For each kind of variable that holds a tensor, the field of VariableType that describes it.
_NESTED_FIELDS = {7: "lod_tensor", 13: "tensor_array"}
_FIELDS = {8: "selected_rows", 25: "string", 26: "strings", 27: "vocab", 30: "sparse_coo", 31: "sparse_csr"}
_FIELDS |= _NESTED_FIELDS


def decode_var(encoded: bytes, to_name: Callable[[bytes], str]) -> Var:
    """Its `stored` is its fields without the name, which repeat from layer to layer."""
    message = _Variable.FromString(encoded)
    if len(names := message.name) != 1:
        raise DecodeError("a variable has no name, or two")
    name = to_name(names[0])
    try:
        var = _unnamed(other_fields(message, "name")).replace()
    except MeshpassError as error:
        raise MeshpassError(f"variable {name!r}: {error}") from None
    var.name, var.raw = name, as_field(_IN_BLOCK, encoded)
    return var


@lru_cache(maxsize=1 << 14)
def _unnamed(stored: bytes) -> Var:
    message = _Variable.FromString(stored)
    unknown: Any = UnknownFieldSet(message)
    if not message.HasField("type") and _BARE_TYPE in [(field.field_number, field.wire_type) for field in unknown]:
        raise MeshpassError(f"its type is a bare number, so this is {SCHEMA_OF_2017}")
    require_fields(message.type, "a variable", "type")
    attrs = {attr.name: checked_var_attr(attr) for attr in map(decode_var_attr, message.attrs)}
    var = Var("", kind=message.type.type, attrs=attrs, stored=stored)
    var.persistable, var.is_feed, var.is_parameter = message.persistable, message.need_check_feed, message.is_parameter
    if var.kind in _FIELDS:
        tensor = getattr(message.type, _FIELDS[var.kind])
        if var.kind in _NESTED_FIELDS:
            var.lod_level, tensor = tensor.lod_level, tensor.tensor
        if tensor.ListFields() or UnknownFieldSet(tensor):  # it may be absent, or empty
            require_fields(tensor, "a tensor", "data_type")
            var.dtype, var.shape = tensor.data_type, tuple(tensor.dims)
    check_shape(var.shape)
    return var


def encode_var(var: Var) -> bytes:
    """Encodes the variable and keeps the bytes in `var.raw`."""
    flags = var.persistable, var.is_feed, var.is_parameter
    description, as_read, unknown = _describe(var.stored, var.kind, var.dtype, var.shape, var.lod_level, flags)
    try:
        attrs = map(var.attrs.__getitem__, sorted(var.attrs))
        fields = [
            (as_read and as_read.get(attr)) or encode_var_attr(attr.name, attr.kind, attr.value) for attr in attrs
        ]
    except MeshpassError as error:
        raise MeshpassError(f"cannot write variable {var.name!r}: {error}") from None
    var.raw = as_field(_IN_BLOCK, b"".join([as_field(_NAME, from_text(var.name)), description, *fields, unknown]))
    return var.raw


@lru_cache(maxsize=1 << 14)
def _describe(
    stored: bytes | None, kind: int, dtype: int | None, shape: Shape, lod_level: int, flags: tuple[bool, ...]
) -> tuple[bytes, dict[Attr, bytes], bytes]:
    """The fields between the name and the attributes, the bytes of each stored attribute, and the unknown fields.

    It writes over the stored fields, so that those which the IR leaves out are kept.
    """
    message = _Variable.FromString(stored or b"")
    if message.type.type in _FIELDS and (message.type.type != kind or dtype is None):
        message.type.ClearField(_FIELDS[message.type.type])
    message.type.type = kind
    if kind in _FIELDS and dtype is not None:
        tensor = getattr(message.type, _FIELDS[kind])
        if kind in _NESTED_FIELDS:
            _set_or_clear(tensor, "lod_level", lod_level)
            tensor = tensor.tensor
        tensor.data_type, tensor.dims[:] = dtype, shape
    names = ("persistable", "need_check_feed", "is_parameter", "stop_gradient")
    for name, flag in zip(names, (*flags, message.stop_gradient)):
        _set_or_clear(message, name, flag)
    as_read = {checked_var_attr(decode_var_attr(each)): as_field(IN_VARIABLE, each) for each in message.attrs}
    rest, unknown = other_fields(message, "attrs"), other_fields(message, "type", *names)
    return rest.removesuffix(unknown), as_read, unknown


def _set_or_clear(message: Any, name: str, value: int) -> None:
    """A default is left out, whether or not the file had it, so that the bytes never tell a variable's past."""
    if value:
        setattr(message, name, value)
    else:
        message.ClearField(name)
