"""Who reads and writes what. Programs are not SSA, so a value is a variable together with its writer."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from itertools import filterfalse

from .. import ops as table
from ..ir import Op, Program
from ..ir.program import once_per_program
from ..ops import Trait

Arguments = tuple[str, ...]
ORDERING = table.types_with(Trait.ORDERING)


def outer_effects(program: Program, op: Op) -> tuple[Arguments, Arguments]:
    """What an op reads and writes, with what its sub-blocks do to the variables outside them."""
    if op.type in ORDERING:
        return (), ()  # it only orders other ops
    blocks = op.blocks
    if not blocks:
        return op.reads, op.writes
    reads, writes = dict.fromkeys(op.reads), dict.fromkeys(op.writes)
    for block in (program.blocks[index] for index in blocks):
        local = set(block.vars)
        if block.forward is not None and block.forward > 0:
            local.update(program.blocks[block.forward].vars)
        written: set[str] = set()
        for inner in block.ops:
            inner_reads, inner_writes = outer_effects(program, inner)
            reads.update((name, None) for name in inner_reads if name not in local and name not in written)
            writes.update((name, None) for name in inner_writes if name not in local)
            written.update(inner_writes)
    return tuple(reads), tuple(writes)


def by_name(names_of: dict[Op, Arguments]) -> dict[str, list[Op]]:
    found: dict[str, list[Op]] = {}
    for op, names in names_of.items():
        for name in names:
            if name in found:
                found[name].append(op)
            else:
                found[name] = [op]
    return found


class Flow:
    """The dataflow of a program's top block. Its tables by op are in the ops' order."""

    def __init__(self, program: Program) -> None:
        self.ops = program.ops
        self.position = dict(zip(self.ops, range(len(self.ops))))
        self.reads = {op: op.reads for op in self.ops}
        self.writes = {op: op.writes for op in self.ops}
        for op in [op for op in self.ops if op.blocks or op.type in ORDERING]:
            self.reads[op], self.writes[op] = outer_effects(program, op)
        self._writers = by_name(self.writes)

    @cached_property
    def _readers(self) -> dict[str, list[Op]]:
        return by_name(self.reads)

    def unwritten(self, names: Iterable[str]) -> set[str]:
        return set(filterfalse(self._writers.__contains__, names))

    def readers(self, name: str) -> list[Op]:
        return self._readers.get(name, [])

    def writers(self, name: str) -> list[Op]:
        return self._writers.get(name, [])

    def producer(self, name: str, reader: Op) -> Op | None:
        """The op whose value of `name` the reader sees. None for a feed, or state from an earlier step."""
        writers = self._writers.get(name, ())
        if len(writers) == 1:
            return writers[0] if self.position[writers[0]] < self.position[reader] else None
        earlier = bisect_left(writers, self.position[reader], key=self.position.__getitem__)
        return writers[earlier - 1] if earlier else None


flow_of = once_per_program(Flow)
