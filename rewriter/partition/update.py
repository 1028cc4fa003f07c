"""The update, when ranks hold different shards or own different parameters.

The global norm and the overflow flag follow one rule: reduce over the groups whose ranks differ, count replicas once,
and use the identity element where a rank has nothing to add.
"""

from collections import defaultdict
from collections.abc import Iterable

from .. import ops as table
from ..analysis.phases import Phase
from ..analysis.shapes import is_open
from ..errors import MeshpassError
from ..ir import DType, Layout, Op, ProcessGroup, RankMask, Role, Var, build
from ..ir.layout import REPLICATED, Groups
from ..ir.variable import HALF, Identity
from ..ops import Trait
from .replicas import ReplicaPartition
from .update_ops import adds_up, on_placeholder, restricted, with_addends

ROLE = Role.OPTIMIZE
_NONE: Groups = frozenset()


def partition_update(partition: ReplicaPartition) -> None:
    layouts = {var.layout for var in partition.edit.main.vars.values()}
    any_sharded = any(map(partition.sharded_over, layouts))
    if any_sharded or partition.owners is not None:
        _Update(partition, any_sharded).run()


class _Update:
    """One walk through the update, which follows each value's layout from the one that its variable declares."""

    def __init__(self, partition: ReplicaPartition, any_sharded: bool) -> None:
        self.partition, self.edit, self.step = partition, partition.edit.main, partition.step
        self.resharder, owners = partition.resharder(ROLE), partition.owners
        self.vars, self.blame = self.edit.vars, dict(partition.split_by)
        self.layouts: dict[str, Layout] = {}  # of the values that the update has made, or that it gets from an owner
        self.everywhere: set[str] = set()  # owned, but every rank has room for them
        self.on_demand: set[str] = set()  # `parameters.py` sends these to each reader
        self.any_sharded, self.shared_at = any_sharded, -1
        if owners is not None:
            partition.edit.on_behalf_of(owners.pass_name)
            self.blame |= dict.fromkeys(owners.groups + partition.slices, owners.pass_name)
            self.layouts = {name: self._layout(name).owned_by(owner) for name, owner in owners.updates.items()}
            self.everywhere, self.on_demand = set(owners.shared), set(owners.on_demand)
            if (last := owners.shared_after(self.step)) is not None:
                self.shared_at = self.step.flow.position[last]
        self.owned_state = {name for name in self.layouts if self.step.vars[name].persistable}

    def run(self) -> None:
        for op in self.step.flow.ops:
            if self.step.phase[op] is Phase.UPDATE:
                self._place(op)
            elif not self.layouts.keys().isdisjoint(self.step.flow.reads[op]) and not self.edit.current(op).place.mask:
                self._serve(op)

    def _layout(self, name: str) -> Layout:
        return self.layouts.get(name) or (self.vars[name].layout if name in self.vars else REPLICATED)

    def _sharded_over(self, names: Iterable[str]) -> Groups:
        return _NONE.union(*[self.partition.sharded_over(self._layout(name)) for name in names])

    def _place(self, op: Op) -> None:
        reads = self.step.flow.reads[op]
        layouts = list(map(self._layout, reads))
        owners = {layout.owner for layout in layouts if layout.owner is not None}
        any_partial = any(layout.partial for layout in layouts)
        if table.has(op, Trait.UNSCALES):
            self._share_flag(op)
        elif table.has(op, Trait.MOVES_LOSS_SCALE) and (group := self._owners_in_place(op)) is not None:
            self._zero_own_gradients(op, group)
        elif op.place.ring is not None and op.place.ring.name == self.partition.job.plan.reserved_axis:
            # The stages' owners differ, so what crosses all stages must first be whole on every rank.
            self._complete(op, reads)
            self._follow(op, self._choose_ranks(op, owners, everywhere=True))
        elif (len(owners) > 1 or any_partial) and adds_up(self.step, op):
            self._add_up(op)
        else:
            if any_partial:
                self._complete(op, reads)
            self._follow(op, self._choose_ranks(op, owners))

    def _serve(self, op: Op) -> None:
        """An op outside the update runs on every rank, so it needs the whole of what it reads from the update."""
        flow = self.step.flow
        names = list(dict.fromkeys(filter(self.layouts.__contains__, flow.reads[op])))
        self._complete(op, names)
        for name in names:
            handed_out = name in self.on_demand or (name in self.everywhere and flow.position[op] > self.shared_at)
            if self.layouts[name].owner is not None and not handed_out:
                writer = flow.producer(name, op)
                if self.vars[name].layout.owner or (writer is not None and self.step.phase[writer] is Phase.UPDATE):
                    self._send(name, op)

    def _insert(self, anchor: Op, ops: list[Op], group: ProcessGroup, reason: str) -> None:
        self.edit.pass_name = self.blame[group]
        self.edit.before(anchor, ops, reason)

    def _choose_ranks(self, op: Op, owners: set[RankMask], *, everywhere: bool = False) -> RankMask | None:
        """Choose the ranks that run the op, and send them what they lack."""
        flow = self.step.flow
        state = list(filter(self.step.is_state, flow.writes[op]))
        holders = {self._layout(name).owner if name in self.owned_state else None for name in state}
        if op in self.step.clears:
            holders = {self.vars[name].layout.owner for name in state}
        if len(holders) > 1:
            raise MeshpassError(f"{op} writes state that different ranks own. Give each parameter state of its own")
        mask = holders.pop() if holders else next(iter(owners)) if len(owners) == 1 and not everywhere else None
        if owners - {mask}:
            for name in dict.fromkeys(flow.reads[op]):
                if self._layout(name).owner not in (None, mask):
                    self._send(name, op)
        if mask is not None:
            self.edit.place(op, mask=mask)
        return mask

    def _send(self, name: str, reader: Op) -> None:
        var, layout, room = self.step.vars[name], self.layouts[name], []
        assert layout.owner is not None
        if (var.persistable and name not in self.everywhere) or is_open(var.shape):
            way_out = "stage 2" if name in self.on_demand else "data-parallel"
            raise MeshpassError(f"{reader} needs {name} on ranks that do not own it. Use {way_out} instead")
        if not var.persistable:
            room, self.layouts[name] = self.resharder.room(var, layout.owner), layout.owned_by(None)
        ops = [*room, *self.resharder.in_place(name, layout)]
        self._insert(reader, ops, layout.owner.group, "other ranks need this value")

    def _follow(self, op: Op, mask: RankMask | None) -> None:
        """Work out the layouts of the op's results."""
        sharded = self._sharded_over(self.step.flow.reads[op]) if self.any_sharded else _NONE
        if sharded and table.has(op, Trait.CLIPS_BY_NORM):
            self._clip_by_whole_norm(op, sharded, mask)
        factors = table.factors(op, self.vars) if sharded else None
        summed = set() if factors is None else {name for slot in factors.summed for name in op.outputs[slot]}
        for name in filter(self.step.vars.__contains__, self.step.flow.writes[op]):
            var, layout = self.vars[name], self._layout(name)
            layout = Layout(layout.dims, var.layout.partial, mask, layout.per_replica)
            if name in summed and var.elements() == 1 and not self._sharded_over([name]):
                layout = layout._replace(partial=layout.partial | sharded)
            elif self.partition.batch in sharded and not layout.per_replica:
                if var.persistable:
                    raise MeshpassError(
                        f"{op} would give each replica another {name}, because it reads a parameter that is skipped. "
                        "Take that parameter out of skip"
                    )
                layout = layout._replace(per_replica=True)
            self.layouts[name] = layout

    def _clip_by_whole_norm(self, op: Op, groups: Groups, mask: RankMask | None) -> None:
        """Paddle's op would take the norm of this rank's shard."""
        (source,), (target,) = op.inputs["X"], op.outputs["Out"]
        self.edit.pass_name = self.blame[min(groups)]
        widen, narrow = [], []
        if self.vars[source].dtype in HALF:  # as in Paddle's op, since a norm above 256 has no square in float16
            wide = self.edit.temporary(f"{source}.wide", self.vars[source], dtype=DType.FLOAT32)
            widen, narrow = [build.cast(self.vars[source], wide, ROLE)], [build.cast(wide, self.vars[target], ROLE)]
            source = target = wide.name
        like = Var("", self.vars[source].dtype, (1,))
        hints = ".square", ".norm", ".limit", ".larger", ".factor"
        square, norm, limit, larger, factor = (self.edit.temporary(target + hint, like) for hint in hints)
        ops = [
            build.squared_norm(source, square.name, ROLE),
            *self.resharder.all_reduce(square.name, groups),
            build.sqrt(square.name, norm.name, ROLE),
            build.fill(limit, op.attr("max_norm"), ROLE),
            build.maximum(limit.name, norm.name, larger.name, ROLE),
            build.divide(limit.name, larger.name, factor.name, ROLE),
            build.multiply(source, factor.name, target, ROLE),
        ]
        self.edit.before(op, build.masked([*widen, *ops, *narrow], mask), "clip by the norm of the whole tensor")
        self.edit.remove(op, "it would take the norm of one shard")

    def _complete(self, reader: Op, names: Iterable[str]) -> None:
        """Reduce those of the values that are partial sums."""
        ring = reader.place.ring
        if ring is not None and ring.axis != self.partition.job.plan.reserved_axis:  # it completes what it reads
            return
        for name in names:
            for group in sorted(self._layout(name).partial):
                layout = self._layout(name)
                self.layouts[name] = layout._replace(partial=layout.partial - {group})
                ops = self.resharder.in_place(name, layout, self.layouts[name])
                self._insert(reader, ops, group, f"add up the partial sums over {group.name}")

    def _add_up(self, op: Op) -> None:
        alike: defaultdict[tuple[Groups, ProcessGroup | None], list[str]] = defaultdict(list)
        for name, layout in zip(op.reads, map(self._layout, op.reads)):
            alike[layout.partial, layout.owner.group if layout.owner else None].append(name)
        whole = alike.pop((_NONE, None), [])
        totals = [self._total(op, names, partial, owners) for (partial, owners), names in alike.items()]
        adding, result = with_addends(op, self.step.vars[op.writes[0]], [*totals, *whole])
        self.edit.change(op, adding, "adds the totals of all ranks")
        if table.has(op, Trait.JOINS):
            self.edit.declare(result)
        self.layouts |= dict.fromkeys(op.writes, REPLICATED)

    def _total(self, anchor: Op, names: list[str], partial: Groups, owners: ProcessGroup | None) -> str:
        crossed = sorted(partial) + ([owners] if owners else [])
        self.edit.pass_name = self.blame[crossed[-1]]
        like, layout = self.step.vars[names[0]], Layout(partial=frozenset(crossed))
        total = self.edit.temporary(f"{anchor.writes[0]}.total", like, identity=Identity(), layout=layout)
        for mask, own in self._by_owner(names, owners).items():
            add = build.add_n(own, total.name, ROLE) if own else build.fill(total, 0.0, ROLE)
            reason = "this rank's partial sum" if own else "this rank has nothing to add"
            self.edit.before(anchor, build.masked([add], mask), reason)
        for group in crossed:
            self._insert(anchor, self.resharder.all_reduce(total.name, [group]), group, f"sum over {group.name}")
        return total.name

    def _by_owner(self, names: Iterable[str], owners: ProcessGroup | None) -> dict[RankMask | None, list[str]]:
        """The names that each position holds. Those that no one owns go to all."""
        if owners is None:
            return {None: list(names)}
        found: dict[RankMask | None, list[str]] = {RankMask(owners, position): [] for position in range(owners.size)}
        for name in names:
            owner = self._layout(name).owner
            for mask in found if owner is None else [owner]:
                found[mask].append(name)
        return found

    def _owners_in_place(self, op: Op) -> ProcessGroup | None:
        """The group whose ranks own the tensors in X, if the op changes them in place."""
        return self._owners_of(op.inputs.get("X", ())) if op.inputs.get("X") == op.outputs.get("Out") else None

    def _owners_of(self, names: Iterable[str]) -> ProcessGroup | None:
        return next((layout.owner.group for layout in map(self._layout, names) if layout.owner), None)

    def _zero_own_gradients(self, op: Op, owners: ProcessGroup) -> None:
        """Paddle's own amp has the op that moves the loss scale zero every gradient after an overflow."""
        self.edit.pass_name = self.blame[owners]
        self.edit.remove(op, "each rank zeroes the gradients that it owns")
        for mask, own in self._by_owner(op.inputs["X"], owners).items():
            ops = [restricted(op, own)] if own else on_placeholder(self.edit, op, f"{op.output('LossScaling')}.spare")
            self.edit.before(op, build.masked(ops, mask), "move the loss scale, and zero this rank's gradients")

    def _share_flag(self, op: Op) -> None:
        names, (flag,) = op.inputs["X"], op.outputs["FoundInfinite"]
        owners = self._owners_of(names)
        crossed = sorted(self._sharded_over(names)) + ([owners] if owners else [])
        if not crossed:
            return
        if names != op.outputs["Out"]:
            raise MeshpassError(f"{op} does not unscale in place. Start from the fp32 program, and use the amp pass")
        self.edit.pass_name = self.blame[crossed[-1]]
        found = self.step.vars[flag]
        if owners is not None:
            self.edit.remove(op, "each rank checks the gradients that it owns")
            for mask, own in self._by_owner(names, owners).items():
                ops = build.masked([restricted(op, own) if own else build.fill(found, 0, ROLE)], mask)
                self.edit.before(
                    op, ops, "check this rank's gradients" if own else "this rank has no gradient to check"
                )
        ops = self.resharder.on_any_rank(found, crossed, f"{flag}.int32")
        self.edit.after(op, ops, "every rank skips the update if one overflows")
