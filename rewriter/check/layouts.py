"""Annotations against the layout rules, and partial results against the sums that complete them."""

from collections.abc import Callable, Iterator

from meshpass import ops as table
from meshpass.analysis.collectives import exchange_of
from meshpass.analysis.dataflow import flow_of
from meshpass.analysis.layouts import agreeing_cuts, laid_out, mapping_problem, operands, partial_axes, whole
from meshpass.analysis.open_sizes import factors_of
from meshpass.analysis.phases import Phase, phases
from meshpass.check.finding import Flaw
from meshpass.errors import MeshpassError
from meshpass.ir import Mapping, Mesh, Op, Program
from meshpass.ir.attrs import DIMS_MAPPING, OPERAND_MAPPINGS, RECOMPUTED
from meshpass.ir.mesh import BATCH_AXIS
from meshpass.lower.annotations import mesh_of, with_mapping

Axes = frozenset[str]

_RESHARDS = frozenset({"slice", "split", "concat"})
_ADD_UP_NORMS = frozenset({"stack", "concat", "reshape2", "reduce_sum", "elementwise_add", "scale"})


class Layouts:
    """In a program that is `split`, the shapes are those of one rank's parts."""

    def __init__(self, program: Program, split: bool) -> None:
        self.program, self.split = program, split
        self.vars = dict(program.vars)  # with their whole shapes
        self.mappings: dict[str, Mapping] = {}  # of those that an axis other than the batch's splits
        self.invalid = list(self._read())

    def _read(self) -> Iterator[Flaw]:
        meshes = set[Mesh]()
        whole_ones = set()  # descriptions that are valid and not split. Most variables repeat one
        for name, var in self.program.vars.items():
            if DIMS_MAPPING not in var.attrs or var.stored in whole_ones:
                continue
            try:
                mesh = mesh_of(var)
                mapping = with_mapping(var, mesh).mapping or ()
                sizes = mesh.sizes() | {None: 1, BATCH_AXIS: 1}
                if self.split and any(mapping):
                    var = var.replace(shape=tuple(max(size * sizes[a], -1) for size, a in zip(var.shape, mapping)))
                problem = mapping_problem(var, mapping, mesh)
                if meshes and mesh not in meshes:
                    problem = f"its mesh is {mesh}, where other variables have {next(iter(meshes))}"
                if problem:
                    raise MeshpassError(f"{name}: {problem}")
                meshes.add(mesh)
            except MeshpassError as error:
                flow = flow_of(self.program)
                op = next(iter(flow.writers(name) + flow.readers(name)), None)
                yield Flaw("layout", op, f"has an invalid annotation: {error}")
                continue
            mapping = tuple(axis if sizes[axis] > 1 else None for axis in mapping)
            if any(mapping):
                self.vars[name], self.mappings[name] = var, mapping
            elif var.stored is not None:
                whole_ones.add(var.stored)

    def flaws(self, axes_of: Callable[[Op], Axes] | None) -> Iterator[Flaw]:
        """`axes_of` gives the mesh axes that a collective spans, where a manifest says."""
        yield from self.invalid
        for op in self.program.ops:
            if OPERAND_MAPPINGS in op.attrs and not self.invalid:
                yield from self._stale(op)
        if self.invalid or not self.mappings:
            return
        phase, _ = phases(self.program, flow_of(self.program))
        terms: dict[str, Axes] = {}  # values that are still to be summed
        for op in self.program.ops:
            if op.type == "nop" or not self.vars.keys() >= {*op.reads, *op.writes}:
                continue
            made: dict[str, Axes] = {}
            if not self.mappings.keys().isdisjoint(op.reads + op.writes) and _follows_rules(op):
                yield from self._against_rules(op, made)
            if axes_of is not None:
                yield from _follow_terms(op, made, terms, axes_of, phase[op] is Phase.UPDATE)

    def _stale(self, op: Op) -> Iterator[Flaw]:
        names = [name for slots in (op.inputs, op.outputs) for _, given in sorted(slots.items()) for name in given]
        entries = op.attr(OPERAND_MAPPINGS)
        for name, entry in zip(names, entries if isinstance(entries, tuple) and len(entries) == len(names) else ()):
            numbers = self.vars[name].attr(DIMS_MAPPING) if name in self.vars else None
            stated = str(entry).rpartition("=")[2]
            if numbers is not None and stated != ",".join(map(str, numbers)):
                yield Flaw("layout", op, f"is annotated with [{stated}] for {name}, whose mapping is {list(numbers)}")
                return

    def _unsplit(self, op: Op) -> Op:
        """The op as it would be spelled for whole operands."""
        op = op.replace(type=op.type.replace("c_embedding", "lookup_table_v2"))
        if table.forward_type(op.type) == "reshape2" and (out := op.output("Out") or op.input("Out@GRAD")):
            # The table leaves out a reshape that takes some of its sizes from tensors.
            sizes = zip(op.attr("shape", ()), self.vars[out].shape)
            op = op.with_attrs({"shape": tuple(size if min(given, size) > 0 else given for given, size in sizes)})
        return op.with_attrs(table.local_attrs(op, self.vars))

    def _against_rules(self, op: Op, made: dict[str, Axes]) -> Iterator[Flaw]:
        factors = factors_of(self._unsplit(op) if self.split else op, self.vars)
        every = [entry for slots in (op.inputs, op.outputs) for entry in operands(slots, factors)]
        cuts = agreeing_cuts(((dims, self.mappings.get(name, ())) for _, name, dims in every), factors)
        for slot, name, dims in operands(op.outputs, factors):
            made[name] = frozenset(partial_axes(slot, dims, factors, cuts))
        for _, name, dims in every:
            var = self.vars[name]
            has, needs = self.mappings.get(name, whole(var)), laid_out(var, dims, cuts)
            if has != needs:
                message = f"needs {name} laid out as {_spec(needs)}, not {_spec(has)}"
                if self.split:
                    yield Flaw("layout", op, message)
                else:
                    yield Flaw("layout", op, f"{message}, so tensor-parallel will reshard it", "warning")
                return


