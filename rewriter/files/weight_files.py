"""Where the weights of a saved program lie: in one combined file, or in a file each."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from meshpass.proto.near_misses import lookalike
from meshpass.proto.weights import Record, chunks, records

from ..errors import MeshpassError
from ..ir import DType, Var, dtype_name
from ..ops import shapes_agree

if TYPE_CHECKING:
    from ..ir.tensor import LazyTensor

SUFFIX = ".pdiparams"
OLD_MODEL, OLD_WEIGHTS = "__model__", "__params__"


class TensorInFile(NamedTuple):
    path: Path
    record: Record

    def as_it_is(self) -> Iterator[bytes]:
        with _opened(self.path) as stream:
            yield from chunks(stream, self.record.start, self.record.end)

    def lazy(self) -> "LazyTensor":
        from meshpass.proto.values import decode_values

        from ..ir.numbers import Array
        from ..ir.tensor import LazyTensor

        def pieces() -> Iterator[Array]:
            with _opened(self.path) as stream:
                for chunk in chunks(stream, self.record.values, self.record.end):
                    yield decode_values(chunk, self.record.dtype)

        return LazyTensor(self.record.dtype, self.record.shape, pieces)


def weight_files(model: Path, variables: Mapping[str, Var]) -> dict[Path, list[Var]]:
    """Each file beside the program that holds weights, with what it must hold."""
    if model.suffix.lower() in (".pdmodel", ".pbtxt", ".json"):
        combined = [model.with_suffix(SUFFIX)]
    else:  # Paddle 1 let the author choose the names, and these are the usual ones
        combined = [model.with_name(name) for name in (OLD_WEIGHTS, "params") if model.name in (OLD_MODEL, "model")]
    for path in filter(Path.is_file, combined):
        return {path: [*variables.values()]}
    if model.name != OLD_MODEL:
        return {}
    # The names come from the program, so only files that are really in the folder count.
    inside = {path.relative_to(model.parent).as_posix(): path for path in model.parent.rglob("*") if path.is_file()}
    missing = [name for name in variables if name not in inside]
    if 0 < len(missing) < len(variables):
        raise MeshpassError(f"{model.parent} has a file for some weights, but none for {missing[0]}. Copy it there")
    return {} if missing else {inside[name]: [var] for name, var in variables.items()}


def stored_tensors(path: Path, variables: list[Var], quantized: Container[str]) -> dict[str, TensorInFile]:
    """The file has no names, so every tensor must be what its place in the order says."""
    wrong = "these are not this program's weights: {}. Put the right ones there, or move them away"
    found: dict[str, TensorInFile] = {}
    with _opened(path) as stream:
        if (what := lookalike(stream.read(64))) is not None:
            raise MeshpassError(f"not Paddle's weights, but {what}")
        tensors = records(stream)
        for var, record in zip(variables, tensors):
            if not _fits(record, var, is_quantized=var.name in quantized):
                has, wanted = (f"{dtype_name(side.dtype)}{list(side.shape)}" for side in (record, var))
                raise MeshpassError(wrong.format(f"in the place of {var.name}, {wanted}, stands {has}"))
            found[var.name] = TensorInFile(path, record)
        if len(found) < len(variables) or next(tensors, None) is not None:
            count = len(found) if len(found) < len(variables) else "more"
            raise MeshpassError(wrong.format(f"it has {len(variables)} tensors, and the file {count}"))
    return found


def _fits(record: Record, var: Var, *, is_quantized: bool) -> bool:
    """Paddle's quantiser stores int8 weights under a float declaration, and adds or drops its scales' sizes of 1."""
    if not is_quantized:
        return record.dtype == var.dtype and shapes_agree(record.shape, var.shape)
    stored, declared = (tuple(size for size in side.shape if size != 1) for side in (record, var))
    return record.dtype in (var.dtype, DType.INT8) and shapes_agree(stored, declared)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as stream:
            yield stream
    except OSError as error:
        raise MeshpassError(f"cannot read {path}: {error.strerror or error}") from error
    except MeshpassError as error:
        raise MeshpassError(f"{path}: {error}") from error
