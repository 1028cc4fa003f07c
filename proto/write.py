"""From a program to a file's bytes."""

from meshpass.ir.op import Bytes
from meshpass.ir.program import Program
from meshpass.proto.blocks import encode_program


def write_program(program: Program) -> bytes:
    """The binary format. Placements and mappings are not written: lowering turns them into attributes first."""
    return b"".join(program_pieces(program))


def program_pieces(program: Program) -> list[Bytes]:
    """The same in pieces that ranks share, for a writer that need not hold a copy of the whole."""
    return encode_program(program) if program.raw is None else [program.raw]


def write_text(program: Program, *, paddle3: bool = False) -> bytes:
    """The text format, without unknown fields. Paddle 3 renamed some fields, and each version reads only its own."""
    from meshpass.proto.text import from_binary

    return from_binary(write_program(program), paddle3)
