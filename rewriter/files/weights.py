"""The weights beside an inference program, and the file that matches its rewrite."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from meshpass.proto.near_misses import lookalike
from meshpass.proto.weights import Record, chunks, description, records

from ..analysis.interface import is_training
from ..diffing import elided
from ..errors import MeshpassError
from ..ir import HALF, DType, Program, Var, VarKind, dtype_name
from ..ops import shapes_agree
from .locate import read_bytes

SUFFIX = ".pdiparams"
_NAMES_SUFFIX = ".pdiparams.info"
_NO_WEIGHTS = (VarKind.FEED_MINIBATCH, VarKind.FETCH_LIST, VarKind.READER, VarKind.RAW, VarKind.STEP_SCOPES)


def stored_variables(program: Program) -> dict[str, Var]:
    """What Paddle expects in the file, in its order."""
    found = {var.name: var for var in reversed([*program.all_vars()]) if var.persistable}
    return {name: found[name] for name in sorted(found) if found[name].kind not in _NO_WEIGHTS}


class SavedWeights:
    """`model` is the program's file."""

    def __init__(self, model: Path, program: Program) -> None:
        self.path = model.with_name(model.stem + SUFFIX)
        self._model, self._program = model, program
        self._present = model.suffix.lower() in (".pdmodel", ".pbtxt", ".json") and self.path.is_file()

    @cached_property
    def _variables(self) -> dict[str, Var]:
        return stored_variables(self._program)

    def companions(self, program: Program) -> dict[str, Iterator[bytes]]:
        if not (self._present and self._serves(program)):
            return {}
        found = {SUFFIX: self._rewritten(program)}
        # paddle.jit.save's pickle of each weight's name in the model. It may list more than there are.
        if (names := self.path.with_name(self._model.stem + _NAMES_SUFFIX)).is_file():
            found[_NAMES_SUFFIX] = iter([read_bytes(names)])
        return found

    def caveat(self, program: Program, *, written: bool) -> str | None:
        if written or (not self._present and is_training(program)):
            return None
        was, now = self._variables, stored_variables(program)
        groups = {
            "dropped": [name for name in was if name not in now],
            "new": [name for name in now if name not in was],
            "changed": [
                n for n, var in now.items() if n in was and (var.dtype, var.shape) != (was[n].dtype, was[n].shape)
            ],
        }
        if not any(groups.values()):
            return None
        changes = "; ".join(f"{what}: {elided(names)}" for what, names in groups.items() if names)
        if not self._present:
            way = "Name the program X.pdmodel and its combined weights X.pdiparams, and they are rewritten with it"
        elif self._serves(program):
            way = "Write a .pdmodel file, and they are rewritten with it"
        else:
            way = "meshpass.runtime can load them by name, into a job with its startup"
        return f"no weights were written, and those saved for the input no longer match ({changes}). {way}"

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as stream:
                yield stream
        except OSError as error:
            raise MeshpassError(f"cannot read {self.path}: {error.strerror or error}") from error
        except MeshpassError as error:
            raise MeshpassError(f"{self.path}: {error}") from error

    @cached_property
    def _records(self) -> dict[str, Record]:
        """The file has no names, so every tensor must be what its place in the order says."""
        wrong = "these are not this program's weights: {}. Put the right ones there, or move them away"
        found: dict[str, Record] = {}
        with self._opened() as stream:
            if (what := lookalike(stream.read(64))) is not None:
                raise MeshpassError(f"not Paddle's combined weights, but {what}")
            tensors = records(stream)
            for (name, var), record in zip(self._variables.items(), tensors):
                if record.dtype != var.dtype or not shapes_agree(record.shape, var.shape):
                    has, wanted = (f"{dtype_name(side.dtype)}{list(side.shape)}" for side in (record, var))
                    raise MeshpassError(wrong.format(f"in the place of {name}, {wanted}, stands a {has}"))
                found[name] = record
            if len(found) < len(self._variables) or next(tensors, None) is not None:
                count = len(found) if len(found) < len(self._variables) else "more"
                raise MeshpassError(wrong.format(f"it has {len(self._variables)} tensors, and the file {count}"))
        return found

    def largest(self) -> dict[str, float]:
        if not self._present:
            return {}
        import numpy as np

        found: dict[str, float] = {}
        wanted = {name: record for name, record in self._records.items() if record.dtype == DType.FLOAT32}
        with self._opened() as stream:
            for name, record in wanted.items():
                for chunk in chunks(stream, record.values, record.end):
                    sizes = np.abs(np.frombuffer(chunk, "<f4"))
                    found[name] = max(found.get(name, 0.0), float(sizes.max(initial=0, where=np.isfinite(sizes))))
        return found

    def _serves(self, program: Program) -> bool:
        """Whether it holds all that the program needs, in a form that can be converted."""
        return all(
            (known := self._variables.get(name)) is not None
            and known.shape == var.shape
            and (known.dtype == var.dtype or (known.dtype == DType.FLOAT32 and var.dtype in HALF))
            for name, var in stored_variables(program).items()
        )

    def _rewritten(self, program: Program) -> Iterator[bytes]:
        wanted = [(self._records[name], var.dtype) for name, var in stored_variables(program).items()]
        with self._opened() as stream:
            for record, dtype in wanted:
                if dtype is None or dtype == record.dtype:
                    yield from chunks(stream, record.start, record.end)
                else:
                    yield from chunks(stream, record.start, record.description)
                    yield description(dtype, record.shape)
                    yield from (_in_half(chunk, dtype) for chunk in chunks(stream, record.values, record.end))


def _in_half(chunk: bytes, dtype: int) -> bytes:
    import numpy as np

    from ..ir.numbers import rounded

    values = rounded(np.frombuffer(chunk, "<f4"), dtype)
    return (values.astype("<f2") if dtype == DType.FLOAT16 else (values.view(np.uint32) >> 16).astype("<u2")).tobytes()
