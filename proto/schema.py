"""Message classes for program.proto: the full schema for text, and a shallow one for the binary format."""

import sys
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message import DecodeError

_LEFT_AS_BYTES = {"vars", "ops", "attrs"}


def _make_shallow(message: Any) -> None:
    """Parts that repeat stay bytes, to be decoded once. Enums become integers, so that unknown values can be read."""
    if message.name == "Program":
        del message.field[1:]  # as unknown fields, all but the blocks keep their order
    if message.name == "Variable":
        message.field[0].label = message.field[0].LABEL_REPEATED  # so that a second name does not hide the first
    for field in message.field:
        if field.name in _LEFT_AS_BYTES or field.type == field.TYPE_ENUM:
            field.type = field.TYPE_BYTES if field.name in _LEFT_AS_BYTES else field.TYPE_INT32
            field.ClearField("type_name")
    for nested in message.nested_type:
        _make_shallow(nested)


@cache
def _pool(shallow: bool) -> Any:
    """Each schema has a pool of its own, so that it cannot clash with Paddle's in one process."""
    (file,) = FileDescriptorSet.FromString(Path(__file__).with_name("program.binpb").read_bytes()).file
    if shallow:
        for message in file.message_type:
            _make_shallow(message)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def message_class(name: str, *, shallow: bool = True) -> Any:
    return message_factory.GetMessageClass(_pool(shallow).FindMessageTypeByName(f"meshpass.wire.{name}"))


def program_class() -> Any:
    return message_class("Program", shallow=False)


def require_fields(message: Any, what: str, *names: str) -> None:
    for name in names:
        if not message.HasField(name):
            raise DecodeError(f"{what} has no {name}")


def other_fields(message: Any, *names: str) -> bytes:
    """Clears the named fields, and encodes the rest, unknown ones included."""
    for name in names:
        message.ClearField(name)
    return message.SerializePartialToString()  # type: ignore[no-any-return]


@lru_cache(maxsize=1 << 14)
def field_header(number: int, size: int) -> bytes:
    """The tag and the length that precede a nested message. The library would copy the message to write them."""
    as_integer: bytes = message_class("Length")(size=size).SerializeToString()
    return bytes([number << 3 | 2]) + as_integer[1:]


def as_field(number: int, encoded: bytes) -> bytes:
    return field_header(number, len(encoded)) + encoded


def to_text(encoded: bytes) -> str:
    return encoded.decode("utf-8", "surrogateescape")  # so that bytes which are not UTF-8 survive the round trip


def from_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def to_name(encoded: bytes) -> str:
    """One object for each name, in all files and in the code, makes every later look-up of it quick."""
    return sys.intern(to_text(encoded))
