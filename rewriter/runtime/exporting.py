"""From a live pair of programs to a folder that meshpass reads."""

import os
from pathlib import Path
from typing import Any

from meshpass.proto import read_program

from .. import ops as table
from ..errors import MeshpassError
from ..files.atomic import durable, staged
from .backend import framework

_FILES = ("main.pdmodel", "startup.pdmodel")


def export(main: Any, startup: Any, folder: str | os.PathLike[str], *, force: bool = False) -> None:
    """Save two `paddle.static.Program`s, after `optimizer.minimize`. With `force`, an earlier export is replaced."""
    for title, program in (("main", main), ("startup", startup)):
        if not isinstance(program, framework.Program):
            kind = f"{type(program).__module__}.{type(program).__name__}"
            raise MeshpassError(f"{title} is a {kind}, not a ProgramDesc program. Build a static Program in Paddle 2.6")
    contents = [program.desc.serialize_to_string() for program in (main, startup)]
    main_ops, startup_ops = (read_program(data).ops for data in contents)
    if any(table.is_gradient(op.type) for op in startup_ops):
        raise MeshpassError("startup has a backward pass. The order is export(main, startup, folder)")
    if not main_ops:
        raise MeshpassError("main has no ops. Give the program in which the model was built")
    with staged(Path(folder), lambda: _require_replaceable(Path(folder), force)) as new:
        new.mkdir()
        for name, data in zip(_FILES, contents):
            with durable(new / name) as file:
                file.write(data)


def _require_replaceable(folder: Path, force: bool) -> None:
    try:
        held = sorted(os.listdir(folder)) if folder.exists() else []
    except OSError as error:
        raise MeshpassError(f"cannot write {folder}: {error.strerror}") from error
    if others := [name for name in held if name not in _FILES]:
        raise MeshpassError(f"{folder} holds {others[0]}, which would be lost. Move it, or choose another name")
    if held and not force:
        raise MeshpassError(f"{folder} exists. Pass force=True to replace it")
