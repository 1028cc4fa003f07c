"""A user's samples, from an .npz file."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..analysis.interface import needed_inputs
from ..errors import MeshpassError
from ..ir import FLOATS, Program, Var
from ..ir.numbers import NUMPY_TYPES, Array
from ..ops import shapes_agree

Batch = dict[str, Array]


def feed_variables(program: Program) -> list[Var]:
    return [var for var in needed_inputs(program) if var.dtype in NUMPY_TYPES]


@contextmanager
def opened_arrays(path: Path, doing: str, way_out: str = "") -> Iterator[Any]:
    """An .npz archive. `doing` completes "cannot", and `way_out` is for a file of another kind."""
    try:
        if not path.is_file():
            raise MeshpassError("it is not a file" if path.exists() else "there is no such file")
        if not zipfile.is_zipfile(path):
            raise MeshpassError(f"it is not an .npz archive{way_out}")
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except Exception as error:  # zipfile, zlib and the parser of numpy's headers each raise kinds of their own
        cause = str(error).partition("\n")[0] or "it is damaged"
        raise MeshpassError(f"cannot {doing} {path}: {cause}") from error


def read_arrays(path: Path) -> dict[str, Array]:
    with opened_arrays(path, "read the feeds in") as archive:
        return {name: np.asarray(array) for name, array in archive.items()}


def in_dtype_of(var: Var, array: Array, path: Path) -> Array:
    if array.dtype.kind not in ("fiub" if var.dtype in FLOATS else "iub"):
        raise MeshpassError(f"{var.name} in {path} is {array.dtype}, but the variable is {NUMPY_TYPES[var.dtype]}")
    return array.astype(NUMPY_TYPES[var.dtype])


def batches_of(arrays: Mapping[str, Array], feeds: Sequence[Var], path: Path) -> list[Batch]:
    """One batch for each run. An array is [run, batch, ...], or [batch, ...] to be used in every run."""
    if any(var.name not in arrays for var in feeds):
        wanted = ", ".join(var.name for var in feeds)
        raise MeshpassError(f"{path} holds {', '.join(arrays) or 'nothing'}, but the feeds are {wanted}")
    runs = {var.name: _runs(var, in_dtype_of(var, arrays[var.name], path), path) for var in feeds}
    count = max(map(len, runs.values()), default=1)
    for name, each in runs.items():
        if len(each) not in (1, count):
            raise MeshpassError(f"{name} in {path} has values for {len(each)} runs, and another feed for {count}")
    return [{name: np.asarray(each[index % len(each)]) for name, each in runs.items()} for index in range(count)]


def _runs(var: Var, array: Array, path: Path) -> Array:
    runs = array
    if array.ndim == len(var.shape):
        fixed = var.shape[0] if var.shape else -1
        splits = fixed > 0 and array.size > 0 and len(array) % fixed == 0
        runs = array.reshape(-1, fixed, *array.shape[1:]) if splits else array[None]
    if not runs.size or runs.ndim != len(var.shape) + 1 or not shapes_agree(runs.shape[1:], var.shape):
        raise MeshpassError(
            f"{var.name} in {path} has the shape {list(array.shape)}. It must be the variable's {list(var.shape)}, "
            "or have one more dimension in front for several runs"
        )
    return runs
