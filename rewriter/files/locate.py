"""From what the user typed for PROGRAM to the files that it means."""

import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from meshpass.errors import MeshpassError

MANIFEST = "meshpass.json"
STDIN = "-"
_MAIN_NAMES = ("main.pdmodel", "main.pbtxt", "main_program", "__model__")
_STARTUP_NAMES = ("startup.pdmodel", "startup.pbtxt", "startup_program")


class Located(NamedTuple):
    main: Path | None  # None for a job of several ranks
    startup: Path | None = None
    manifest: Path | None = None


def locate(program: str) -> Located:
    if program == STDIN:
        return Located(Path(STDIN))
    if not program:
        raise MeshpassError("the program's name is empty")
    path = _example(program.removeprefix("example:")) if program.startswith("example:") else Path(program)
    try:
        if path.name == MANIFEST and path.is_file():
            return _in_folder(path.parent)
        if path.is_dir():
            return _in_folder(path)
        for candidate in (path, Path(f"{program}.pdmodel")):
            if candidate.exists():
                return Located(candidate)
    except OSError as error:
        raise MeshpassError(f"cannot read {program}: {error.strerror}") from error
    raise MeshpassError(f"{program}: there is no such file, folder or prefix of a .pdmodel file")


def read_bytes(path: Path) -> bytes:
    try:
        return sys.stdin.buffer.read() if str(path) == STDIN else path.read_bytes()
    except OSError as error:
        raise MeshpassError(f"cannot read {path}: {error.strerror}") from error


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
        if len(models) != 1:
            found = f"several programs ({', '.join(path.name for path in models)})" if models else "no program"
            raise MeshpassError(f"{folder} holds {found}. Name the file")
        main = models[0]
    return Located(main, startup, manifest)
