"""Whether a stored output is what a rewrite would write today."""

import json
from pathlib import Path
from typing import Any

from ..emit.lowered import Lowered
from .locate import MANIFEST, read_bytes
from .save import Content, holds, output_files


def stale_files(lowered: Lowered, out: Path, rank: int | None) -> list[str]:
    """A line for each file that is missing, differs or is left over."""
    if not out.exists():
        return [f"{out} is missing"]
    found, expected = [], set()
    for path, content in output_files(lowered, out, rank):
        expected.add(path)
        if not path.is_file():
            found.append(f"{path} is missing")
        elif not _is_current(path, content):
            found.append(f"{path} differs")
    return found + [f"{path} is left over" for path in sorted(out.rglob("*.pdmodel")) if path not in expected]


def _is_current(path: Path, content: Content) -> bool:
    if path.name == MANIFEST:
        return bool(_essence(read_bytes(path)) == _essence(b"".join(content)))
    return holds(path, content)


def _essence(data: bytes) -> Any:
    """A manifest, less the version of meshpass and the way in which the input's path was spelled."""
    try:
        manifest = {"warnings": []} | json.loads(data)  # older jobs lack the key
        return manifest | {"meshpass": None, "source": (manifest["source"] or {}).get("sha256")}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
