"""The bytes that one rank holds through a step, with its ops run in the file's order."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from meshpass import ops as table
from meshpass.ir import Op, Program, VarKind


class Timeline(NamedTuple):
    ops: list[Op]  # a sub-block's ops follow the op that runs it
    state: int  # persistable, and so alive throughout
    temporaries: list[int]  # alive while each op runs

    @property
    def peak(self) -> int:
        return self.state + max(self.temporaries, default=0)


def timeline(program: Program, batch: int) -> Timeline:
    """Paddle allocates a value when it is written, and lets go of it after the last op that reads more than its shape.

    Another thread frees it, so it is still there when the next op allocates its outputs.
    """
    variables = {n: v for block in reversed(program.blocks) for n, v in block.vars.items() if v.kind == VarKind.DENSE}
    ops = list(_in_order(program, 0))
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for index, op in enumerate(ops):
        if op.blocks:
            continue
        unread = table.shape_only(op)
        for slot, names in op.inputs.items():
            for name in () if slot in unread else names:
                first.setdefault(name, 0)
                last[name] = index
        for slot, names in op.outputs.items():
            for name in () if slot == "XShape" or op.type == "nop" else names:
                first.setdefault(name, index)
                last[name] = index
    # The parts of a bucket are views of it, so it costs nothing once they have been copied in.
    for index, op in enumerate(ops):
        last.update(dict.fromkeys(op.outputs.get("FusedOutput", ()), index))
    changes = [0] * (len(ops) + 2)
    for name, start in first.items():
        var = variables.get(name)
        if var is not None and not var.persistable:
            size = var.nbytes(batch)
            changes[start] += size
            changes[last[name] + 2] -= size
    state = sum(var.nbytes() for var in variables.values() if var.persistable)
    return Timeline(ops, state, [*accumulate(changes[: len(ops)])])


def _in_order(program: Program, index: int) -> Iterator[Op]:
    for op in program.blocks[index].ops:
        yield op
        for inner in op.blocks:
            yield from _in_order(program, inner)
