"""Make every op of the main program work on one rank's parts."""

from collections import defaultdict

from meshpass.analysis.layouts import Cuts, laid_out, operands, partial_axes, slot_dims
from meshpass.analysis.phases import Phase
from meshpass.analysis.propagation import Layout
from meshpass.errors import MeshpassError
from meshpass.ir import Mapping, Mesh, Op, Role, Var, build
from meshpass.ir.edit import Gates, ProgramEdit
from meshpass.ir.op import Slots
from meshpass.passes.tensor_parallel.local import localised
from meshpass.passes.tensor_parallel.reshard import Resharder, part_of

Axes = tuple[str, ...]


class Partition:
    def __init__(self, edit: ProgramEdit, layout: Layout, mesh: Mesh) -> None:
        self.edit, self.layout, self.mesh = edit, layout, mesh
        self.step, self.whole, self.mappings = layout.step, layout.vars, layout.mappings
        # Copies of a variable's current value in other layouts. One that is made under a gate exists only there.
        self.copies: defaultdict[str, dict[tuple[Mapping, Gates], str]] = defaultdict(dict)
        self.partial: dict[str, Axes] = {}  # terms that wait for the sum which reads them

    def run(self) -> None:
        for name, var in self.whole.items():
            self.edit.declare(part_of(var, self.mappings[name], self.mesh))
        for op in self.step.flow.ops:
            cuts = self.layout.cuts.get(op)
            if cuts or (cuts is not None and any(self._is_spread(name) for name in op.reads + op.writes)):
                self._partition(op, cuts)
            else:
                self._forget(self.step.flow.writes[op])

    def _is_spread(self, name: str) -> bool:
        return name in self.partial or any(self.mappings.get(name, ()))

    def _forget(self, names: tuple[str, ...]) -> None:
        for name in names:
            self.copies.pop(name, None)

    def _partition(self, op: Op, cuts: Cuts) -> None:
        carried = self._carried(op, cuts)
        inputs = self._inputs(op, cuts, carried)
        read_as = {old: new for slot, names in op.inputs.items() for old, new in zip(names, inputs[slot])}
        if op.type == "sum":
            inputs["X"], carried = self._sum_terms_first(op, inputs["X"])
        self._forget(op.writes)
        new = op.replace(inputs=inputs).renamed({}, self._outputs(op, cuts, carried, read_as))
        if cuts:
            new = localised(self.edit, self.mesh, op, new)
        if (new.type, new.inputs, new.outputs, new.attrs) != (op.type, op.inputs, op.outputs, op.attrs):
            along = ", ".join(sorted(set(cuts.values())))
            self.edit.change(op, new, f"works on one part along {along}" if cuts else "needs its operands whole")

    def _inputs(self, op: Op, cuts: Cuts, carried: Axes) -> Slots:
        """The names under which the op finds its inputs in its own layout."""
        inputs: Slots = {}
        for slot, names in op.inputs.items():
            inputs[slot] = tuple(
                self._operand(op, slot, name, laid_out(self.whole[name], dims, cuts), carried)
                if name in self.whole
                else name
                for name, dims in zip(names, slot_dims(slot, len(names), self.layout.factors[op]))
            )
        return inputs

    def _outputs(self, op: Op, cuts: Cuts, carried: Axes, read_as: dict[str, str]) -> dict[str, str]:
        """Other names for the results that the op does not give in their own layout."""
        factors, written_as = self.layout.factors[op], {}
        for slot, name, dims in operands(op.outputs, factors):
            if name not in self.whole:
                continue
            mapping = laid_out(self.whole[name], dims, cuts)
            partial = carried or partial_axes(slot, dims, factors, cuts)
            self.partial.pop(name, None)
            if mapping != self.mappings[name] or (partial and not self._sum_can_wait(op, name, partial)):
                written_as[name] = self._convert_result(op, name, mapping, partial, read_as.get(name, name))
        return written_as

    def _carried(self, op: Op, cuts: Cuts) -> Axes:
        """The axes over which the result is partial because the input is: a cast of a term is a term."""
        if op.type != "cast" or op.reads[0] not in self.partial or set(self.partial[op.reads[0]]) & {*cuts.values()}:
            return ()
        (_, source, dims), *_ = operands(op.inputs, self.layout.factors[op])
        return self.partial[source] if laid_out(self.whole[source], dims, cuts) == self.mappings[source] else ()

    def _operand(self, op: Op, slot: str, name: str, mapping: Mapping, carried: Axes) -> str:
        partial = self.partial.get(name, ())
        if mapping == self.mappings[name] and (not partial or carried or self._adds_terms(op, partial)):
            return name
        if slot == "XShape":
            raise MeshpassError(f"{op} cannot run in the layout of its forward op. Leave {op.writes[0]} whole")
        key = mapping, op.place.gates
        if key not in self.copies[name] or name in op.writes:
            chain = self._chain(op, name, self.edit.vars[name])
            self.edit.before(op, chain.to(mapping, partial), f"{op.type} needs {name} in another layout")
            self.copies[name][key] = chain.value.name
        return self.copies[name][key]

    def _adds_terms(self, op: Op, partial: Axes) -> bool:
        return op.type == "sum" and set(partial).isdisjoint(self.layout.cuts[op].values())

    def _sum_terms_first(self, op: Op, names: tuple[str, ...]) -> tuple[tuple[str, ...], Axes]:
        """Partial terms are added up before they are reduced. Returns the inputs, and what the result still lacks."""
        groups: defaultdict[Axes, list[str]] = defaultdict(list)
        for name in names:
            groups[self.partial.get(name, ())].append(name)
        if len(groups) == 1:
            return names, next(iter(groups))
        inputs = groups.pop((), [])
        for axes, terms in groups.items():
            total = self.edit.vars[terms[0]]
            if len(terms) > 1:
                total = self.edit.temporary(f"{op.writes[0]}.partial", total)
                self.edit.before(
                    op, [build.unary("sum", terms, total.name, _role(op))], "add the terms, to reduce once"
                )
            chain = self._chain(op, terms[0], total)
            self.edit.before(op, chain.to(self.mappings[terms[0]], axes), _summing(axes))
            inputs.append(chain.value.name)
        return tuple(inputs), ()

    def _sum_can_wait(self, op: Op, name: str, partial: Axes) -> bool:
        if self.step.phase[op] is Phase.UPDATE and self.whole[name].elements() == 1:
            return True  # lowering sums the terms of a norm, together with those of other owners
        if self._feeds_a_sum(name):
            self.partial[name] = partial
        return name in self.partial

    def _convert_result(self, op: Op, name: str, mapping: Mapping, partial: Axes, read_as: str) -> str:
        """Give the op another variable to write, from which `name` then gets its own layout."""
        if read_as != name:
            made = self.edit.vars[read_as]  # an op that works in place goes on doing so, in the copy
        else:
            like = part_of(self.whole[name], mapping, self.mesh)
            made = self.edit.temporary(f"{name}.{'partial' if partial else 'local'}", like)
        ops = self._chain(op, name, made).to(self.mappings[name], partial, self.edit.vars[name])
        self.edit.after(op, ops, _summing(partial) if mapping == self.mappings[name] else f"give {name} its own layout")
        return made.name

    def _feeds_a_sum(self, name: str) -> bool:
        flow = self.step.flow
        readers = flow.readers(name)
        if len(readers) != 1 or len(flow.writers(name)) != 1 or self.whole[name].persistable:
            return False
        (reader,) = readers
        if self.step.phase[reader] is not Phase.BACKWARD:
            return False
        return reader.type == "sum" or (reader.type == "cast" and self._feeds_a_sum(reader.writes[0]))

    def _chain(self, op: Op, name: str, source: Var) -> Resharder:
        role = Role.OPTIMIZE if self.step.phase[op] is Phase.UPDATE else _role(op)
        return Resharder(self.edit, self.mesh, self.whole[name], source, role)


def _role(op: Op) -> int:
    return op.role & ~Role.LOSS


def _summing(axes: Axes) -> str:
    return f"sum the partial results over {', '.join(axes)}"
