"""Annotations against the layout rules, and partial sums against the reductions that complete them."""

from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from functools import lru_cache

from .. import ops as table
from ..analysis.dataflow import flow_of
from ..analysis.layouts import agreed_sharding, factors_for, laid_out, mapping_problem, operands, partial_axes, whole
from ..analysis.phases import Phase, phases
from ..emit.annotations import mesh_of, with_mapping
from ..errors import MeshpassError
from ..ir import BATCH_AXIS, Mapping, Mesh, Op, Program, Var
from ..ir.attrs import DIMS_MAPPING, MESH_AXES, MESH_SHAPE, OPERAND_MAPPINGS, PARTIAL_AXES, RECOMPUTED, SECTIONS, SLICES
from ..ir.layout import Reduction, axes_of, format_mapping
from ..ops import Pattern, Trait, exchange_of
from .finding import Diagnostic

Axes = frozenset[str]
_NONE: Axes = frozenset()


class LayoutCheck:
    """In a program that is `split`, the shapes are those of one rank's shards."""

    def __init__(self, program: Program, split: bool) -> None:
        self.program, self.split = program, split
        self.vars = dict(program.vars)  # with their whole shapes
        self.mappings: dict[str, Mapping] = {}  # of those that an axis other than the batch's splits
        self.invalid = list(self._read())

    def _read(self) -> Iterator[Diagnostic]:
        meshes = set[Mesh]()
        replicated = set()  # annotations that are valid and shard nothing. Most variables repeat one
        for name, var in self.program.vars.items():
            if DIMS_MAPPING not in var.attrs or (annotation := _annotation(var)) in replicated:
                continue
            try:
                mesh = mesh_of(var)
                mapping = with_mapping(var, mesh).layout.dims
                if SLICES in var.attrs:  # the shape is that of a slice
                    mapping = tuple(None if split == BATCH_AXIS else split for split in mapping)
                sizes = mesh.sizes() | {None: 1, BATCH_AXIS: 1}
                if self.split and any(mapping):
                    var = var.replace(
                        shape=tuple(max(size * sizes[a], -1) for size, a in zip(var.shape, axes_of(mapping)))
                    )
                problem = mapping_problem(var, mapping, mesh)
                if meshes and mesh not in meshes:
                    problem = f"its mesh is {mesh}, where other variables have {next(iter(meshes))}"
                if problem:
                    raise MeshpassError(f"{name}: {problem}")
                meshes.add(mesh)
            except MeshpassError as error:
                flow = flow_of(self.program)
                op = next(iter(flow.writers(name) + flow.readers(name)), None)
                yield Diagnostic("layout", op, f"has an invalid annotation: {error}")
                continue
            mapping = tuple(split if sizes[axis] > 1 else None for split, axis in zip(mapping, axes_of(mapping)))
            if any(mapping):
                self.vars[name], self.mappings[name] = var, mapping
            else:
                replicated.add(annotation)

    def diagnostics(self, spanned_by: Callable[[Op], Axes] | None, settled: set[Op]) -> Iterator[Diagnostic]:
        """`spanned_by` gives the mesh axes that a collective spans, where a manifest says.

        The annotations of `settled` ops were right on another rank.
        """
        yield from self.invalid
        for op in self.program.ops:
            if op not in settled and OPERAND_MAPPINGS in op.attrs and not self.invalid:
                yield from self._stale(op)
        if self.invalid or not self.mappings:
            return
        phase, _ = phases(self.program, flow_of(self.program))
        partial: dict[str, Axes] = {}  # values that are still to be summed
        for op in self.program.ops:
            if table.has(op, Trait.ORDERING) or not self.vars.keys() >= {*op.reads, *op.writes}:
                continue
            made: dict[str, Axes] = {}
            if not self.mappings.keys().isdisjoint(op.reads + op.writes) and _follows_rules(op):
                yield from self._against_rules(op, made)
            elif op.origin is not None and table.has(op, Trait.SUMS_ELEMENTS):  # as when amp looks for an overflow
                made = {name: _annotated_partial(self.vars[name]) for name in op.writes}
            elif spanned_by is not None and self._hands_over_partial(op, partial, spanned_by):
                partial[op.writes[0]] = _annotated_partial(self.vars[op.writes[0]])
                continue
            if spanned_by is not None:
                yield from _follow_partial_sums(op, made, partial, spanned_by, phase[op] is Phase.UPDATE)

    def _hands_over_partial(self, op: Op, partial: dict[str, Axes], spanned_by: Callable[[Op], Axes]) -> bool:
        """A pipeline stage may send a summand of a gradient, which the receiver then sums over another axis."""
        exchange = exchange_of(op)
        if exchange is None or exchange.pattern is not Pattern.BROADCAST:
            return False
        axes = _annotated_partial(self.vars[op.writes[0]])
        return bool(axes) and axes.isdisjoint(spanned_by(op)) and partial.get(op.reads[0], _NONE) in (axes, _NONE)

    def _stale(self, op: Op) -> Iterator[Diagnostic]:
        names = [name for slots in (op.inputs, op.outputs) for _, given in sorted(slots.items()) for name in given]
        entries = op.attr(OPERAND_MAPPINGS)
        if len(entries) != len(names):
            return
        for name, entry in zip(names, entries):
            numbers = self.vars[name].attr(DIMS_MAPPING) if name in self.vars else None
            stated = str(entry).rpartition("=")[2]
            if numbers is not None and stated != ",".join(map(str, numbers)):
                message = f"is annotated with [{stated}] for {name}, whose mapping is {list(numbers)}"
                yield Diagnostic("layout", op, message)
                return

    def _unsplit(self, op: Op) -> Op:
        """The op as it would be written for whole operands."""
        op = op.replace(type=table.whole_type(op.type))
        if Trait.RESHAPES in table.row(op.type).traits and (out := op.output("Out") or op.input("Out@GRAD")):
            # The table leaves out a reshape that takes some of its sizes from tensors.
            sizes = zip(op.attr("shape", ()), self.vars[out].shape)
            op = op.with_attrs({"shape": tuple(size if min(given, size) > 0 else given for given, size in sizes)})
        if (source := op.input("Input")) in self.mappings:
            each = zip(self.vars[source].shape, self.program.vars[source].shape)
            op = table.with_scaled_bounds(op, [Fraction(size, local) if local else Fraction(1) for size, local in each])
        return op.with_attrs(table.local_attrs(op, self.vars))

    def _against_rules(self, op: Op, made: dict[str, Axes]) -> Iterator[Diagnostic]:
        factors = factors_for(self._unsplit(op) if self.split else op, self.vars, self.mappings)
        every = [entry for slots in (op.inputs, op.outputs) for entry in operands(slots, factors)]
        sharding = agreed_sharding(((dims, self.mappings.get(name, ())) for _, name, dims in every), factors)
        for slot, name, dims in operands(op.outputs, factors):
            made[name] = frozenset(partial_axes(slot, dims, factors, sharding))
        for _, name, dims in every:
            var = self.vars[name]
            has, needs = self.mappings.get(name, whole(var)), laid_out(var, dims, sharding)
            if has != needs:
                message = f"needs {name} laid out as {_spec(needs)}, not {_spec(has)}"
                if self.split:
                    yield Diagnostic("layout", op, message)
                else:
                    yield Diagnostic("layout", op, f"{message}, so tensor-parallel will reshard it", "warning")
                return


