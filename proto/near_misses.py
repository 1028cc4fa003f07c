"""Files that are taken for programs: what each is, and what to do. All are told by their first bytes."""

import re
from contextlib import suppress
from itertools import islice

from google.protobuf.message import DecodeError

from .schema import message_class
from .weights import starts_like_weights

HEAD_BYTES = 2**16
SCHEMA_OF_2017 = (
    "a program in Paddle's schema of 2017, which later versions cannot load either; export the model with Paddle 2.6"
)

_LFS = "a Git LFS pointer; fetch the file with `git lfs pull`"
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\x1f\x8b": "a gzip archive; unpack it first",
}
_PICKLE = "a pickle, such as the weights that paddle.save writes"
_FRAMED_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_ENOUGH_OPCODES = 12
_ONNX_GRAPH = re.compile(rb"\x3a")  # the tag of field 7
_ENOUGH_TAGS = 64
_TEXTS = {
    re.compile(rb"\s*\{ // block 0"): (
        "the summary that print(program) gives, which cannot be read back; save program.desc.serialize_to_string()"
    ),
    re.compile(rb"\s*<(?:!doctype html|html)", re.IGNORECASE): "a web page; download the raw file instead",
    re.compile(rb'\s*blocks \{[^{]*vars \{\s*name: "[^"]*"\s*type: [A-Z]'): SCHEMA_OF_2017,
}


def lookalike(data: bytes) -> str | None:
    """What a file is, if it can be neither a program nor combined weights."""
    if data.startswith(b"version https://git-lfs"):
        return _LFS
    if data[257:262] == b"ustar":
        return "a tar archive; unpack it first"
    if _is_pickle(data[:HEAD_BYTES]):
        return _PICKLE
    return next((what for start, what in _ARCHIVES.items() if data.startswith(start)), None)


def near_miss(data: bytes) -> str | None:
    """The message for a file that cannot be read as a program, if it is known to be something else."""
    head = data[:HEAD_BYTES]
    what = lookalike(head) or next((what for start, what in _TEXTS.items() if start.match(head)), None)
    if what == _PICKLE:
        what += "; give the .pdmodel file, which paddle.jit.save or paddle.static.save writes"
    elif what is None and starts_like_weights(head):
        what = "Paddle's weights, as in a .pdiparams file; give the .pdmodel or __model__ file that was saved with them"
    elif what is None and _is_onnx(head):
        what = "an ONNX model; give the Paddle model that it was made from, or convert it with X2Paddle"
    return what and f"not a program that meshpass reads, but {what}"


def _is_pickle(head: bytes) -> bool:
    """Protocols 0 and 1 have no mark, so their opcodes are listed. Nothing is run."""
    if _FRAMED_PICKLE.match(head):
        return True
    if not head.startswith((b"(", b"}", b"]", b"c")):
        return False
    from pickletools import genops

    names: list[str] = []
    try:
        names.extend(opcode.name for opcode, _, _ in islice(genops(head), _ENOUGH_OPCODES))
    except ValueError:  # the head of a larger file may end within a tensor
        return len(head) == HEAD_BYTES and len(names) > 3
    return len(names) > 1


def _is_onnx(head: bytes) -> bool:
    """A small version number, a few words about the producer, and then the graph."""
    if not re.match(rb"\x08[\x01-\x1f]", head):
        return False
    for tag in islice(_ONNX_GRAPH.finditer(head), _ENOUGH_TAGS):
        with suppress(DecodeError):  # the byte is a tag only if whole fields precede it
            message_class("Program").FromString(head[: tag.start()])
            return True
    return False
