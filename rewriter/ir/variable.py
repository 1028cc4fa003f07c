"""Variables and their types."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Any

from meshpass.ir.attrs import PASS, Attr, make_attr

Shape = tuple[int, ...]  # -1 is a size that is known only at run time
Mapping = tuple[str | None, ...]  # for each dimension, the mesh axis that splits it


class DType(IntEnum):
    BOOL = 0
    INT16 = 1
    INT32 = 2
    INT64 = 3
    FLOAT16 = 4
    FLOAT32 = 5
    FLOAT64 = 6
    UINT8 = 20
    INT8 = 21
    BFLOAT16 = 22
    COMPLEX64 = 23
    COMPLEX128 = 24


class VarKind(IntEnum):
    DENSE = 7
    SELECTED_ROWS = 8
    FEED_MINIBATCH = 9
    FETCH_LIST = 10
    STEP_SCOPES = 11
    TENSOR_ARRAY = 13
    READER = 15
    RAW = 17


HALF = frozenset({DType.FLOAT16, DType.BFLOAT16})
FLOATS = HALF | {DType.FLOAT32, DType.FLOAT64}
_WIDTHS = {
    1: (DType.BOOL, DType.UINT8, DType.INT8),
    2: (DType.INT16, DType.FLOAT16, DType.BFLOAT16),
    4: (DType.INT32, DType.FLOAT32),
    8: (DType.INT64, DType.FLOAT64, DType.COMPLEX64),
    16: (DType.COMPLEX128,),
}
ITEM_BYTES: dict[int | None, int] = {dtype: width for width, dtypes in _WIDTHS.items() for dtype in dtypes}


def dtype_name(dtype: int | None) -> str:
    return DType(dtype).name.lower() if dtype is not None and dtype in ITEM_BYTES else f"dtype {dtype}"


@lru_cache(maxsize=4096)
def elements(shape: Shape, batch: int) -> int:
    """The element count, with `batch` for each size that is unknown."""
    return math.prod(batch if size < 0 else size for size in shape)


@dataclass(slots=True, eq=False)
class Var:
    name: str
    dtype: int | None = None  # None for kinds that hold no tensor
    shape: Shape = ()
    persistable: bool = False
    kind: int = VarKind.DENSE
    lod_level: int = 0
    is_parameter: bool = False
    is_feed: bool = False  # Paddle's need_check_feed
    attrs: dict[str, Attr] = field(default_factory=dict)
    mapping: Mapping | None = None  # None: not annotated. Becomes attributes when the job is lowered
    stored: bytes | None = field(default=None, repr=False)  # as read: the source of fields that the IR leaves out
    raw: bytes | None = field(default=None, repr=False)  # this very variable's bytes, as read or cached

    def attr(self, name: str, default: Any = None) -> Any:
        found = self.attrs.get(name)
        return default if found is None else found.value

    @property
    def inserted(self) -> bool:
        return PASS in self.attrs

    def elements(self, batch: int = 1) -> int:
        return elements(self.shape, batch)

    def nbytes(self, batch: int = 1) -> int:
        return elements(self.shape, batch) * ITEM_BYTES.get(self.dtype, 0)

    def replace(self, **changes: Any) -> "Var":
        copy = Var(
            self.name,
            self.dtype,
            self.shape,
            self.persistable,
            self.kind,
            self.lod_level,
            self.is_parameter,
            self.is_feed,
            self.attrs,
            self.mapping,
            self.stored,
        )
        for name, value in changes.items():
            setattr(copy, name, value)
        return copy

    def with_attrs(self, values: dict[str, Any]) -> "Var":
        return self.replace(attrs=self.attrs | {name: make_attr(name, value) for name, value in values.items()})
