"""The forward pass, as recompute sees it: what can be replayed, and what the backward pass needs."""

from collections.abc import Iterable
from functools import cached_property

from ... import ops as table
from ...analysis.phases import Phase
from ...analysis.shapes import Shapes
from ...analysis.sizes import USUAL_SIZE, Sizes
from ...analysis.step import step_of
from ...ir import Op, Program, Var, VarKind
from ...ops import Trait


class Forward:
    def __init__(self, program: Program, batch: int) -> None:
        self.program, self.step, self.batch = program, step_of(program), batch
        step, flow = self.step, self.step.flow
        start = flow.position[step.backward[0]]
        self.ops = [op for op in step.forward if flow.position[op] < start]
        self.index = {op: index for index, op in enumerate(self.ops)}
        self.needed = {name for op in step.backward for name in table.values_read(op)}
        self.maker: dict[str, Op] = {}  # the values that can be dropped, and the op that would make each again
        self.last_read: dict[str, int] = {}  # by a forward op
        for op in filter(self._is_replayable, self.ops):
            for name in op.writes:
                readers = flow.readers(name)
                if not step.vars[name].persistable and all(map(self._can_do_without, readers)):
                    self.maker[name] = op
                    self.last_read[name] = max((self.index.get(r, 0) for r in readers), default=0)

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(self.program).follow(self.ops)

    @cached_property
    def _sized(self) -> dict[str, Var]:
        return Sizes(self.program, self.batch).follow(self.ops).largest()

    def nbytes(self, name: str) -> int:
        return self._sized[name].nbytes(USUAL_SIZE)

    def flops(self, op: Op) -> int:
        return table.flops(op, self._sized, USUAL_SIZE) or 0

    def activations(self) -> list[str]:
        variables = self.step.vars
        names = dict.fromkeys(name for op in self.ops for name in op.reads + op.writes)
        return [name for name in names if name in variables and not variables[name].persistable]

    def dropped(self, segments: Iterable[range]) -> set[str]:
        """What the segments make for themselves alone. A value that leaves its segment is a checkpoint."""
        return {
            name
            for segment in segments
            for index in segment
            for name in self.ops[index].writes
            if name in self.maker and self.last_read[name] < segment.stop
        }

    def _can_do_without(self, reader: Op) -> bool:
        return not reader.blocks and (reader in self.index or self.step.phase[reader] is Phase.BACKWARD)

    def _can_repeat_mask(self, dropout: Op) -> bool:
        """Given a Seed of 0, Paddle's CPU kernel draws a new mask at each run. A feed or a counter may be 0."""
        seed = dropout.input("Seed")
        if not seed:
            return True
        source = self.step.flow.producer(seed, dropout)
        if source is not None and table.has(source, Trait.FILLS) and not source.reads:
            return bool(source.attr("value")) and source.attr("str_value", "") not in ("0", "0.0")
        return source is not None and table.has(source, Trait.DRAWS_SEED)

    def _is_replayable(self, op: Op) -> bool:
        """Whether a second run, during the backward pass, gives the same values and has no other effect."""
        row, flow, variables = table.row(op.type), self.step.flow, self.step.vars
        is_pure = table.effect(op) is table.Effect.PURE
        repeatable = self._can_repeat_mask(op) if table.has(op, Trait.TAKES_SEED) else is_pure
        if not repeatable or "ring_id" in op.attrs:
            return False
        statistics = {name for slot in row.statistics for name in op.inputs.get(slot, ())}
        statistics |= {name for slot in row.statistics.values() for name in op.outputs.get(slot, ())}
        for name in op.reads + op.writes:
            var = variables.get(name)
            if var is None or var.kind != VarKind.DENSE:
                return False
            writers = flow.writers(name)
            if name in statistics:
                # A norm that goes by its running statistics would see them as another use of the layer left them.
                if table.is_frozen(op) and not all(map(table.is_frozen, writers)):
                    return False
            elif name in op.writes:
                if var.persistable or len(writers) > 1 or name in op.reads:
                    return False
            elif any(flow.position[op] < flow.position[w] <= flow.position[self.step.backward[-1]] for w in writers):
                return False
        return True
