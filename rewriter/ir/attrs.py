"""Attributes of ops and variables."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Any

CALL_STACK = "op_callstack"
PREFIX = "meshpass."
PASS = PREFIX + "pass"
REASON = PREFIX + "reason"
CHANGES = PREFIX + "changes"
RECOMPUTED = PREFIX + "recomputed"
PREDICATED = PREFIX + "gate"  # on a conditional block that meshpass made
STANDS_FOR = PREFIX + "stands_for"
GRADIENT_OF = PREFIX + "gradient_of"
MASTER_OF = PREFIX + "master_of"
MICRO_STEPS = PREFIX + "micro_steps"
STATE_DICT_KEYS = PREFIX + "state_dict_keys"
STAND_IN = PREFIX + "stand_in"  # startup's value only serves `verify`
PADDLE3_ONLY = PREFIX + "paddle3_only"  # on an op of a JSON model that Paddle 2.6 lacks. A text names the setting
FROM_PADDLE3 = PREFIX + "from_paddle3"  # on one that Paddle 2.6 has, but with other results at ties
MESH_SHAPE = PREFIX + "mesh_shape"
MESH_AXES = PREFIX + "mesh_axes"
DIMS_MAPPING = PREFIX + "dims_mapping"
SECTIONS = PREFIX + "sections"
SLICES = PREFIX + "slices"
STARTS = PREFIX + "starts"
EXPECTED_SHAPES = PREFIX + "expected_shapes"
PARTIAL_AXES = PREFIX + "partial_axes"
OPERAND_MAPPINGS = PREFIX + "operand_mappings"


class AttrKind(IntEnum):
    INT = 0
    FLOAT = 1
    STRING = 2
    INTS = 3
    FLOATS = 4
    STRINGS = 5
    BOOLEAN = 6
    BOOLEANS = 7
    BLOCK = 8
    LONG = 9
    BLOCKS = 10
    LONGS = 11
    FLOAT64S = 12
    VAR = 13
    VARS = 14
    FLOAT64 = 15
    SCALAR = 16
    SCALARS = 17


VAR_KINDS = (AttrKind.VAR, AttrKind.VARS)  # since Paddle 2.4, an attribute may name the tensors that give its value


@dataclass(slots=True, unsafe_hash=True)
class Attr:
    """A named value. Lists are tuples. Equal attributes are shared between ops, and so are their bytes."""

    name: str
    kind: int
    value: Any
    raw: bytes | None = field(default=None, compare=False, repr=False)  # as read, or cached by the writer


_SINGLE = {bool: AttrKind.BOOLEAN, int: AttrKind.INT, float: AttrKind.FLOAT, str: AttrKind.STRING}
_EXACT = {python_type: kind for python_type, kind in _SINGLE.items() if python_type is not float}
_PLURAL = {bool: AttrKind.BOOLEANS, int: AttrKind.INTS, float: AttrKind.FLOATS, str: AttrKind.STRINGS}
_LONGEST_SHARED = 64  # items. A longer list seldom repeats, and would only fill the cache
_INEXACT = frozenset(AttrKind[name] for name in ("FLOAT", "FLOATS", "FLOAT64", "FLOAT64S", "SCALAR", "SCALARS"))


def make_attr(name: str, value: Any, kind: int | None = None) -> Attr:
    """An attribute whose kind, unless given, follows from the value's Python type."""
    given = type(value)
    if kind is None and given in _EXACT:
        return _shared(name, _EXACT[given], value)
    if given is Attr:
        return value  # type: ignore[no-any-return]
    if is_list := isinstance(value, (list, tuple)):
        value = tuple(value)
    elif isinstance(value, int) and given is not bool:
        value = int(value)  # enum members
    if kind is None:
        kind = _PLURAL[type(value[0]) if value else int] if is_list else _SINGLE[type(value)]
    # 0.0 equals -0.0 and True equals 1, so the inexact kinds cannot be shared by value.
    unshared = (kind in _INEXACT and not (given is float and value)) or (is_list and len(value) > _LONGEST_SHARED)
    return Attr(name, kind, value) if unshared else _shared(name, kind, value)


@lru_cache(maxsize=4096, typed=True)
def _shared(name: str, kind: int, value: Any) -> Attr:
    return Attr(name, kind, value)
