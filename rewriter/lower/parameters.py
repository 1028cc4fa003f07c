"""How owners hand their parameters to the other ranks."""

from functools import partial

from meshpass import ops as table
from meshpass.analysis.phases import Phase
from meshpass.analysis.step import Step
from meshpass.ir import Guard, Op, Role, build
from meshpass.ir.edit import ProgramEdit
from meshpass.lower.buckets import fused, pack
from meshpass.lower.owners import Owners

_NEAR = 48  # ops. Readers this close share one copy; about one layer's replay and its gradients


def from_owners(
    edit: ProgramEdit, owners: Owners, names: list[str], alone: set[str], limit: int, role: int
) -> list[Op]:
    """Broadcasts of the named parameters, in place."""
    ops: list[Op] = []
    for bucket in pack(names, edit.vars.__getitem__, lambda n: n if n in alone else owners.updates[n], limit):
        ops += fused(edit, [edit.vars[name] for name in bucket], role, partial(_send, owners.updates[bucket[0]], role))
    return ops


def _send(owner: Guard, role: int, name: str) -> list[Op]:
    return [build.broadcast(name, owner, role)]


def share_updated(edit: ProgramEdit, step: Step, owners: Owners, alone: set[str], limit: int) -> None:
    if (last := owners.shared_after(step)) is not None:
        ops = from_owners(edit, owners, owners.shared[::-1], alone, limit, Role.OPTIMIZE)
        edit.after(last, ops, "every rank gets the updated parameters from their owners")


class Lending:
    """Stage 3: a copy arrives just before it is read, and Paddle frees it after its last reader."""

    def __init__(self, edit: ProgramEdit, step: Step, owners: Owners) -> None:
        self.edit, self.step = edit, step
        self.owner = {name: owners.holders[name] for name in owners.lent}
        self.copies: dict[str, tuple[str, Op]] = {}  # the latest copy, and the last op that read its values
        self.casts: dict[str, Op] = {}  # a cast of a lent parameter must not live until the backward pass either
        self.latest: list[str] = []  # the newest value of the batch. Paddle would make every copy at once but for it

    def place(self) -> None:
        step = self.step
        for op in step.flow.ops if self.owner else ():
            if step.phase[op] not in (Phase.FORWARD, Phase.BACKWARD) or op.type == "nop":
                continue
            if names := [name for name in dict.fromkeys(op.reads) if name in self.owner or name in self.casts]:
                unread = table.shape_only(op)
                values = {name for slot, given in op.inputs.items() if slot not in unread for name in given}
                renames = {name: self._copy(name, op, name in values) for name in names}
                if any(name != copy for name, copy in renames.items()):
                    self.edit.change(op, self.edit.current(op).renamed(renames, {}), "reads the owner's parameter")
                if op.type == "cast" and names[0] in self.owner and self._can_redo(op):
                    self.casts[op.writes[0]] = op
                    self.copies[op.writes[0]] = op.writes[0], op
            made = [n for slot, given in op.outputs.items() if slot != "XShape" for n in given if n in step.from_batch]
            self.latest = made[:1] or self.latest

    def _can_redo(self, cast: Op) -> bool:
        """Whether the parameter is still the same wherever its cast is read."""
        flow, (name,) = self.step.flow, cast.writes
        updated_at = flow.position[self.step.update[0]]
        plain = all(not op.blocks and flow.position[op] < updated_at for op in flow.readers(name))
        return plain and len(flow.writers(name)) == 1

    def _copy(self, name: str, reader: Op, needs_values: bool) -> str:
        if name in self.copies:
            copy, last = self.copies[name]
            if not needs_values:
                return copy  # Paddle keeps the shape of a tensor that it has freed
            if self._near(last, reader) and not self._updated_between(name, last, reader):
                self.copies[name] = copy, reader
                return copy
        role = reader.role & Role.BACKWARD
        var = self.edit.temporary(f"{name}.lent", self.step.vars[name])
        wait = [build.hold_back([var.name], self.latest, role)] if self.latest else []
        if not needs_values:
            self.edit.before(reader, [*wait, build.empty(var, role)], "only the parameter's shape is read")
            return var.name
        if name in self.casts:
            source = self._copy(self.casts[name].reads[0], reader, needs_values=True)
            self.edit.before(reader, [build.cast(self.edit.vars[source], var, role)], "cast again, rather than keep it")
        else:
            owner = self.owner[name]
            ops = [
                *wait,
                *build.guarded([build.unary("assign", name, var.name, role)], owner),
                *build.guarded([build.empty(var, role)], owner._replace(others=True)),
                build.broadcast(var.name, owner, role),
            ]
            self.edit.before(reader, ops, "get the parameter from its owner, just in time")
        self.copies[name] = var.name, reader
        return var.name

    def _near(self, last: Op, reader: Op) -> bool:
        position = self.step.flow.position
        return self.step.phase[last] is self.step.phase[reader] and position[reader] - position[last] <= _NEAR

    def _updated_between(self, name: str, last: Op, reader: Op) -> bool:
        flow = self.step.flow
        return name in self.owner and flow.producer(name, last) is not flow.producer(name, reader)
