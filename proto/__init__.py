"""Paddle's ProgramDesc files, binary and text.

Equal bytes are decoded once, and what no pass touched is never encoded. The `raw` of an op, a variable or an attribute
is a whole field, with its tag and length, since a message is the concatenation of its fields.
"""

from .blocks import Decoded
from .read import read_program
from .write import program_pieces, write_program, write_text
