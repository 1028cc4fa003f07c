"""All ranks in step: each runs until it reaches a collective, and a group goes on once all its members have."""

from collections.abc import Sequence

import numpy as np

from ..errors import MeshpassError
from ..ir import Op
from ..ir.manifest import Rings, group_of
from ..ir.numbers import Array
from ..ops import Exchange, exchange_of
from ..ops.collective_results import collective_results
from .machine import Run, RunError


def run_together(runs: Sequence[Run], rings: Rings) -> None:
    waiting: dict[int, tuple[Op, Array]] = {}

    def resume(rank: int, result: Array | None) -> None:
        try:
            waiting[rank] = next(runs[rank]) if result is None else runs[rank].send(result)
        except StopIteration:
            waiting.pop(rank, None)

    with np.errstate(all="ignore"):  # overflow is part of what is simulated
        for rank in range(len(runs)):
            resume(rank, None)
        while waiting:
            group = _ready(waiting, rings)
            op = waiting[group[0]][0]
            for rank, result in zip(group, _results(op, [waiting[rank][1] for rank in group], group[0])):
                resume(rank, result)


def _ready(waiting: dict[int, tuple[Op, Array]], rings: Rings) -> Sequence[int]:
    def call(rank: int) -> object:
        if rank not in waiting:
            return None
        op, value = waiting[rank]
        return op.attr("ring_id"), exchange_of(op), value.shape, value.dtype

    stuck = None
    for rank, (op, _) in sorted(waiting.items()):
        ring = op.attr("ring_id")
        group = group_of(rings, ring, rank)
        if group is None:
            if op.origin is None:
                raise MeshpassError(f"{op} came with the file, and its ring {ring} is not known. Nothing was verified")
            raise RunError(f"the rank is in no group of ring {ring}", rank, op)
        other = next((member for member in group if call(member) != call(rank)), None)
        if other is None:
            return group
        there = f"is at {waiting[other][0]}, with other arguments" if other in waiting else "has finished the step"
        problem = f"the ranks would hang: it waits on ring {ring} for rank {other}, which {there}"
        stuck = stuck or RunError(problem, rank, op)
    assert stuck is not None
    raise stuck


def _results(op: Op, values: list[Array], rank: int) -> list[Array]:
    exchange: Exchange | None = exchange_of(op)
    if exchange is None:
        raise MeshpassError(f"there is no kernel for the collective {op.type}. Nothing was verified")
    if exchange.root is not None and not 0 <= exchange.root < len(values):
        raise RunError(f"its root {exchange.root} is outside its group of {len(values)}", rank, op)
    try:
        return collective_results(exchange, values)
    except (ValueError, IndexError) as error:
        raise RunError(f"its operands do not fit it ({error})", rank, op) from error
