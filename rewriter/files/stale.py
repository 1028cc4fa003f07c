"""Whether a stored output is what a rewrite would write today."""

import json
from pathlib import Path
from typing import Any

from meshpass.files.locate import MANIFEST, read_bytes
from meshpass.files.save import output_files
from meshpass.lower.ranks import Lowered


def stale_files(lowered: Lowered, out: Path, rank: int | None) -> list[str]:
    """A line for each file that is missing, differs or is left over."""
    if not out.exists():
        return [f"{out} is missing"]
    found, expected = [], set()
    for path, data in output_files(lowered, out, rank):
        expected.add(path)
        if not path.is_file():
            found.append(f"{path} is missing")
        elif (stored := read_bytes(path)) != data and not (
            path.name == MANIFEST and _essence(stored) == _essence(data)
        ):
            found.append(f"{path} differs")
    return found + [f"{path} is left over" for path in sorted(out.rglob("*.pdmodel")) if path not in expected]


def _essence(data: bytes) -> Any:
    """A manifest, less the version of meshpass and the way in which the input's path was spelled."""
    try:
        manifest = json.loads(data)
        return manifest | {"meshpass": None, "source": (manifest["source"] or {}).get("sha256")}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
