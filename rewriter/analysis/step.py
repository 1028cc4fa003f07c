"""The training step, recovered from a file."""

from dataclasses import dataclass
from functools import cached_property

from .. import ops as table
from ..errors import MeshpassError
from ..ir import DType, Op, Program, Role, Var
from ..ir.attrs import MASTER_OF
from ..ir.identity import gradients_in
from ..ir.program import once_per_program
from ..ir.variable import HALF
from ..ops import Trait
from .dataflow import by_name, flow_of
from .phases import PHASES, Phase, phases

# These ops take every gradient, and give each back in the same position.
LOSS_SCALING = table.types_with(Trait.UNSCALES, Trait.MOVES_LOSS_SCALE)


@dataclass(frozen=True, eq=False)
class Gradient:
    """A parameter's gradient as the backward pass leaves it for the update.

    Whatever is before this point is linear in the batch, so replicas and micro-steps are summed here.
    """

    parameter: str  # what the model reads
    master: str  # what the optimizer updates: the parameter itself, or its fp32 master
    name: str
    writer: Op
    reader: Op | None  # the first op of the update that reads it
    optimizer: Op | None
    accumulated: bool  # it is state that sums several micro-steps
    state: tuple[str, ...]  # what the optimizer reads and writes for it: the master, moments and so on


def role_pairs(op: Op) -> list[tuple[str, str]]:
    names = op.attr("op_role_var", ())
    return list(zip(names[::2], names[1::2]))


