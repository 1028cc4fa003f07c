"""Who reads and writes what. Programs are not SSA, so a value is a variable together with its writer."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable
from weakref import WeakKeyDictionary

from meshpass.ir import Op, Program

Names = tuple[str, ...]


def outer_effects(program: Program, op: Op) -> tuple[Names, Names]:
    """What an op reads and writes, with what its sub-blocks do to the variables outside them."""
    if op.type == "nop":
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


class Flow:
    """The dataflow of a program's top block."""

    def __init__(self, program: Program) -> None:
        self.ops = program.ops
        self.position = dict(zip(self.ops, range(len(self.ops))))
        self.reads: dict[Op, Names] = {}
        self.writes: dict[Op, Names] = {}
        readers: defaultdict[str, list[Op]] = defaultdict(list)
        writers: defaultdict[str, list[Op]] = defaultdict(list)
        for op in self.ops:
            plain = not op.blocks and op.type != "nop"
            reads, writes = self.reads[op], self.writes[op] = (
                (op.reads, op.writes) if plain else outer_effects(program, op)
            )
            for name in reads:
                readers[name].append(op)
            for name in writes:
                writers[name].append(op)
        self._readers, self._writers = dict(readers), dict(writers)

    def readers(self, name: str) -> list[Op]:
        return self._readers.get(name, [])

    def writers(self, name: str) -> list[Op]:
        return self._writers.get(name, [])

    def producer(self, name: str, reader: Op) -> Op | None:
        """The op whose value of `name` the reader sees. None for a feed, or state from an earlier step."""
        writers = self.writers(name)
        if len(writers) == 1:
            return writers[0] if self.position[writers[0]] < self.position[reader] else None
        earlier = bisect_left(writers, self.position[reader], key=self.position.__getitem__)
        return writers[earlier - 1] if earlier else None

    def upstream(self, names: Iterable[str], within: Container[Op]) -> set[Op]:
        """The ops on which the named variables may depend, by way of the ops `within` alone."""
        found: set[Op] = set()
        pending = list(names)
        while pending:
            for op in self.writers(pending.pop()):
                if op in within and op not in found:
                    found.add(op)
                    pending += self.reads[op]
        return found


_flows: "WeakKeyDictionary[Program, Flow]" = WeakKeyDictionary()


def flow_of(program: Program) -> Flow:
    if program not in _flows:
        _flows[program] = Flow(program)
    return _flows[program]
