"""The three parts of a step that a schedule runs apart, and the forward ops that belong to one stage."""

from ... import ops as table
from ...analysis.liveness import live_ops
from ...analysis.phases import Phase
from ...analysis.step import step_of
from ...errors import MeshpassError
from ...ir import Op, Program
from ...ops import Effect, Trait


class StepParts:
    """A forward op is anchored unless any stage can run it again at little cost, as for a mask or a weight's cast."""

    def __init__(self, program: Program) -> None:
        self.step = step = step_of(program)
        if len(step.seeds) != 1:
            raise MeshpassError(
                "no op is marked (by op_role) as the start of the backward pass. Save it after minimize"
            )
        self.forward: list[Op] = []
        self.backward: list[Op] = []
        self.update: list[Op] = []  # with the schedule, and the counter of micro-steps
        self.predicates = {name for op in step.flow.ops for name in op.place.predicates}
        self._sort({*step.schedule, *step.update, *live_ops(program, step.backward, self.predicates)})
        self.moved = step.statistics().keys()  # state that follows the batch, and so has one home
        self.anchored = self._anchored()

    def _sort(self, update: set[Op]) -> None:
        """An op with the forward role that comes late, such as a metric or a hook, goes after what it depends on."""
        flow, start = self.step.flow, self.step.flow.position[self.step.seeds[0]]
        updated, read, written = set[str](), set[str](), set[str]()
        for op in flow.ops:
            reads, writes = flow.reads[op], flow.writes[op]
            follows = not (written.isdisjoint(reads + writes) and read.isdisjoint(writes))
            if op in update or not updated.isdisjoint(reads):
                self.update.append(op)
                updated.update(writes)
            elif flow.position[op] >= start and (self.step.phase[op] is Phase.BACKWARD or follows):
                self.backward.append(op)
                read.update(reads)
                written.update(writes)
            else:
                self.forward.append(op)

    def _anchored(self) -> list[Op]:
        step, flow = self.step, self.step.flow
        weights = {name for name, var in step.vars.items() if var.is_parameter} | {g.parameter for g in step.gradients}
        bound, found = {*self.moved, step.loss or ""}, []
        for op in self.forward:
            reads, writes = flow.reads[op], flow.writes[op]
            works = not weights.isdisjoint(reads) and not step.from_batch.isdisjoint(writes)
            # A stage could not tell the values of a variable apart if it computed some and received others.
            temporaries = (name for name in writes if name in step.vars and not step.vars[name].persistable)
            is_reused = any(len(flow.writers(name)) > 1 for name in temporaries)
            if works or is_reused or not bound.isdisjoint(reads + writes) or not is_repeatable(op):
                found.append(op)
                bound.update(writes)
            elif not weights.isdisjoint(reads) and not table.has(op, Trait.MEASURES):
                weights.update(writes)
        return found


def is_repeatable(op: Op) -> bool:
    """Whether stages that each run the op, on equal inputs, get equal results."""
    if op.blocks or not table.is_known(op.type) or (table.has(op, Trait.INPUT) and not table.has(op, Trait.FEED)):
        return False
    return table.effect(op) is Effect.PURE or not (table.row(op.type).is_random or table.has(op, Trait.FETCH))