class Step:
    def __init__(self, program: Program) -> None:
        self.vars, self.gradient_of = program.vars, gradients_in(program)
        self.flow = flow_of(program)
        self.phase, self.from_batch = phases(program, self.flow)
        by_phase: dict[Phase, list[Op]] = {phase: [] for phase in PHASES}
        for op, phase in self.phase.items():
            by_phase[phase].append(op)
        self.forward, self.backward, self.schedule, self.update = by_phase.values()
        updaters = {op_type for op_type in {op.type for op in self.update} if table.row(op_type).updates_parameter}
        self.optimizers = [op for op in self.update if op.type in updaters]
        self.nested_optimizer = next(
            (op for block in program.blocks[1:] for op in block.ops if table.row(op.type).updates_parameter), None
        )
        self.loss_ops = [op for op in self.forward if op.role & Role.LOSS and op.writes]
        self.seeds = [op for op in self.backward if op.role & Role.LOSS]  # they fill the loss's own gradient

    @cached_property
    def loss(self) -> str | None:
        """The unscaled loss."""
        seeded = [self.gradient_of.get(name, name) for op in self.seeds for name in op.writes]
        names = self.loss_ops[0].writes if self.loss_ops else seeded
        return next((name for name in names if name in self.gradient_of.values()), names[0] if names else None)

    @cached_property
    def gradients(self) -> list[Gradient]:
        """In the order in which the backward pass finishes them."""
        found = self._updated_gradients() if self.optimizers else self._listed_gradients()
        return sorted(found, key=lambda gradient: self.flow.position[gradient.writer])

    @cached_property
    def clears(self) -> set[Op]:
        """The ops that empty the accumulators. They run on every rank, and after a skipped update too."""
        accumulators = {gradient.name for gradient in self.gradients if gradient.accumulated}
        return {op for op in table.having(self.update, Trait.FILLS) if accumulators.issuperset(op.writes)}

    def is_state(self, name: str) -> bool:
        return name in self.vars and self.vars[name].persistable

    def role_beside(self, op: Op) -> int:
        """The role of the ops that are inserted to serve this one."""
        return Role.OPTIMIZE if self.phase[op] is Phase.UPDATE else op.role & ~Role.LOSS

    def sized(self, gradient: Gradient) -> Var:
        """The gradient's variable, with the parameter's sizes where the file gives none."""
        var = self.vars[gradient.name]
        known = var.shape and min(var.shape) > 0
        return var if known else var.replace(shape=self.vars[gradient.parameter].shape)

    def is_widening(self, op: Op) -> bool:
        """Whether the op is a cast from half to fp32."""
        if not table.has(op, Trait.CASTS) or len(op.reads) != 1 or not self.vars.keys() >= {*op.reads, *op.writes}:
            return False
        return self.vars[op.reads[0]].dtype in HALF and [self.vars[name].dtype for name in op.writes] == [DType.FLOAT32]

    def late_cast(self, gradient: Gradient) -> Op | None:
        """The cast to fp32 with which the update starts, if nothing else reads the half gradient."""
        reader = gradient.reader
        alone = reader is not None and self.is_widening(reader) and self.flow.readers(gradient.name) == [reader]
        return reader if alone else None

    def statistics(self) -> dict[str, Op]:
        """State that the forward pass moves by what it sees in the batch, such as batch norm's."""
        moved = {name for name, var in self.vars.items() if var.persistable} & self.from_batch
        return {
            name: op
            for op in self.forward
            for name in self.flow.writes[op]
            if name in moved
            if not (table.has(op, Trait.FETCH) or table.is_frozen(op))
        }

    def _listed_gradients(self) -> list[Gradient]:
        """A program whose gradients are applied elsewhere still names them."""
        pairs = dict.fromkeys(pair for op in self.backward for pair in role_pairs(op))
        found = []
        for parameter, name in pairs:
            writers = [op for op in self.flow.writers(name) if self.phase[op] is Phase.BACKWARD]
            if writers and parameter in self.vars and name in self.vars:
                found.append(self._gradient(parameter, name, writers[-1], None))
        return found

    def _updated_gradients(self) -> list[Gradient]:
        carrying = set[str]().union(*map(self.flow.writes.__getitem__, self.backward))
        for op in self.update:
            if not carrying.isdisjoint(self.flow.reads[op]):
                carrying.update(self.flow.writes[op])
        found: dict[tuple[str, Op], Gradient] = {}
        for optimizer in self.optimizers:
            for given, applied in zip(optimizer.inputs.get("Param", ()), optimizer.inputs.get("Grad", ())):
                master = self._stored(given, optimizer)
                value = self._trace(optimizer, applied, carrying)
                if value is None or value in found or master not in self.vars:
                    raise MeshpassError(
                        f"cannot tell which gradient of the backward pass reaches {optimizer} as {applied}. "
                        "Save the program as optimizer.minimize builds it"
                    )
                found[value] = self._gradient(master, *value, optimizer)
        return list(found.values())

    def _trace(self, reader: Op, name: str, carrying: set[str]) -> tuple[str, Op] | None:
        """Follow a gradient back from the optimizer, through decay and clip, to the backward pass."""
        while name in self.vars and (writer := self.flow.producer(name, reader)) is not None:
            if self.phase[writer] is Phase.BACKWARD:
                return name, writer
            paired = self._scaling_inputs.get((writer, name))
            sources = [paired] if paired else [n for n in self.flow.reads[writer] if n in carrying and n in self.vars]
            if not sources:
                return None
            shape = self.vars[name].shape
            reader, name = writer, next((n for n in sources if self.vars[n].shape == shape), sources[0])
        return None

    @cached_property
    def _scaling_inputs(self) -> dict[tuple[Op, str], str]:
        return {
            (op, result): source
            for op in self.flow.ops
            if op.type in LOSS_SCALING
            for source, result in zip(op.inputs.get("X", ()), op.outputs.get("Out", ()))
            if source in self.vars
        }

    @cached_property
    def _update_readers(self) -> dict[str, list[Op]]:
        return by_name({op: self.flow.reads[op] for op in self.update})

    def _gradient(self, master: str, name: str, writer: Op, optimizer: Op | None) -> Gradient:
        readers = self._update_readers.get(name, ())
        reader = next((op for op in readers if self.flow.producer(name, op) is writer), None)
        parameter = self.vars[master].attr(MASTER_OF, master)
        accumulated = self.vars[name].persistable and name in writer.reads
        state = [self._stored(n, optimizer) for n in optimizer.reads if n in optimizer.writes] if optimizer else []
        kept = tuple([n for n in dict.fromkeys(state) if self.is_state(n)])
        return Gradient(parameter, master, name, writer, reader, optimizer, accumulated, kept)

    def _stored(self, name: str, reader: Op) -> str:
        """The state behind an operand, which may be a copy that a pass made in another layout."""
        while name in self.vars and not self.vars[name].persistable:
            writer = self.flow.producer(name, reader)
            if writer is None or writer.origin is None or not writer.reads:
                break
            name, reader = writer.reads[0], writer
        return name


step_of = once_per_program(Step)
