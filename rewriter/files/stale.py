"""Whether a stored output is what a rewrite would write today."""

import json
import pickletools
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

from meshpass.proto import read_program, write_program

from ..analysis.source import without_stack
from ..emit.lowered import Lowered
from ..errors import MeshpassError
from .locate import MANIFEST, read_bytes
from .save import holds, is_program_desc, output_files
from .weights import NAMES_SUFFIX

_FRAMING = {"PROTO", "FRAME", "MARK", "SETITEM", "SETITEMS", "STOP"}  # a pickle's opcodes that hold no value


def stale_files(lowered: Lowered, out: Path, rank: int | None) -> list[str]:
    """A line for each file that is missing, differs or is left over."""
    if not out.exists():
        return [f"{out} is missing"]
    found, expected, program = [], set(), b""
    for path, content in output_files(lowered, out, rank):
        expected.add(path)
        if is_program_desc(path) and not isinstance(content, Path):
            program = b"".join(content)  # the links to a program come right after it
        if not path.is_file():
            found.append(f"{path} is missing")
            continue
        if is_program_desc(path) or isinstance(content, Path):
            stored = read_bytes(path)
            is_current = stored == program or _without_stacks(stored) == _without_stacks(program)
        elif path.name == MANIFEST:
            is_current = _essence(read_bytes(path)) == _essence(b"".join(content))
        elif path.name.endswith(NAMES_SUFFIX):
            is_current = _entries(read_bytes(path)) == _entries(b"".join(content))
        else:
            is_current = holds(path, content)
        if not is_current:
            found.append(f"{path} differs")
    return found + [f"{path} is left over" for path in sorted(out.rglob("*.pdmodel")) if path not in expected]


@lru_cache(maxsize=2)
def _without_stacks(data: bytes) -> bytes | None:
    """They change with the script that exported the model, and with the folder that it ran in."""
    try:
        return write_program(read_program(data).map_ops(without_stack))
    except MeshpassError:
        return None


def _entries(data: bytes) -> Counter[tuple[Any, ...]] | bytes:
    """Each weight's name and facts in paddle.jit.save's pickle, which lists them in another order at every export.

    It is parsed and not loaded, since loading a pickle runs its code.
    """
    entries: list[list[Any]] = [[None]]
    memo: dict[Any, Any] = {}
    try:
        for opcode, value, _ in pickletools.genops(data):
            if opcode.name == "EMPTY_DICT":  # it follows the weight's name
                entries.append([entries[-1].pop(), opcode.name])
            elif opcode.name == "MEMOIZE" or opcode.name.endswith("PUT"):
                memo[len(memo) if value is None else value] = entries[-1][-1]
            elif opcode.name.endswith("GET"):
                entries[-1].append(memo[value])
            elif opcode.name not in _FRAMING:
                entries[-1].append((opcode.name, repr(value)))
    except (ValueError, LookupError):
        return data
    return Counter(map(tuple, entries))


def _essence(data: bytes) -> Any:
    """A manifest, less the version of meshpass and the input, whose hash changes with its call stacks."""
    try:
        return {"warnings": []} | json.loads(data) | {"meshpass": None, "source": None}  # older jobs lack warnings
    except (ValueError, TypeError, RecursionError):
        return None
