"""Variables and their types."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from .attrs import PASS, STATE_DICT_KEYS, Attr, make_attr
from .layout import REPLICATED, Layout, Mapping

Shape = tuple[int, ...]  # -1 is a size that is known only at run time


class Unknown(NamedTuple):
    """A size that only a run gives: the broadcast of the named ones. Two with equal names are equal at every run."""

    names: frozenset[str]


SymbolicShape = tuple[int | Unknown, ...]


class Identity(NamedTuple):
    stands_for: str | None = None  # the serial program's variable that it is, or is a copy or a shard of
    gradient_of: str | None = None  # the variable whose gradient it is, or is a summand or a copy of
    is_final_gradient: bool = False  # the serial program's own variable for the whole of that gradient


NO_IDENTITY = Identity()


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
    stored: bytes | None = field(default=None, repr=False)  # as read: the source of fields that the IR leaves out
    raw: bytes | None = field(default=None, repr=False)  # this very variable's bytes, as read or cached
    # These two become attributes when the job is emitted.
    identity: Identity = NO_IDENTITY
    layout: Layout = REPLICATED  # as its writer leaves it. A collective may then change that in place

    def attr(self, name: str, default: Any = None) -> Any:
        found = self.attrs.get(name)
        return default if found is None else found.value

    @property
    def inserted(self) -> bool:
        return PASS in self.attrs

    @property
    def is_state_tensor(self) -> bool:
        """Other persistable variables hold feeds, fetches, readers and the like."""
        return self.persistable and self.kind == VarKind.DENSE

    @property
    def state_dict_keys(self) -> list[str]:
        """Those of an exported layer's tensor. A tied weight has several."""
        return [key for key in str(self.attr(STATE_DICT_KEYS, "")).split(",") if key]

    @property
    def mapping(self) -> Mapping:
        return self.layout.dims or (None,) * len(self.shape)

    def elements(self, batch: int = 1) -> int:
        return elements(self.shape, batch)

    def nbytes(self, batch: int = 1) -> int:
        return elements(self.shape, batch) * ITEM_BYTES.get(self.dtype, 0)

    def replace(self, **changes: Any) -> "Var":
        copy = Var.__new__(Var)
        copy.name, copy.dtype, copy.shape = self.name, self.dtype, self.shape
        copy.kind, copy.lod_level, copy.attrs = self.kind, self.lod_level, self.attrs
        copy.persistable, copy.is_parameter, copy.is_feed = self.persistable, self.is_parameter, self.is_feed
        copy.stored, copy.raw = self.stored, None
        copy.identity, copy.layout = self.identity, self.layout
        for name, value in changes.items():
            setattr(copy, name, value)
        return copy

    def laid_out(self, layout: Layout) -> "Var":
        """The same variable, bytes and all, in another layout."""
        return self.replace(layout=layout, raw=self.raw)

    def as_temporary(self) -> "Var":
        return self.replace(persistable=False, is_parameter=False)

    def with_attrs(self, values: dict[str, Any]) -> "Var":
        return self.replace(attrs=self.attrs | {name: make_attr(name, value) for name, value in values.items()})
