"""Predicates as conditional blocks, and back.

Passes see one flat list in which an op may carry conditions, so none of them has to look into another's block.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, takewhile

from ..analysis.dataflow import outer_effects
from ..ir import Block, Op, Program, RankMask, Var, VarKind, build
from ..ir.attrs import MESH_AXES, MESH_SHAPE, PASS, PREDICATED, REASON
from ..ir.blocks import renumbered
from .annotations import FormattedMappings, with_operand_mappings


class BlockFolder:
    """Puts each run of predicated ops in a conditional block, with the temporaries that it alone uses.

    It is given the program for all ranks, and works out once what is the same for each.
    """

    def __init__(self, program: Program) -> None:
        self.effects = {op: _touched(program, op) for op in program.ops if op.place.predicates}
        self.unconditional = set(program.ops).difference(self.effects)
        self.predicates = {name for op in self.effects for name in op.place.predicates}
        written = {name for _, writes in self.effects.values() for name in writes} & program.vars.keys()
        self.temporaries = {name for name in written - self.predicates if not program.vars[name].persistable}
        is_temporary = self.temporaries.__contains__
        self.uses = {op: tuple(filter(is_temporary, reads + writes)) for op, (reads, writes) in self.effects.items()}
        self.used_outside: defaultdict[RankMask | None, set[str]] = defaultdict(set)
        self.reasons: dict[str, str] = {}
        self.with_rings = {op for op in program.ops if "ring_id" in op.attrs}
        self.mappings = FormattedMappings(program.vars)
        if not self.effects:
            return
        for op in reversed(program.ops):
            if op not in self.effects:
                reads, writes = _touched(program, op)
                if not self.temporaries.isdisjoint(reads + writes):
                    self.used_outside[op.place.mask].update(reads, writes)
            if not self.predicates.isdisjoint(op.writes):
                self.reasons.update(dict.fromkeys(op.writes, op.attr(REASON, "")))

    def fold(self, program: Program, masks: Iterable[RankMask | None]) -> Program:
        """`program` is the share of the rank that these masks admit."""
        if not self.effects:
            return program
        return _Fold(self, program, self.temporaries.difference(*(self.used_outside[g] for g in masks))).result()


class _Fold:
    def __init__(self, folder: BlockFolder, program: Program, inside: set[str]) -> None:
        self.folder, self.program = folder, program
        self.inside = inside  # temporaries that only predicated ops use
        self.blocks, self.vars = list(program.blocks), program.vars.copy()
        self.uses = self._uses(filter(folder.effects.__contains__, program.ops))
        self.rings: dict[Op, int] = {}  # of the conditional blocks that hold collectives

    def result(self) -> Program:
        ops = self._ordered(self._nest(self.program.ops, 0, 0))
        self.blocks[0] = replace(self.blocks[0], vars=self.vars, ops=ops)
        return Program(renumbered(self.blocks), self.program.extra)

    def _uses(self, ops: Iterable[Op]) -> Counter[str]:
        return Counter(chain.from_iterable(map(self.folder.uses.__getitem__, ops)))

    def _ordered(self, ops: list[Op]) -> tuple[Op, ...]:
        """Paddle keeps the ops that have a ring_id in file order, but does not look into a block for them.

        So where a block with collectives has other collectives beside it, it gets a ring_id too.
        """
        blocks = list(filter(self.rings.__contains__, ops))
        if len(blocks) > 1 or not self.folder.with_rings.isdisjoint(ops):
            for op in blocks:
                ringed = ops[ops.index(op)] = op.with_attrs({"ring_id": self.rings[op]})
                self.rings[ringed] = self.rings[op]
        return tuple(ops)

    def _nest(self, ops: Sequence[Op], depth: int, parent: int) -> list[Op]:
        nested = [] if depth else list(takewhile(self.folder.unconditional.__contains__, ops))
        for predicate, run in groupby(ops[len(nested) :], lambda op: op.place.predicates[depth : depth + 1]):
            if predicate:
                nested.append(self._conditional(predicate[0], list(run), depth, parent))
                continue
            for op in run:
                nested.append(op)
                for index in op.blocks:
                    if self.blocks[index].parent == 0:
                        self.blocks[index] = replace(self.blocks[index], parent=parent)
        return nested

    def _conditional(self, predicate: str, run: list[Op], depth: int, parent: int) -> Op:
        index, folder = len(self.blocks), self.folder
        self.blocks.append(Block(index, parent, {}, ()))
        ops = self._ordered(self._nest(run, depth + 1, index))
        reads: dict[str, None] = {}
        writes: dict[str, None] = {}
        for op in run:
            op_reads, op_writes = folder.effects[op]
            for name in op_reads + op.place.predicates[depth + 1 :]:
                if name not in writes:
                    reads[name] = None
            for name in op_writes:
                writes[name] = None
        made, uses = self.inside.intersection(writes).difference(reads), self._uses(run)
        private = sorted([name for name in made if uses[name] == self.uses[name]])
        self.blocks[index] = Block(index, parent, {n: self.vars.pop(n) for n in private if n in self.vars}, ops)

        condition = self.program.vars[predicate]
        marks = {name: condition.attrs[name] for name in (PASS, MESH_SHAPE, MESH_AXES) if name in condition.attrs}
        scope = f"{predicate}.scope{index}"
        while scope in self.program.vars:
            scope += "_"
        self.vars[scope] = Var(scope, kind=VarKind.STEP_SCOPES, attrs=marks)
        outer_reads, outer_writes = (sorted(filter(self.vars.__contains__, names)) for names in (reads, writes))
        op = build.conditional_block(predicate, index, outer_reads, outer_writes, scope)
        op = with_operand_mappings(
            op.with_attrs({**marks, PREDICATED: True, REASON: folder.reasons[predicate]}), folder.mappings
        )
        for inner in ops:
            if inner in folder.with_rings or inner in self.rings:
                self.rings[op] = self.rings.get(inner) or inner.attr("ring_id")
                break
        return op


def _touched(program: Program, op: Op) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return outer_effects(program, op) if op.blocks else (op.reads, op.writes)


def unfold(program: Program) -> Program:
    """The inverse of folding, for a job that is read back."""
    if len(program.blocks) == 1 or not any(PREDICATED in op.attrs for op in program.ops):
        return program
    variables, dropped = dict(program.vars), set[int]()
    ops = tuple(_flattened(program, program.blocks[0], (), variables, dropped))
    kept = [replace(b, parent=0) if b.parent in dropped else b for b in program.blocks[1:] if b.index not in dropped]
    return Program(renumbered([replace(program.blocks[0], vars=variables, ops=ops), *kept]), program.extra)


def _flattened(
    program: Program, block: Block, predicates: tuple[str, ...], variables: dict[str, Var], dropped: set[int]
) -> Iterator[Op]:
    """Adds the opened blocks to `dropped`, and their variables to `variables`."""
    for op in block.ops:
        if op.blocks and PREDICATED in op.attrs and (condition := op.input("Cond")) is not None:
            inner = program.blocks[op.blocks[0]]
            dropped.add(inner.index)
            variables.update(inner.vars)
            variables.pop(op.output("Scope") or "", None)
            yield from _flattened(program, inner, (*predicates, condition), variables, dropped)
        else:
            yield op.placed(predicates=predicates) if predicates else op
