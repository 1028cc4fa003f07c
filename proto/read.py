"""From a file's bytes to a program."""

import json
import re

from google.protobuf.message import DecodeError

from meshpass.errors import MeshpassError
from meshpass.ir.identity import identify
from meshpass.ir.program import Program

from .blocks import Decoded, decode_program
from .near_misses import near_miss
from .schema import from_text
from .validate import check_blocks
from .write import write_program

# Every binary program has such a byte, in the tag of a block's index. The first byte tells nothing: it is a newline.
_NOT_TEXT = re.compile(rb"[\x00-\x08]")
_JSON_START = re.compile(rb'\s*\{\s*"')
# Checked before the parser starts, which takes long to give up on a large file.
_TEXT_START = re.compile(
    rb"(?:\s|#[^\r\n]*[\r\n]){0,4096}\s*(?:blocks|version|op_version_map|op_compatible_map)\s*[:{<]"
)


def read_program(data: bytes, last: Decoded | None = None) -> Program:
    """Reads a binary or a text ProgramDesc, or Paddle 3's JSON. An error's message is meant to follow "FILE: "."""
    try:
        data = _in_utf8(data)
        if not data or data.isspace():
            raise MeshpassError("the file is empty")
        program = _decoded(_as_binary(data), last)
    except MeshpassError as error:
        raise MeshpassError(near_miss(data) or str(error)) from None
    check_blocks(program.blocks)
    return identify(program)


def _as_binary(data: bytes) -> bytes:
    if _NOT_TEXT.search(data):
        return data
    if _JSON_START.match(data):
        from .pir import translate_json  # its table takes time to build

        return write_program(translate_json(data))
    return _text_to_binary(data)


def _decoded(data: bytes, last: Decoded | None) -> Program:
    try:
        program = decode_program(data, last)
    except DecodeError as error:
        raise MeshpassError(f"not a Paddle program, or one that is cut off or damaged ({error})") from None
    if not program.blocks:
        raise MeshpassError("not a Paddle program (it has no blocks)")
    return program


def _in_utf8(data: bytes) -> bytes:
    """A binary program counts as UTF-8, and so stays as it is."""
    encoding = json.detect_encoding(data)
    try:
        return data if encoding == "utf-8" else from_text(data.decode(encoding, "surrogateescape"))
    except UnicodeError:
        raise MeshpassError("not a Paddle program, or one that is cut off or damaged") from None


def _text_to_binary(text: bytes) -> bytes:
    from .text import to_binary  # the text parser is slow to import

    if not _TEXT_START.match(text):
        raise MeshpassError("not a Paddle program: it is text, but does not start with `blocks {`")
    return to_binary(text.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
