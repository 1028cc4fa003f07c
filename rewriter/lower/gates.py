"""Gates as conditional blocks, and back.

Passes see one flat list in which an op may carry conditions, so none of them has to look into another's block.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from meshpass.analysis.dataflow import outer_effects
from meshpass.ir import Block, Op, Program, Role, Var, VarKind, make_op
from meshpass.ir.attrs import GATE, MESH_AXES, MESH_SHAPE, PASS, REASON, AttrKind, make_attr
from meshpass.ir.blocks import renumbered
from meshpass.lower.annotations import with_operand_mappings


def fold(program: Program) -> Program:
    """Put each run of gated ops in a conditional block, with the temporaries that it alone uses."""
    if not any(op.place.gates for op in program.ops):
        return program
    return _Folder(program).result()


class _Folder:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.blocks = list(program.blocks)
        self.vars = dict(program.vars)
        self.gated = [op for op in program.ops if op.place.gates]
        self.effects = {op: _touched(program, op) for op in self.gated}
        self.uses = Counter(name for reads, writes in self.effects.values() for name in reads + writes)
        self.outside = {name for op in self.gated for name in op.place.gates}
        for op in program.ops:
            if not op.place.gates:
                self.outside.update(*_touched(program, op))

    def result(self) -> Program:
        ops = self._ordered(self._nest(self.program.ops, 0, 0))
        self.blocks[0] = replace(self.blocks[0], vars=self.vars, ops=ops)
        return Program(renumbered(self.blocks), self.program.extra)

    def _ordered(self, block: Iterator[Op]) -> tuple[Op, ...]:
        """Paddle keeps the ops that have a ring_id in file order, but does not look into a block for them.

        So where a block with collectives has other collectives beside it, it gets a ring_id too.
        """
        ops = tuple(block)
        rings = {op: ring for op in ops if (ring := self._ring(op)) is not None}
        if len(rings) < 2:
            return ops
        return tuple(op.with_attrs({"ring_id": rings[op]}) if GATE in op.attrs and op in rings else op for op in ops)

    def _ring(self, op: Op) -> int | None:
        inner = map(self._ring, self.blocks[op.blocks[0]].ops) if GATE in op.attrs else (op.attr("ring_id"),)
        return next((ring for ring in inner if ring is not None), None)

    def _nest(self, ops: Sequence[Op], depth: int, parent: int) -> Iterator[Op]:
        for gate, run in groupby(ops, lambda op: op.place.gates[depth : depth + 1]):
            if gate:
                yield self._conditional(gate[0], list(run), depth, parent)
            elif depth == 0:
                yield from run
            else:
                for op in run:
                    for index in op.blocks:
                        if self.blocks[index].parent == 0:
                            self.blocks[index] = replace(self.blocks[index], parent=parent)
                    yield op

    def _conditional(self, gate: str, run: list[Op], depth: int, parent: int) -> Op:
        index = len(self.blocks)
        self.blocks.append(Block(index, parent, {}, ()))
        ops = self._ordered(self._nest(run, depth + 1, index))
        reads: set[str] = set()
        writes: set[str] = set()
        uses: Counter[str] = Counter()
        for op in run:
            op_reads, op_writes = self.effects[op]
            reads.update(name for name in op_reads + op.place.gates[depth + 1 :] if name not in writes)
            writes.update(op_writes)
            uses.update(op_reads + op_writes)
        private = {
            name: self.vars.pop(name)
            for name in sorted(writes - reads - self.outside)
            if uses[name] == self.uses[name] and name in self.vars and not self.vars[name].persistable
        }
        self.blocks[index] = Block(index, parent, private, ops)

        condition = self.program.vars[gate]
        marks = {name: condition.attrs[name] for name in (PASS, MESH_SHAPE, MESH_AXES) if name in condition.attrs}
        scope = f"{gate}.scope{index}"
        while scope in self.program.vars:
            scope += "_"
        self.vars[scope] = Var(scope, kind=VarKind.STEP_SCOPES, attrs=marks)
        op = make_op(
            "conditional_block",
            {"Cond": gate, "Input": sorted(reads & self.vars.keys())},
            {"Out": sorted(writes & self.vars.keys()), "Scope": scope},
            Role.OPTIMIZE,
            sub_block=make_attr("sub_block", index, AttrKind.BLOCK),
            is_scalar_condition=True,
        )
        reason = next(op.attr(REASON, "") for op in self.program.ops if gate in op.writes)
        return with_operand_mappings(op.with_attrs({**marks, GATE: True, REASON: reason}), self.vars)


def _touched(program: Program, op: Op) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return outer_effects(program, op) if "sub_block" in op.attrs else (op.reads, op.writes)


def unfold(program: Program) -> Program:
    """The inverse of `fold`, for a job that is read back."""
    if not any(GATE in op.attrs for op in program.ops):
        return program
    variables = dict(program.vars)
    dropped: set[int] = set()

    def flatten(block: Block, gates: tuple[str, ...]) -> Iterator[Op]:
        for op in block.ops:
            condition = op.input("Cond")
            if GATE in op.attrs and condition is not None and op.blocks:
                inner = program.blocks[op.blocks[0]]
                dropped.add(inner.index)
                variables.update(inner.vars)
                variables.pop(op.output("Scope") or "", None)
                yield from flatten(inner, (*gates, condition))
            else:
                yield op.placed(gates=gates) if gates else op

    ops = tuple(flatten(program.blocks[0], ()))
    kept = [replace(b, parent=0) if b.parent in dropped else b for b in program.blocks[1:] if b.index not in dropped]
    return Program(renumbered([replace(program.blocks[0], vars=variables, ops=ops), *kept]), program.extra)