@lru_cache(maxsize=1 << 15)  # ranks share their variables
def _annotation(var: Var) -> Hashable:
    return *map(var.attr, (DIMS_MAPPING, MESH_AXES, MESH_SHAPE, SECTIONS, SLICES)), var.shape, var.persistable, var.kind


def _follows_rules(op: Op) -> bool:
    """The model's ops and their replays do. Most others that passes insert are there to change a layout."""
    if table.has(op, Trait.MEASURES):
        return False
    if op.origin is None:
        return not op.blocks
    row = table.row(op.type)
    may_reshard = row.collective or Trait.SPLICES in row.traits
    return table.has(op, Trait.CASTS) or (RECOMPUTED in op.attrs and not may_reshard)


def _annotated_partial(var: Var) -> Axes:
    numbers = var.attr(PARTIAL_AXES, ())
    return frozenset(axis for number, axis in enumerate(mesh_of(var).axes) if number in numbers) if numbers else _NONE


def _follow_partial_sums(
    op: Op, made: dict[str, Axes], partial: dict[str, Axes], spanned_by: Callable[[Op], Axes], in_update: bool
) -> Iterator[Diagnostic]:
    names = () if table.has(op, Trait.MEASURES) else op.reads  # a summand has the sizes of the sum
    read = {name: partial.get(name, frozenset()) for name in names}
    pending = frozenset[str]().union(*read.values())
    exchange, adds_up = exchange_of(op), table.row(op.type).adds_up
    adds_up |= op.origin is not None and table.has(op, Trait.SPLICES)  # on the way to a reduce-scatter
    if exchange is not None and exchange.reduction is Reduction.SUM:
        axes = spanned_by(op) - {BATCH_AXIS}
        if axes - pending and not in_update:  # a norm's partial sums are constants on some ranks
            message = f"sums {op.reads[0]} over {_listed(axes)}, though it is not a partial sum"
            yield Diagnostic("layout", op, message)
        pending -= axes
    elif pending and not (table.has(op, Trait.LINEAR) if in_update else adds_up and all(read.values())):
        name = next(name for name, axes in read.items() if axes)
        message = f"reads {name}, a partial result that is not yet summed over {_listed(read[name])}"
        yield Diagnostic("layout", op, message)
        partial.update(dict.fromkeys(read, frozenset()))
        pending = frozenset()
    for name in op.writes:
        partial[name] = pending | made.get(name, frozenset())


def _spec(mapping: Mapping) -> str:
    return f"[{format_mapping(mapping)}]"


def _listed(axes: Axes) -> str:
    return ", ".join(sorted(axes))
