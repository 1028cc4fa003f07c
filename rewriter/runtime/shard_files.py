"""Safetensors files, written and read one tensor at a time.

The safetensors package writes only from a dict of all the arrays, which would double a rank's memory.
"""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..files.atomic import durable
from ..ir import Shape
from .backend import Array

DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "complex64": "C64",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}
_NUMPY_DTYPES = {code: name for name, code in DTYPES.items()}
_LENGTH_BYTES = 8  # a file begins with the length of its JSON header
_CHUNK_BYTES = 1 << 20


class Digest(NamedTuple):
    size: int
    crc32: int


def write(path: Path, declared: Mapping[str, tuple[str, Shape]], value_of: Callable[[str], Array]) -> Digest:
    """`declared` gives each tensor's dtype and shape. A value is asked for only when the one before is written."""
    # With the widest elements first, and the header padded, every tensor is aligned.
    names = sorted(declared, key=lambda name: -np.dtype(declared[name][0]).itemsize)
    entries, end = {}, 0
    for name in names:
        dtype, shape = declared[name]
        start, end = end, end + math.prod(shape) * np.dtype(dtype).itemsize
        entries[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    header = len(header).to_bytes(_LENGTH_BYTES, "little") + header
    with durable(path) as file:
        file.write(header)
        crc32 = zlib.crc32(header)
        for name in names:
            dtype, shape = declared[name]
            data = np.ascontiguousarray(value_of(name), dtype).reshape(math.prod(shape)).data
            file.write(data)
            crc32 = zlib.crc32(data, crc32)
            del data  # before the next is fetched
        return Digest(file.tell(), crc32)


def digest(path: Path) -> Digest:
    crc32 = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            crc32 = zlib.crc32(chunk, crc32)
        return Digest(file.tell(), crc32)


class Reader:
    """Of a file whose digest has been checked."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._entries = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            self._path, self._start = path, file.tell()

    def mapped(self, name: str) -> Array:
        """Only the parts of it that are used are read from the disk."""
        entry = self._entries[name]
        offset = self._start + entry["data_offsets"][0]
        return np.memmap(self._path, _NUMPY_DTYPES[entry["dtype"]], "r", offset, tuple(entry["shape"]))
