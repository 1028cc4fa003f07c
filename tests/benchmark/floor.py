"""The least that any rewriter must do: parse both programs, and write eight copies, with protobuf's C code.

python floor.py FOLDER OUT
"""

import sys
from pathlib import Path

from meshpass.proto.schema import program_class

source, out = map(Path, sys.argv[1:])
out.mkdir()
for title in ("main", "startup"):
    program = program_class().FromString((source / f"{title}.pdmodel").read_bytes())
    for rank in range(8):
        (out / f"{title}{rank}.pdmodel").write_bytes(program.SerializeToString())
