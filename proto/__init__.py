"""Paddle's ProgramDesc files, binary and text.

The binary format is coded by hand, so that equal bytes are decoded once and what no pass touched is never encoded.
Only the text format loads protobuf. Every `raw` in the IR is a whole field, with its tag and length.
"""

from meshpass.proto.read import read_program
from meshpass.proto.write import program_pieces, write_program, write_text

__all__ = ["program_pieces", "read_program", "write_program", "write_text"]