def _follows_rules(op: Op) -> bool:
    """The model's ops and their replays do. Most others that passes insert are there to change a layout."""
    if op.origin is None:
        return not op.blocks
    return op.type == "cast" or (
        RECOMPUTED in op.attrs and op.type not in _RESHARDS and not table.row(op.type).collective
    )


def _follow_terms(
    op: Op, made: dict[str, Axes], terms: dict[str, Axes], axes_of: Callable[[Op], Axes], in_update: bool
) -> Iterator[Flaw]:
    read = {name: terms.get(name, frozenset()) for name in op.reads}
    pending = frozenset[str]().union(*read.values())
    exchange, adds_up = exchange_of(op), table.row(op.type).adds_up
    if exchange is not None and exchange.how == "sum":
        axes = axes_of(op) - {BATCH_AXIS}
        if axes - pending and not in_update:  # a norm's terms are constants on some ranks
            yield Flaw("layout", op, f"sums {op.reads[0]} over {_listed(axes)}, though it is not a partial result")
        pending -= axes
    elif pending and not (adds_up or op.type in _ADD_UP_NORMS if in_update else adds_up and all(read.values())):
        name = next(name for name, axes in read.items() if axes)
        yield Flaw("layout", op, f"reads {name}, a partial result that is not yet summed over {_listed(read[name])}")
        terms.update(dict.fromkeys(read, frozenset()))
        pending = frozenset()
    for name in op.writes:
        terms[name] = pending | made.get(name, frozenset())


def _spec(mapping: Mapping) -> str:
    return f"[{','.join(axis or '-' for axis in mapping)}]"


def _listed(axes: Axes) -> str:
    return ", ".join(sorted(axes))
