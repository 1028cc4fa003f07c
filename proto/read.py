"""From a file's bytes to a program."""

import codecs
import re

from meshpass.errors import MeshpassError
from meshpass.ir.program import Program
from meshpass.proto.blocks import decode_program
from meshpass.proto.validate import check_blocks
from meshpass.proto.wire import WireError

# Every binary program has such a byte, in the tag of a block's index. The first byte tells nothing: it is a newline.
_NOT_TEXT = re.compile(rb"[\x00-\x08]")
_UTF16 = {
    "utf-16": re.compile(rb"\xff\xfe|\xfe\xff"),
    "utf-16-le": re.compile(rb"(?:[\t-~]\x00){4}"),
    "utf-16-be": re.compile(rb"(?:\x00[\t-~]){4}"),
}
_PIR = re.compile(rb'"magic"\s*:\s*"pir"')
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    b"PK\x03\x04": "a zip archive",
    b"\x1f\x8b": "a gzip archive",
    b"\x80\x02": "a pickle, such as saved weights",
    b"\x80\x03": "a pickle, such as saved weights",
    b"\x80\x04": "a pickle, such as saved weights",
    b"\x80\x05": "a pickle, such as saved weights",
}


def read_program(data: bytes) -> Program:
    """Reads a binary or a text ProgramDesc. An error's message is meant to follow "FILE: "."""
    data = _as_utf8(data)
    if not data or data.isspace():
        raise MeshpassError("the file is empty")
    if not _NOT_TEXT.search(data):
        data = _text_to_binary(data)
    try:
        program = decode_program(data)
    except WireError as error:
        _refuse_lookalike(data)
        raise MeshpassError(f"not a Paddle program, or one that is cut off or damaged ({error})") from None
    if not program.blocks:
        raise MeshpassError("not a Paddle program (it has no blocks)")
    check_blocks(program.blocks)
    return program


def _as_utf8(data: bytes) -> bytes:
    """Undoes what editors and shells do to text. Anything else comes back as it is."""
    for encoding, start in _UTF16.items():
        if start.match(data):
            try:
                return data.decode(encoding).encode()
            except UnicodeError:
                return data
    return data.removeprefix(codecs.BOM_UTF8)


def _text_to_binary(text: bytes) -> bytes:
    _refuse_lookalike(text)
    if text.lstrip().startswith(b"{") and _PIR.search(text):
        raise MeshpassError(
            "a Paddle 3 JSON (PIR) program, and meshpass reads only ProgramDesc; export the model with Paddle 2.6"
        )
    from meshpass.proto.text import to_binary

    return to_binary(text)


def lookalike(data: bytes) -> str | None:
    """What a file is, if its first bytes tell."""
    return next((what for start, what in _LOOKALIKES.items() if data.startswith(start)), None)


def _refuse_lookalike(data: bytes) -> None:
    if (what := lookalike(data)) is not None:
        raise MeshpassError(f"not a Paddle program, but {what}") from None
