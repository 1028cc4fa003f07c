"""The bytes that one rank holds through a step, with its ops run in the file's order."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from meshpass import ops as table
from meshpass.analysis.open_sizes import shapes_at
from meshpass.ir import Op, Program, Shape, VarKind


class Lifetime(NamedTuple):
    nbytes: int
    first: int  # positions of ops
    last: int


class Timeline(NamedTuple):
    ops: list[Op]  # a sub-block's ops follow the op that runs it
    state: int  # persistable, and so alive throughout
    lifetimes: dict[str, Lifetime]  # of the temporaries

    @property
    def temporaries(self) -> list[int]:
        return self.alive(self.lifetimes)

    @property
    def peak(self) -> int:
        return self.state + max(self.temporaries, default=0)

    def alive(self, names: Iterable[str]) -> list[int]:
        """The bytes of these temporaries while each op runs.

        Another thread frees a value, so it is still there when the op after its last reader allocates its outputs.
        """
        changes = [0] * (len(self.ops) + 2)
        for nbytes, first, last in map(self.lifetimes.__getitem__, names):
            changes[first] += nbytes
            changes[last + 2] -= nbytes
        return [*accumulate(changes[:-2])]


def timeline(program: Program, batch: int, shapes: Mapping[str, Shape] | None = None) -> Timeline:
    """Paddle allocates a value when it is written, and lets go of it after the last op that reads more than its shape.

    `shapes` saves working out `shapes_at` again.
    """
    shapes = shapes_at(program, batch) if shapes is None else shapes
    variables = {n: v for block in reversed(program.blocks) for n, v in block.vars.items() if v.kind == VarKind.DENSE}
    variables |= {name: variables[name].replace(shape=shape) for name, shape in shapes.items() if name in variables}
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
    lifetimes = {
        name: Lifetime(var.nbytes(batch), start, last[name])
        for name, start in first.items()
        if (var := variables.get(name)) is not None and not var.persistable
    }
    return Timeline(ops, sum(var.nbytes() for var in variables.values() if var.persistable), lifetimes)


def _in_order(program: Program, index: int) -> Iterator[Op]:
    for op in program.blocks[index].ops:
        yield op
        for inner in op.blocks:
            yield from _in_order(program, inner)
