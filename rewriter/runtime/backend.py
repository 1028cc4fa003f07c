"""Paddle itself, with the differences between its versions evened out."""

import os
import re
import zlib  # noqa: F401  Paddle 2.6.2 carries a zlib of its own, which crashes np.load if it is loaded first.
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from meshpass.proto import write_program

from ..errors import MeshpassError
from ..ir import Op, Program
from ..ir.numbers import Array
from ..ops import forward_type, is_gradient

try:
    import paddle
    from paddle.base import core, framework
except ImportError as error:
    raise ImportError(
        f"meshpass.runtime needs PaddlePaddle 2.6 or later ({error}). "
        "Install meshpass[paddle] for the CPU, or paddlepaddle-gpu",
        name="paddle",
    ) from None


# What Paddle's C++ errors arrive as. Its Python side asserts.
_ERRORS = (AssertionError, IndexError, MemoryError, NotImplementedError, OSError, RuntimeError, SystemError, ValueError)


def is_paddle3() -> bool:
    return int(paddle.version.major) != 2  # a build from source calls itself 0


def gpu_count() -> int:
    return core.get_cuda_device_count() if core.is_compiled_with_cuda() else 0


def widened(value: Array) -> Array:
    """Half values as float32. Paddle gives bfloat16, which numpy lacks, as its bits in a uint16."""
    if value.dtype == np.uint16:
        return np.asarray(value.astype(np.uint32) << 16).view(np.float32)
    return value.astype(np.float32) if value.dtype == np.float16 else value


@contextmanager
def static_mode() -> Iterator[None]:
    """The mode in which ProgramDesc programs load and run. The script's own mode and flags are put back after it."""
    program_desc_mode = getattr(paddle.pir_utils, "OldIrGuard", nullcontext)  # Paddle 3 starts in another IR
    with framework._dygraph_guard(None), program_desc_mode():
        yield


def loaded(program: Program) -> Any:
    """Call it in `static_mode`."""
    return framework.Program.parse_from_string(write_program(program.map_ops(_with_defaults)))


def _with_defaults(op: Op) -> Op:
    """Paddle 3 added attributes to some ops. It fills them in for an op of an older file, but not for its gradient."""
    if not is_gradient(op.type):
        return op
    missing = {name: value for name, value in _defaults(forward_type(op.type)).items() if name not in op.attrs}
    return op.with_attrs(missing) if missing else op


@cache
def _defaults(op_type: str) -> dict[str, float]:
    if not framework.OpProtoHolder.instance().has_op_proto(op_type):
        return {}
    defaults = core.get_op_attrs_default_value(op_type.encode())
    return {name: value for name, value in defaults.items() if isinstance(value, int | float)}


@contextmanager
def failures(doing: str) -> Iterator[None]:
    """Paddle's errors run to a page. This keeps the cause, on one line; the whole stays as `__cause__`."""
    try:
        yield
    except (*_ERRORS, TypeError, core.EnforceNotMet) as error:
        raise MeshpassError(f"Paddle could not {doing}: {_summary(error)}") from error


def users_frame(stack: Iterable[str]) -> str | None:
    """The innermost "File ..., line ..." of a call stack that is neither Paddle's nor this package's."""
    folders = paddle.__path__[0], os.path.dirname(__file__)
    frames = [line.strip() for line in stack if line.strip().startswith('File "')]
    ours = tuple(f'File "{folder}{os.sep}' for folder in folders)
    return next((frame for frame in reversed(frames) if not frame.startswith(ours)), None)


def _summary(error: Exception) -> str:
    text = str(error).rpartition("Error Message Summary:")[2]
    causes = list(re.finditer(r"^\s*(\(\w+\) |\w+Error: )", text, re.MULTILINE))
    text = text[causes[-1].start() :] if causes else text
    text = re.sub(r"\(at \S+:\d+\)|^-+$", "", text, flags=re.MULTILINE)
    return " ".join(text.split()) or type(error).__name__
