"""Between the text format and the binary one."""

import re

from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message

from meshpass.errors import MeshpassError

from .schema import program_class

_PADDLE3_NAMES = {
    "lod_tensor": "dense_tensor",
    "lod_level": "legacy_lod_level",
    "LOD_TENSOR": "DENSE_TENSOR",
    "LOD_TENSOR_ARRAY": "DENSE_TENSOR_ARRAY",
}
_PADDLE2_NAMES = {new: old for old, new in _PADDLE3_NAMES.items()}
_STRING_OR_COMMENT = r""""(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|#.*"""
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
# Paddle 1.x printed this table, which later versions dropped from the schema.
_COMPATIBILITY_TABLE = re.compile(r"^op_compatible_map \{\n(?: .*\n)*\}", re.MULTILINE)
_LONGEST_DETAIL = 160


def to_binary(data: bytes) -> bytes:
    # As escapes, bytes that are not UTF-8 pass through the parser unharmed.
    text = _NOT_ASCII.sub(lambda match: b"\\%03o" % match[0][0], data).decode("ascii")
    text = _COMPATIBILITY_TABLE.sub(lambda match: "\n" * match[0].count("\n"), text)
    message: Message = program_class()()
    try:
        text_format.Parse(_renamed(text, _PADDLE2_NAMES), message)
    except (text_format.ParseError, ValueError) as error:
        raise MeshpassError(f"not a Paddle program, or text that is cut off or damaged ({_detail(error)})") from None
    if missing := _first_missing(message):
        raise MeshpassError(f"the text lacks the required field {missing}")
    return message.SerializeToString()


def from_binary(data: bytes, paddle3: bool) -> bytes:
    try:
        message = program_class().FromString(data)
    except DecodeError:
        raise MeshpassError("the program has a damaged field that text cannot hold; write it as binary") from None
    if missing := _first_missing(message):
        raise MeshpassError(f"the text format has no name for the value of {missing}; write the program as binary")
    text = text_format.MessageToString(message)
    return (_renamed(text, _PADDLE3_NAMES) if paddle3 else text).encode()


def _renamed(text: str, names: dict[str, str]) -> str:
    if not any(name in text for name in names):
        return text
    pattern = rf"{_STRING_OR_COMMENT}|\b(?:{'|'.join(names)})\b"
    return re.sub(pattern, lambda match: names.get(match[0], match[0]), text)


def _first_missing(message: Message) -> str | None:
    if message.IsInitialized():
        return None
    return str(message.FindInitializationErrors()[0])  # type: ignore[attr-defined]


def _detail(error: Exception) -> str:
    """The parser's complaint as one short, printable line: it quotes the file."""
    detail = re.sub(r"^(\d+):\d+ : ", r"line \1: ", str(error)).replace("meshpass.wire.", "")
    detail = "".join(char if char.isprintable() else "?" for char in detail[: _LONGEST_DETAIL + 1])
    return detail.rstrip(".") if len(detail) <= _LONGEST_DETAIL else detail[:_LONGEST_DETAIL] + "..."
