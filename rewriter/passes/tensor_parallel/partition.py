"""Make every op of the main program work on one rank's parts."""

from collections import defaultdict

from meshpass import ops as table
from meshpass.analysis.layouts import Cuts, laid_out, operands, partial_axes
from meshpass.analysis.phases import Phase
from meshpass.analysis.propagation import Layout
from meshpass.errors import MeshpassError
from meshpass.ir import AttrKind, Mapping, Mesh, Op, Role, Var, build
from meshpass.ir.attrs import make_attr
from meshpass.ir.edit import ProgramEdit
from meshpass.ir.op import Slots
from meshpass.passes.tensor_parallel.reshard import Resharder, part_of

Axes = tuple[str, ...]
_LOOKUP_ATTRS = ("padding_idx", "is_sparse", "is_distributed", "remote_prefetch")


class Partition:
    def __init__(self, edit: ProgramEdit, layout: Layout, mesh: Mesh) -> None:
        self.edit, self.layout, self.mesh = edit, layout, mesh
        self.step, self.whole, self.mappings = layout.step, layout.vars, layout.mappings
        self.copies: defaultdict[str, dict[Mapping, str]] = defaultdict(dict)  # of the current value, in other layouts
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
        factors = self.layout.factors[op]
        carried = self._carried(op, cuts)
        inputs: Slots = dict.fromkeys(op.inputs, ())
        in_place: dict[str, str] = {}
        for slot, names in op.inputs.items():
            taken = iter(operands({slot: names}, factors))
            for name in names:
                if name in self.whole:
                    _, _, dims = next(taken)
                    given = self._operand(op, slot, name, laid_out(self.whole[name], dims, cuts), carried)
                    if name in op.writes:
                        in_place[name] = given
                    name = given
                inputs[slot] += (name,)
        if op.type == "sum":
            inputs["X"], carried = self._sum_terms_first(op, inputs["X"])
        self._forget(op.writes)

        outputs: dict[str, str] = {}
        for slot, name, dims in operands(op.outputs, factors):
            if name in self.whole:
                mapping = laid_out(self.whole[name], dims, cuts)
                partial = carried or partial_axes(slot, dims, factors, cuts)
                outputs[name] = self._result(op, name, mapping, partial, in_place.get(name))
        new = self._localised(op.replace(inputs=inputs).renamed({}, outputs), cuts)
        if (new.type, new.inputs, new.outputs, new.attrs) != (op.type, op.inputs, op.outputs, op.attrs):
            along = ", ".join(sorted(set(cuts.values())))
            self.edit.change(op, new, f"works on one part along {along}" if cuts else "needs its operands whole")

    def _carried(self, op: Op, cuts: Cuts) -> Axes:
        """A cast of a term is a term."""
        if op.type != "cast" or op.reads[0] not in self.partial or set(self.partial[op.reads[0]]) & {*cuts.values()}:
            return ()
        (_, source, dims), *_ = operands(op.inputs, self.layout.factors[op])
        return self.partial[source] if laid_out(self.whole[source], dims, cuts) == self.mappings[source] else ()

    def _operand(self, op: Op, slot: str, name: str, mapping: Mapping, carried: Axes) -> str:
        """The name under which the op finds the value in this layout."""
        partial = self.partial.get(name, ())
        if mapping == self.mappings[name] and (not partial or carried or self._adds_terms(op, partial)):
            return name
        if slot == "XShape":
            raise MeshpassError(f"{op} cannot run in the layout of its forward op. Leave {op.writes[0]} whole")
        if mapping not in self.copies[name] or name in op.writes:
            chain = self._chain(op, name, self.edit.vars[name])
            self.edit.before(op, chain.to(mapping, partial), f"{op.type} needs {name} in another layout")
            self.copies[name][mapping] = chain.value.name
        return self.copies[name][mapping]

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

    def _result(self, op: Op, name: str, mapping: Mapping, partial: Axes, in_place: str | None) -> str:
        """The name under which the op writes a result, from which the variable then gets its own layout."""
        fits = mapping == self.mappings[name]
        self.partial.pop(name, None)
        if fits and self.step.phase[op] is Phase.UPDATE and self.whole[name].elements() == 1:
            return name  # lowering sums the terms of a norm, together with those of other owners
        if fits and partial and self._feeds_a_sum(name):
            self.partial[name] = partial
            return name
        if fits and not partial:
            return name
        like = part_of(self.whole[name], mapping, self.mesh)
        reused = in_place is not None and in_place != name
        made = (
            self.edit.vars[in_place]
            if in_place and reused
            else self.edit.temporary(f"{name}.{'partial' if partial else 'local'}", like)
        )
        ops = self._chain(op, name, made).to(self.mappings[name], partial, self.edit.vars[name])
        self.edit.after(op, ops, _summing(partial) if fits else f"give {name} its own layout")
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

    def _localised(self, op: Op, cuts: Cuts) -> Op:
        if not cuts:
            return op
        if table.forward_type(op.type) == "lookup_table_v2":
            return self._embedding(op)
        return op.with_attrs(table.local_attrs(op, self.edit.vars))

    def _embedding(self, op: Op) -> Op:
        """A part of the rows gives zeros for the ids that it lacks."""
        part = self.edit.vars[op.inputs["W"][0]]
        axis = part.mapping[0] if part.mapping else None
        if axis is None:
            return op
        span, rows = self.mesh.span(axis), part.shape[0]
        starts = tuple((make_attr("start_index", i * rows, AttrKind.LONG),) for i in range(span.size))
        attrs = {name: attr for name, attr in op.attrs.items() if name not in _LOOKUP_ATTRS}
        attrs |= {"start_index": starts[0][0], "vocab_size": make_attr("vocab_size", rows * span.size, AttrKind.LONG)}
        swapped = op.replace(type=op.type.replace("lookup_table_v2", "c_embedding"), attrs=attrs)
        return swapped.placed(varies=(span, starts))


def _role(op: Op) -> int:
    return op.role & ~Role.LOSS


def _summing(axes: Axes) -> str:
    return f"sum the partial results over {', '.join(axes)}"
