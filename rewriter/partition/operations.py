"""Make every op of the main program work on one rank's shards."""

from collections import defaultdict

from .. import ops as table
from ..analysis.layouts import FactorSharding, laid_out, operands, partial_axes, slot_dims
from ..analysis.phases import Phase
from ..errors import MeshpassError
from ..ir import Layout, Mapping, Op, Role, Var, build
from ..ir.edit import Predicates
from ..ir.layout import Groups, axes_of, axis_of
from ..ir.op import Slots
from ..ops import Dims, Trait
from .local_ops import localised, measure_whole
from .model import ModelPartition
from .reshard import Resharder, shard_of

_COMPLETE: Groups = frozenset()


def shard_ops(partition: ModelPartition) -> None:
    _Sharder(partition).run()


class _Sharder:
    """A partial sum is completed at once, unless it can be reduced together with others. Its layout then says so."""

    def __init__(self, partition: ModelPartition) -> None:
        self.edit, self.mesh, self.step = partition.edit.main, partition.mesh, partition.step
        self.propagation, self.mappings = partition.propagation, partition.mappings
        self._combined = partition.combined
        self._unscattered: set[str] = set()  # partial sums that are added up before one reduce-scatter
        chosen = partition.edit.job.plan.chosen
        self._gathers_again = chosen is not None and chosen.gathers_again
        # Copies of a variable's current value in other layouts. One that is made under a predicate exists only there.
        self.copies: defaultdict[str, dict[tuple[Mapping, Predicates], str]] = defaultdict(dict)

    def run(self) -> None:
        for op in self.step.flow.ops:
            if self._gathers_again and op in self.step.seeds:
                self.copies.clear()
            sharding = self.propagation.sharding.get(op)
            if sharding is not None and table.has(op, Trait.MEASURES):
                measure_whole(self.edit, self.mesh, self.step, op)
                self._forget(op.writes)
            elif sharding or (sharding is not None and any(self._is_distributed(op, n) for n in op.reads + op.writes)):
                self._shard(op, sharding)
            else:
                self._forget(self.step.flow.writes[op])

    def _partial(self, reader: Op, name: str) -> Groups:
        """The groups over which this stage has yet to sum an operand. Scalars of the update are a later stage's."""
        var = self.edit.vars.get(name)
        if var is None or not var.layout.partial or name in reader.writes:
            return _COMPLETE
        return _COMPLETE if self.step.phase[reader] is Phase.UPDATE else var.layout.partial

    def _is_distributed(self, op: Op, name: str) -> bool:
        return any(self.propagation.mappings.get(name, ())) or bool(self._partial(op, name))

    def _laid_out(self, name: str, dims: Dims, sharding: FactorSharding) -> Mapping:
        return self._combined(name, laid_out(self.step.vars[name], dims, sharding))

    def _forget(self, names: tuple[str, ...]) -> None:
        for name in names:
            self.copies.pop(name, None)

    def _shard(self, op: Op, sharding: FactorSharding) -> None:
        carried = self._carried(op, sharding)
        inputs = self._inputs(op, sharding, carried)
        read_as = {old: new for slot, names in op.inputs.items() for old, new in zip(names, inputs[slot])}
        if table.has(op, Trait.SUMS_INPUTS):
            (_, result, dims), *_ = operands(op.outputs, self.propagation.factors[op])
            inputs["X"], carried = self._add_before_reducing(op, inputs["X"], self._laid_out(result, dims, sharding))
        self._forget(op.writes)
        new = op.replace(inputs=inputs).renamed({}, self._outputs(op, sharding, carried, read_as))
        if sharding:
            new = localised(self.edit, self.mesh, op, new)
        if (new.type, new.inputs, new.outputs, new.attrs) != (op.type, op.inputs, op.outputs, op.attrs):
            along = ", ".join(sorted(set(map(axis_of, sharding.values()))))
            self.edit.change(op, new, f"works on one shard along {along}" if sharding else "needs its operands whole")

    def _inputs(self, op: Op, sharding: FactorSharding, carried: Groups) -> Slots:
        """The names under which the op finds its inputs in its own layout."""
        inputs: Slots = {}
        for slot, names in op.inputs.items():
            inputs[slot] = tuple(
                self._operand(op, slot, name, self._laid_out(name, dims, sharding), carried)
                if name in self.step.vars
                else name
                for name, dims in zip(names, slot_dims(slot, len(names), self.propagation.factors[op]))
            )
        return inputs

    def _outputs(self, op: Op, sharding: FactorSharding, carried: Groups, read_as: dict[str, str]) -> dict[str, str]:
        """Other names for the results that the op does not give in their own layout."""
        factors, written_as = self.propagation.factors[op], {}
        for slot, name, dims in operands(op.outputs, factors):
            if name not in self.step.vars:
                continue
            summed = frozenset(map(self.mesh.group, partial_axes(slot, dims, factors, sharding)))
            layout = Layout(self._laid_out(name, dims, sharding), carried or summed)
            if self._scatter_can_wait(name, layout):
                self._unscattered.add(name)
                self.edit.declare(shard_of(self.edit.vars[name], layout.dims, self.mesh).laid_out(layout))
            elif layout.dims != self.mappings[name] or (layout.partial and not self._sum_can_wait(op, name)):
                written_as[name] = self._convert_result(op, name, layout, read_as.get(name, name))
            elif layout.partial:
                var = self.edit.vars[name]
                self.edit.declare(var.laid_out(layout._replace(partial=layout.partial | var.layout.partial)))
        return written_as

    def _carried(self, op: Op, sharding: FactorSharding) -> Groups:
        """The groups over which the result is partial because the input is: a cast of a partial sum is one too."""
        if not table.has(op, Trait.CASTS) or not self._passes_through(op, partial := self._partial(op, op.reads[0])):
            return _COMPLETE
        (_, source, dims), *_ = operands(op.inputs, self.propagation.factors[op])
        return partial if self._laid_out(source, dims, sharding) == self.mappings[source] else _COMPLETE

    def _passes_through(self, op: Op, partial: Groups) -> bool:
        sharded = map(axis_of, self.propagation.sharding[op].values())
        return bool(partial) and {group.name for group in partial}.isdisjoint(sharded)

    def _operand(self, op: Op, slot: str, name: str, mapping: Mapping, carried: Groups) -> str:
        partial = self._partial(op, name)
        adds_it = table.has(op, Trait.SUMS_INPUTS) and self._passes_through(op, partial)
        if name in self._unscattered or (mapping == self.mappings[name] and (not partial or carried or adds_it)):
            return name
        if slot in table.NO_DATA:
            raise MeshpassError(f"{op} cannot run in the layout of its forward op. Leave {op.writes[0]} whole")
        key = mapping, op.place.predicates
        if key not in self.copies[name] or name in op.writes:
            ops, copy = self._resharder(op).copy(self.edit.vars[name], mapping, name)
            self.edit.before(op, ops, f"{op.type} needs {name} in another layout")
            self.copies[name][key] = copy.name
        return self.copies[name][key]

    def _add_before_reducing(self, op: Op, names: tuple[str, ...], wanted: Mapping) -> tuple[tuple[str, ...], Groups]:
        """Partial sums are added up before they are reduced. Returns the inputs, and what the result still lacks."""
        alike: defaultdict[tuple[Groups, Mapping], list[str]] = defaultdict(list)
        for name in names:
            mapping = self.edit.vars[name].mapping if name in self._unscattered else wanted
            alike[self._partial(op, name), mapping].append(name)
        if len(alike) == 1 and self._unscattered.isdisjoint(names):
            return names, self._partial(op, names[0])
        inputs = alike.pop((_COMPLETE, wanted), [])
        for (groups, _), addends in alike.items():
            total = self.edit.vars[addends[0]]
            if len(addends) > 1:
                total = self.edit.temporary(f"{op.writes[0]}.partial", total)
                add = build.add_n(addends, total.name, op.role & ~Role.LOSS)
                self.edit.before(op, [add], "add the partial sums, to reduce once")
            ops, reduced = self._resharder(op).copy(total, wanted, addends[0])
            self.edit.before(op, ops, _summing(groups))
            inputs.append(reduced.name)
        return tuple(inputs), _COMPLETE

    def _scatter_can_wait(self, name: str, layout: Layout) -> bool:
        """As for the gradients that query, key and value give to an input which is sharded along the sequence."""
        flow, own = self.step.flow, axes_of(self.mappings[name])
        if not any(group.name in own for group in layout.partial) or len(flow.writers(name)) != 1:
            return False
        return self._feeds_a_sum(name) and table.has(flow.readers(name)[0], Trait.SUMS_INPUTS)

    def _sum_can_wait(self, op: Op, name: str) -> bool:
        var = self.step.vars[name]
        if len(self.step.flow.writers(name)) != 1 or var.persistable:
            return False
        # The update stage sums the squares of a norm together with those of other owners.
        return (self.step.phase[op] is Phase.UPDATE and var.elements() == 1) or self._feeds_a_sum(name)

    def _feeds_a_sum(self, name: str) -> bool:
        readers = self.step.flow.readers(name)
        if len(readers) != 1 or self.step.phase[readers[0]] is not Phase.BACKWARD:
            return False
        (reader,) = readers
        is_cast = table.has(reader, Trait.CASTS)
        return table.has(reader, Trait.SUMS_INPUTS) or (is_cast and self._sum_can_wait(reader, reader.writes[0]))

    def _convert_result(self, op: Op, name: str, layout: Layout, read_as: str) -> str:
        """Give the op another variable to write, from which `name` then gets its own layout."""
        own: Var = self.edit.vars[name]
        if read_as != name:
            made = self.edit.vars[read_as].laid_out(layout)  # an op that works in place goes on doing so, in the copy
        else:
            like = shard_of(own, layout.dims, self.mesh)
            made = self.edit.temporary(f"{name}.{'partial' if layout.partial else 'local'}", like, layout=layout)
        ops, _ = self._resharder(op).copy(made, own.mapping, name, into=own)
        self.edit.after(
            op, ops, _summing(layout.partial) if layout.dims == own.mapping else f"give {name} its own layout"
        )
        return made.name

    def _resharder(self, op: Op) -> Resharder:
        return Resharder(self.edit, self.mesh, self.step.role_beside(op))


def _summing(groups: Groups) -> str:
    return f"add up the partial sums over {', '.join(sorted(group.name for group in groups))}"
