"""From a file's bytes to a program."""

import codecs
import re

from meshpass.errors import MeshpassError
from meshpass.ir.program import Program
from meshpass.proto.blocks import decode_program
from meshpass.proto.near_misses import near_miss
from meshpass.proto.validate import check_blocks
from meshpass.proto.wire import WireError

# Every binary program has such a byte, in the tag of a block's index. The first byte tells nothing: it is a newline.
_NOT_TEXT = re.compile(rb"[\x00-\x08]")
_UTF16 = {
    "utf-16": re.compile(rb"\xff\xfe|\xfe\xff"),
    "utf-16-le": re.compile(rb"(?:[\t-~]\x00){4}"),
    "utf-16-be": re.compile(rb"(?:\x00[\t-~]){4}"),
}
# Checked before the parser starts, which takes long to give up on a large file.
_TEXT_START = re.compile(
    rb"(?:\s|#[^\r\n]*[\r\n]){0,4096}\s*(?:blocks|version|op_version_map|op_compatible_map)\s*[:{<]"
)


def read_program(data: bytes) -> Program:
    """Reads a binary or a text ProgramDesc. An error's message is meant to follow "FILE: "."""
    data = as_utf8(data)
    if not data or data.isspace():
        raise MeshpassError("the file is empty")
    try:
        program = _decoded(data if _NOT_TEXT.search(data) else _text_to_binary(data))
    except MeshpassError as error:
        raise MeshpassError(near_miss(data) or str(error)) from None
    check_blocks(program.blocks)
    return program


def _decoded(data: bytes) -> Program:
    try:
        program = decode_program(data)
    except WireError as error:
        raise MeshpassError(f"not a Paddle program, or one that is cut off or damaged ({error})") from None
    if not program.blocks:
        raise MeshpassError("not a Paddle program (it has no blocks)")
    return program


def as_utf8(data: bytes) -> bytes:
    """Undoes what editors and shells do to text. Anything else comes back as it is."""
    for encoding, start in _UTF16.items():
        if start.match(data):
            try:
                return data.decode(encoding).encode().removeprefix(codecs.BOM_UTF8)
            except UnicodeError:
                return data
    return data.removeprefix(codecs.BOM_UTF8)


def _text_to_binary(text: bytes) -> bytes:
    if not _TEXT_START.match(text):
        raise MeshpassError("not a Paddle program: it is text, but does not start with `blocks {`")
    from meshpass.proto.text import to_binary

    return to_binary(text.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
