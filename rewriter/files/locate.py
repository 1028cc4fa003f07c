"""From what the user typed for PROGRAM to the files that it means."""

import os
import re
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from meshpass.proto.near_misses import HEAD_BYTES, near_miss

from ..errors import MeshpassError, os_failures

MANIFEST = "meshpass.json"
STDIN = "-"
LARGEST_FILE = 512 * 2**20
_MAIN_NAMES = ("main.pdmodel", "main.pbtxt", "main.json", "main_program", "__model__")
_STARTUP_NAMES = ("startup.pdmodel", "startup.pbtxt", "startup.json", "startup_program")
_PIR_MAGIC = re.compile(rb'"magic"\s*:\s*"pir"')


class Located(NamedTuple):
    main: Path | None  # None for a job of several ranks
    startup: Path | None = None
    manifest: Path | None = None


def locate(program: str) -> Located:
    if program == STDIN:
        return Located(Path(STDIN))
    if not program:
        raise MeshpassError("the program's name is empty")
    scheme, colon, name = program.partition(":")
    path = _example(name.strip().lower()) if colon and scheme.lower() == "example" else Path(program)
    with os_failures(f"read {program}"):
        if path.name == MANIFEST and path.is_file():
            return _in_folder(path.parent)
        if path.is_dir():
            return _in_folder(path)
        for candidate in (path, Path(f"{program}.pdmodel")):
            if candidate.exists():
                return Located(candidate)
        if is_pir(Path(f"{program}.json")):
            return Located(Path(f"{program}.json"))
    raise MeshpassError(f"{program}: there is no such file, folder or prefix of a .pdmodel or .json program")


def read_bytes(path: Path, limit: int = LARGEST_FILE) -> bytes:
    """The whole of a file, a pipe or standard input."""
    name, is_stdin = name_of(path), str(path) == STDIN
    if is_stdin and sys.stdin is None:
        raise MeshpassError(f"cannot read {name}: it is closed")
    with os_failures(f"read {name}"), nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as stream:
        size = 0 if is_stdin else os.fstat(stream.fileno()).st_size  # 0 for a pipe too
        data = stream.read(HEAD_BYTES if size > limit else -1 if size else limit + 1)
    if max(size, len(data)) > limit:
        known = near_miss(data) if limit == LARGEST_FILE else None
        raise MeshpassError(f"{name}: {known or f'it is larger than the limit of {limit // 2**20} MiB'}")
    return data


def name_of(path: Path) -> str:
    return "standard input" if str(path) == STDIN else str(path)


def is_pir(path: Path) -> bool:
    """Other JSON files, such as a model's configuration, often lie beside a program."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return _PIR_MAGIC.search(stream.read(HEAD_BYTES).replace(b"\0", b"")) is not None  # UTF-16 has zeros


def _example(name: str) -> Path:
    root = Path(import_module("meshpass.examples").__path__[0])
    names = sorted(path.parent.name for path in root.glob("*/main.pdmodel"))
    if name not in names:
        raise MeshpassError(f"there is no example {name!r}. There are: {', '.join(names)}")
    return root / name


def _in_folder(folder: Path) -> Located:
    def first(*names: str) -> Path | None:
        return next((folder / name for name in names if (folder / name).is_file()), None)

    main, startup, manifest = first(*_MAIN_NAMES), first(*_STARTUP_NAMES), first(MANIFEST)
    if main is None and manifest is None:
        models = sorted(path for path in folder.glob("*.pdmodel") if path != startup)
        models = models or sorted(path for path in folder.glob("*.json") if path != startup and is_pir(path))
        if len(models) != 1:
            found = f"several programs ({', '.join(path.name for path in models)})" if models else "no program"
            raise MeshpassError(f"{folder} holds {found}. Name the file")
        main = models[0]
    return Located(main, startup, manifest)
