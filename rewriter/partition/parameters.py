"""How owners hand their parameters to the other ranks."""

from .. import ops as table
from ..analysis.phases import Phase
from ..ir import Layout, Op, Role, build
from ..ir.mesh import SLICE_AXIS
from ..ops import Trait
from .buckets import buffer_views, fused, pack
from .owners import Owners
from .replicas import ReplicaPartition
from .reshard import Resharder, shard_of

_NEAR = 48  # ops. Readers this close share one copy; about one layer's replay and its gradients


def from_owners(resharder: Resharder, owners: Owners, names: list[str], alone: set[str], limit: int) -> list[Op]:
    """Broadcasts of the named parameters, in place."""
    edit, ops = resharder.edit, []
    for bucket in pack(names, edit.vars.__getitem__, lambda n: n if n in alone else owners.updates[n], limit):
        buffer, enclose = fused(edit, [edit.vars[name] for name in bucket], resharder.role)
        ops += enclose(resharder.in_place(buffer, Layout(owner=owners.updates[bucket[0]])))
    return ops


def broadcast_updated(partition: ReplicaPartition) -> None:
    """Stages 1 and 2: every rank keeps the parameters, and gets their new values after each update."""
    owners = partition.owners
    if owners is not None and (last := owners.shared_after(partition.step)) is not None:
        partition.edit.on_behalf_of(owners.pass_name)
        resharder, alone = partition.resharder(Role.OPTIMIZE), buffer_views(partition.job.startup)
        ops = from_owners(resharder, owners, owners.shared[::-1], alone, partition.bucket_bytes)
        partition.edit.main.after(last, ops, "every rank gets the updated parameters from their owners")


def broadcast_on_demand(partition: ReplicaPartition) -> None:
    """Stage 3: a copy arrives just before it is read, and Paddle frees it after its last reader."""
    if partition.owners is not None and partition.owners.on_demand:
        partition.edit.on_behalf_of(partition.owners.pass_name)
        _Broadcasts(partition, set(partition.owners.on_demand)).place()


class _Broadcasts:
    def __init__(self, partition: ReplicaPartition, owned: set[str]) -> None:
        self.partition, self.edit, self.step, self.owned = partition, partition.edit.main, partition.step, owned
        self.state = {name for name, var in self.edit.vars.items() if var.layout.owner}
        self.copies: dict[str, tuple[str, Op]] = {}  # the latest copy, and the last op that read its values
        self.casts: dict[str, Op] = {}  # a cast of such a parameter must not live until the backward pass either
        self.latest: list[str] = []  # the newest value of the batch. Paddle would make every copy at once but for it

    def place(self) -> None:
        step = self.step
        for op in step.flow.ops:
            if step.phase[op] not in (Phase.FORWARD, Phase.BACKWARD) or table.has(op, Trait.ORDERING):
                continue
            if names := [name for name in dict.fromkeys(op.reads) if name in self.owned or name in self.casts]:
                values = table.values_read(op)
                renames = {name: self._copy(name, op, name in values) for name in names}
                if any(name != copy for name, copy in renames.items()):
                    self.edit.change(op, self.edit.current(op).renamed(renames, {}), "reads the owner's parameter")
                if table.has(op, Trait.CASTS) and names[0] in self.owned and self._can_redo(op):
                    self.casts[op.writes[0]] = op
                    self.copies[op.writes[0]] = op.writes[0], op
            made = (name for name in table.values_written(op) if name in step.from_batch and name not in self.state)
            self.latest = list(made)[:1] or self.latest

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
        resharder, own = self.partition.resharder(role), self.step.vars[name]
        if SLICE_AXIS in own.mapping:
            own = shard_of(own, tuple(None if split == SLICE_AXIS else split for split in own.mapping), resharder.mesh)
        var = self.edit.temporary(f"{name}.copy", own)
        wait = [build.hold_back([var.name], self.latest, role)] if self.latest else []
        if not needs_values:
            self.edit.before(reader, [*wait, build.empty(var, role)], "only the parameter's shape is read")
            return var.name
        if name in self.casts:
            source = self._copy(self.casts[name].reads[0], reader, needs_values=True)
            self.edit.before(reader, [build.cast(self.edit.vars[source], var, role)], "cast again, rather than keep it")
        else:
            ops, _ = resharder.copy(self.edit.vars[name], var.mapping, name, into=var)
            wait = [op.renamed({}, {var.name: ops[0].writes[0]}) for op in wait]
            self.edit.before(reader, [*wait, *ops], "get the parameter from its owner, just in time")
        self.copies[name] = var.name, reader
        return var.name

    def _near(self, last: Op, reader: Op) -> bool:
        position = self.step.flow.position
        return self.step.phase[last] is self.step.phase[reader] and position[reader] - position[last] <= _NEAR

    def _updated_between(self, name: str, last: Op, reader: Op) -> bool:
        flow = self.step.flow
        return name in self.owned and flow.producer(name, last) is not flow.producer(name, reader)
