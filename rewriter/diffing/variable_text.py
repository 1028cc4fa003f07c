"""A variable as `name: float32[-1, 16] {dp, -}`."""

from functools import lru_cache
from itertools import chain, repeat
from typing import NamedTuple

from ..ir import Mapping, Shape, Var, VarKind, dtype_name
from ..ir.attrs import DIMS_MAPPING, MESH_AXES, MESH_SHAPE, SECTIONS
from ..ir.layout import parse_sections, split_along
from ..text import printable

_KIND_NAMES = {kind.value: kind.name.lower() for kind in VarKind}


class Facts(NamedTuple):
    """What a report says of a variable. An empty string is a fact that does not apply."""

    kind: str
    dtype: str
    shape: str
    mapping: str  # the mesh axis that splits each dimension
    mesh: str
    persistable: str


def facts(var: Var) -> Facts:
    layout = _layout(
        var.layout.dims or None, var.attr(DIMS_MAPPING), var.attr(MESH_AXES), var.attr(MESH_SHAPE), var.attr(SECTIONS)
    )
    return _facts(var.kind, var.dtype, var.shape, var.persistable, layout)


def variable_text(var: Var) -> str:
    known = facts(var)
    words = (known.kind, known.dtype + known.shape, known.mapping, known.persistable)
    return f"{printable(var.name)}: {' '.join(filter(None, words))}"


@lru_cache(maxsize=1024)
def _facts(kind: int, dtype: int | None, shape: Shape, persistable: bool, layout: tuple[str, str]) -> Facts:
    return Facts(
        "" if kind == VarKind.DENSE else _KIND_NAMES.get(kind, f"kind {kind}"),
        "" if dtype is None else dtype_name(dtype),
        "" if dtype is None else str(list(shape)),
        *layout,
        "persistable" if persistable else "",
    )


@lru_cache(maxsize=1024)
def _layout(
    mapping: Mapping | None, positions: object, joined_axes: object, sizes: object, sections: object
) -> tuple[str, str]:
    """The mapping and the mesh. The attributes come from a file, so they may be of any kind."""
    axes = joined_axes.split(",") if isinstance(joined_axes, str) and joined_axes else []
    if isinstance(positions, tuple):
        names = {-1: "-", **dict(enumerate(axes))}
        each = zip(positions, chain(map(parse_sections, str(sections).split(",")), repeat(None)))
        mapping = tuple(split_along(names.get(position, str(position)), given or ()) for position, given in each)
    splits = "" if mapping is None else "{" + ", ".join(str(split or "-") for split in mapping) + "}"
    mesh = ",".join(f"{axis}={size}" for axis, size in zip(axes, sizes)) if isinstance(sizes, tuple) else ""
    return printable(splits), printable(mesh)
