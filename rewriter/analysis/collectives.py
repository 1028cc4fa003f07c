"""What a collective in a written file does, in either spelling."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshpass.ir import Op

Rings = Mapping[str, Sequence[Sequence[int]]]  # as in the manifest

_HOW = ("sum", "max", "min", "prod")  # by reduce_type


class Exchange(NamedTuple):
    kind: str  # all_reduce, reduce, broadcast or all_gather
    how: str = ""
    root: int | None = None  # a position in the group


def exchange_of(op: Op) -> Exchange | None:
    """None for any other op, and for the collectives that no pass inserts."""
    name, _, how = op.type.removeprefix("c_").replace("all_", "all").partition("_")
    if name in ("allreduce", "reduce"):
        how = how or dict(enumerate(_HOW)).get(op.attr("reduce_type", 0), "")
        if how not in _HOW or op.type.startswith("reduce_"):
            return None
        return Exchange("all_reduce", how) if name == "allreduce" else Exchange("reduce", how, op.attr("root_id", 0))
    if how:
        return None
    if name == "broadcast":
        return Exchange(name, root=op.attr("root", 0))
    return Exchange("all_gather") if name == "allgather" else None


def group_of(rings: Rings, ring: object, rank: int) -> Sequence[int] | None:
    return next((group for group in rings.get(str(ring), ()) if rank in group), None)
