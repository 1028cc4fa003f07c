"""Which of the top block's ops use a variable, counting what their sub-blocks and attributes name."""

from ... import ops as table
from ...analysis.dataflow import by_name
from ...analysis.interface import feed_names, fetch_names, marks_output, named_in_attributes
from ...analysis.liveness import names_changed, names_read, names_used, with_inner_ops
from ...ir import Op, Program, VarKind


class Uses:
    def __init__(self, program: Program) -> None:
        self.vars = program.vars
        self._position = {op: index for index, op in enumerate(program.ops)}
        reads = {op: names_used(with_inner_ops(program, [op])) if op.blocks else names_read(op) for op in program.ops}
        self._readers = by_name({op: tuple(names) for op, names in reads.items()})
        self._writers = by_name({op: tuple(names_changed(program, op)) for op in program.ops})
        # These must keep their names.
        self.pinned = {*feed_names(program), *fetch_names(program)}
        self.pinned.update(*[reads[op] if op.blocks else named_in_attributes(op) for op in program.ops])

    def readers(self, name: str) -> list[Op]:
        return self._readers.get(name, [])

    def is_fixed(self, name: str) -> bool:
        """Whether the variable is a plain tensor with one value throughout a run."""
        var, writers = self.vars.get(name), self._writers.get(name, [])
        if var is None or var.kind != VarKind.DENSE:
            return False
        if not writers:
            return True
        first, *others = writers
        read_after = all(self._position[reader] > self._position[first] for reader in self.readers(name))
        return read_after and not others and not first.blocks

    def writer(self, name: str) -> Op | None:
        """The op that gives a fixed variable its value."""
        return self._writers[name][0] if name in self._writers and self.is_fixed(name) else None

    def only_result(self, op: Op, slot: str) -> str | None:
        """The output in the slot, if the op's other outputs are of no use."""
        name = op.output(slot)
        others = set(op.writes) - {name} - table.frozen_statistics(op)
        return None if any(self.readers(other) or self.vars[other].persistable for other in others) else name

    def is_quantized(self, op: Op) -> bool:
        """Whether the op or a neighbour is. Deployment tools match such ops as a pattern."""
        before = [writer for name in op.reads for writer in self._writers.get(name, [])]
        after = [reader for name in op.writes for reader in self.readers(name)]
        return any(map(table.is_quantized, (op, *before, *after)))

    def must_stay(self, op: Op) -> bool:
        return marks_output(op) or self.is_quantized(op)
