"""From a program to a file's bytes."""

from collections.abc import Iterator
from itertools import chain

from meshpass.ir.program import Program

from .blocks import encode_program

_FIELDS_IN_PIECE = 512  # ops and variables: usually under a megabyte, which stays in the cache


def write_program(program: Program) -> bytes:
    """The binary format. Placements, layouts and identities are not written: `emit` turns them into attributes."""
    return program.raw or b"".join(chain.from_iterable(encode_program(program)))


def program_pieces(program: Program) -> Iterator[bytes]:
    """The same in pieces, for a writer that need not hold a copy of the whole."""
    for parts in encode_program(program) if program.raw is None else [[program.raw]]:
        yield from (b"".join(parts[at : at + _FIELDS_IN_PIECE]) for at in range(0, len(parts), _FIELDS_IN_PIECE))


def write_text(program: Program, *, paddle3: bool = False) -> bytes:
    """The text format, without unknown fields. Paddle 3 renamed some fields, and each version reads only its own."""
    from .text import from_binary  # the text parser is slow to import

    return from_binary(write_program(program), paddle3)
