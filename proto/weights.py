"""A weights file, such as a .pdiparams: tensors one after another, with no names, read in pieces."""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

from meshpass.errors import MeshpassError
from meshpass.ir.variable import ITEM_BYTES, Shape, Var

from .schema import message_class, require_fields

CHUNK_BYTES = 2**22
_START, _SIZE, _DESCRIPTION = struct.Struct("<IQ"), struct.Struct("<Q"), struct.Struct("<Ii")
_Tensor = message_class("VariableType.Tensor")
_MOST_LEVELS, _LONGEST_DESCRIPTION = 64, 4096


class Record(NamedTuple):
    """One tensor, by its offsets in the file."""

    dtype: int
    shape: Shape
    start: int
    values: int  # after the version, the sequence offsets (LoD) and the description
    end: int


def records(stream: BinaryIO) -> Iterator[Record]:
    size, at = stream.seek(0, 2), 0
    while at < size:
        try:
            record = _record(stream, at, size)
        except (DecodeError, struct.error) as error:
            raise MeshpassError(f"not Paddle's weights, or cut off or damaged at byte {at} ({error})") from None
        yield record
        at = record.end


def _record(stream: BinaryIO, start: int, size: int) -> Record:
    stream.seek(start)
    version, levels = _START.unpack(stream.read(_START.size))
    if version != 0 or levels > _MOST_LEVELS:
        raise DecodeError("no tensor starts here")
    for _ in range(levels):
        stream.seek(min(_SIZE.unpack(stream.read(_SIZE.size))[0], size), 1)
    description = stream.tell()
    version, length = _DESCRIPTION.unpack(stream.read(_DESCRIPTION.size))
    if version != 0 or not 0 < length <= _LONGEST_DESCRIPTION:
        raise DecodeError("a tensor has no description")
    message = _Tensor.FromString(stream.read(length))
    require_fields(message, "a tensor", "data_type")
    tensor = Var("", message.data_type, tuple(message.dims))
    if tensor.dtype is None or tensor.dtype not in ITEM_BYTES or min(tensor.shape, default=0) < 0:
        raise DecodeError("a tensor has an unknown data type or a negative size")
    values = description + _DESCRIPTION.size + length
    if values + tensor.nbytes() > size:
        raise DecodeError("a tensor runs past the end")
    return Record(tensor.dtype, tensor.shape, start, values, values + tensor.nbytes())


def chunks(stream: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    for at in range(start, end, CHUNK_BYTES):
        stream.seek(at)
        wanted = min(CHUNK_BYTES, end - at)
        if len(chunk := stream.read(wanted)) != wanted:
            raise MeshpassError("the file was cut off while it was being read")
        yield chunk


def header(dtype: int, shape: Shape) -> bytes:
    """What stands before the values of a tensor that has no sequence offsets."""
    fields: bytes = _Tensor(data_type=dtype, dims=shape).SerializeToString()
    return _START.pack(0, 0) + _DESCRIPTION.pack(0, len(fields)) + fields


def starts_like_weights(data: bytes) -> bool:
    stream = io.BytesIO(data)
    try:
        _record(stream, 0, 2**62)
    except (DecodeError, struct.error):
        return False
    return True
