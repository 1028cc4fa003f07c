"""From a live pair of programs to a folder that meshpass reads."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshpass.proto import read_program

from .. import ops as table
from ..errors import MeshpassError, os_failures
from ..files.atomic import durable, staged
from ..ir import Program
from .backend import core, failures, framework, is_paddle3, paddle, users_frame

_FILES = ("main.pdmodel", "startup.pdmodel", "main.json", "startup.json")


def export(main: Any, startup: Any, folder: str | os.PathLike[str], *, force: bool = False) -> None:
    """Save two `paddle.static.Program`s, after `optimizer.minimize`. With `force`, an earlier export is replaced."""
    files = serialized(main, startup)
    read_main, read_startup = read_pair(files)
    if any(table.is_gradient(op.type) for op in read_startup.ops):
        raise MeshpassError("startup has a backward pass. The order is export(main, startup, folder)")
    if not read_main.ops:
        raise MeshpassError("main has no ops. Give the program in which the model was built")
    write_folder(Path(folder), files, force)


def serialized(main: Any, startup: Any) -> dict[str, bytes]:
    """By file name, each program in the format that Paddle saves it in."""
    files = {}
    for title, program in (("main", main), ("startup", startup)):
        if isinstance(program, framework.Program):
            files[f"{title}.pdmodel"] = program.desc.serialize_to_string()
        elif is_paddle3() and isinstance(program, paddle.pir.Program):
            files[f"{title}.json"] = _json(program)
        else:
            kind = f"{type(program).__module__}.{type(program).__name__}"
            raise MeshpassError(f"{title} is a {kind}, not a static program. For an nn.Layer, use export_layer")
    return files


def read_pair(files: Mapping[str, bytes]) -> tuple[Program, Program]:
    main, startup = map(read_program, files.values())
    return main, startup


def write_folder(folder: Path, files: Mapping[str, bytes], force: bool) -> None:
    with staged(folder, lambda: require_replaceable(folder, force)) as new:
        new.mkdir()
        for name, data in files.items():
            with durable(new / name) as file:
                file.write(data)


def require_replaceable(folder: Path, force: bool) -> None:
    with os_failures(f"write {folder}"):
        held = sorted(os.listdir(folder)) if folder.exists() else []
    if others := [name for name in held if name not in _FILES]:
        raise MeshpassError(f"{folder} holds {others[0]}, which would be lost. Move it, or choose another name")
    if held and not force:
        raise MeshpassError(f"{folder} exists. Pass force=True to replace it")


def _json(program: Any) -> bytes:
    ops = program.global_block().ops
    if any(op.name() == "cf.stack_create" for op in ops):  # saving it aborts the process
        conditions = (op.operand_source(0).get_defining_op() for op in ops if op.num_regions() and op.num_operands())
        places = dict.fromkeys(filter(None, (users_frame(op.callstack) for op in conditions)))
        raise MeshpassError(
            "Paddle 3 cannot save the gradient of an `if` or a `while` on a tensor's value. "
            "Write it with paddle.where, or export with Paddle 2.6. Where it guards a division by a count, "
            "divide by count + (count == 0).astype(count.dtype), which keeps the gradient finite"
            f"{''.join(f' ({place})' for place in places)}"
        )
    with tempfile.TemporaryDirectory(prefix="meshpass-") as folder, failures("save the program"):
        core.serialize_pir_program(program, path := os.path.join(folder, "program.json"))
        return Path(path).read_bytes()
