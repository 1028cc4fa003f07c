"""The layout rules. They know no op: an op runs as it is when each of its factors is sharded along one axis or none."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from .. import ops as table
from ..ir import Mapping, Mesh, Op, Var, VarKind
from ..ir.layout import Sectioned, Split, axes_of, axis_of, sections_of
from ..ir.mesh import BATCH_AXIS
from ..ir.op import NO_VARIABLE, Slots
from ..ops import Dims, Factors, Trait

FactorSharding = dict[int, Split]  # for each factor that is sharded


def whole(var: Var) -> Mapping:
    return (None,) * len(var.shape)


def split_on(var: Var, dim: int, split: Split) -> Mapping:
    return tuple(split if each == dim else None for each in range(len(var.shape)))


def mapping_problem(var: Var, mapping: Mapping, mesh: Mesh) -> str | None:
    """Why the variable cannot have this mapping."""
    sizes = mesh.sizes()
    if len(mapping) != len(var.shape):
        return f"it has the shape {list(var.shape)}, so its mapping needs {len(var.shape)} entries, not {len(mapping)}"
    axes = axes_of(mapping)
    for dim, (axis, size) in enumerate(zip(axes, var.shape)):
        if axis is None:
            continue
        if axis not in sizes:
            return f"the mesh {mesh} has no axis {axis}"
        if axes.count(axis) > 1:
            return f"it uses the axis {axis} twice"
        if var.kind != VarKind.DENSE:
            return "it is not a dense tensor"
        if axis == BATCH_AXIS and not var.persistable:
            continue  # the size in the file is already one replica's
        if size < 0:
            return f"the size of its dimension {dim} is not in the file, so {axis}={sizes[axis]} may not divide it"
        if size % sizes[axis]:
            return f"{axis}={sizes[axis]} does not divide its dimension {dim}, of size {size}"
        if size % (sizes[axis] * sum(sections_of(mapping[dim]))):
            return f"its dimension {dim}, of size {size}, has no such sections that {axis}={sizes[axis]} divides"
    return None


def slot_dims(slot: str, count: int, factors: Factors | None) -> tuple[Dims, ...]:
    """The factors of each of a slot's arguments. One that must be whole has no entries."""
    return (factors.slots.get(slot) if factors is not None else None) or ((),) * count


def operands(slots: Slots, factors: Factors | None) -> Iterator[tuple[str, str, Dims]]:
    """Slot, variable and factors of each operand."""
    for slot, names in slots.items():
        for name, dims in zip(names, slot_dims(slot, len(names), factors)):
            if name != NO_VARIABLE:
                yield slot, name, dims


def laid_out(var: Var, dims: Dims, sharding: FactorSharding) -> Mapping:
    """The mapping in which an op with this sharding takes or gives an operand."""
    if not dims or not sharding:
        return whole(var)
    return tuple([None if factor is None else sharding.get(factor) for factor in dims])


def partial_axes(slot: str, dims: Dims, factors: Factors | None, sharding: FactorSharding) -> tuple[str, ...]:
    """The axes over which an output is still to be summed."""
    if factors is None or slot not in factors.summed:
        return ()
    kept = {axis_of(split) for factor, split in sharding.items() if factor in dims}
    return tuple(sorted(set(map(axis_of, sharding.values())) - kept))


def factors_for(op: Op, variables: dict[str, Var], mappings: dict[str, Mapping]) -> Factors | None:
    """The op's usual factors, or others that suit an operand which is sharded in sections or along the classes."""
    if (by_class := table.class_factors(op, variables)) is not None:
        last = (mappings.get(name, ())[-1:] for name in (op.input("Logits"), op.input("Softmax")) if name)
        if any(isinstance(split, str) for splits in last for split in splits):
            return by_class
    if any(isinstance(split, Sectioned) for name in op.reads + op.writes for split in mappings.get(name, ())):
        fused = table.fused_factors(op, variables)
        if fused is not None and fused.fusion is not None:
            for _, name, dims in (*operands(op.inputs, fused), *operands(op.outputs, fused)):
                split = dict(zip(dims, mappings.get(name, ()))).get(fused.fusion.fused)
                if fused.fusion.fits(sections_of(split)):
                    return fused
    return table.factors(op, variables)


def takes_sections(op: Op, factors: Factors, factor: int) -> bool:
    """Whether the op can run on a shard that is not contiguous. Ids and labels count from a shard's first."""
    row = table.row(op.type)
    is_indexed = row.row_sharded_as is not None or Trait.CROSS_ENTROPY in row.traits
    return not is_indexed and (factor not in factors.uneven or Trait.REARRANGES in row.traits)


def agreed_sharding(
    votes: Iterable[tuple[Dims, Mapping]], factors: Factors | None, allows: Callable[[int, Split], bool] | None = None
) -> FactorSharding:
    """The sharding that the votes ask for. Where two disagree, the earlier wins."""
    sharding: FactorSharding = {}
    if factors is None:
        return sharding
    # Factors that never meet, as in an op over a list of tensors, may use one axis. Summed ones all meet in the sum.
    together: defaultdict[int | None, set[int | None]] = defaultdict(set)
    for dims in (dims for listed in factors.slots.values() for dims in listed):
        for factor in dims:
            together[factor].update(dims)
    fusion = factors.fusion
    for dims, mapping in votes:
        for factor, split in zip(dims, mapping):
            if factor is None or split is None or factor in sharding:
                continue
            wanted = {factor: split}
            if fusion is not None and factor in (fusion.fused, fusion.part):
                if factor == fusion.part or not fusion.fits(sections_of(split)):
                    continue
                wanted[fusion.part] = axis_of(split)
            taken = (other for rival, other in sharding.items() if factors.summed or rival in together[factor])
            if axis_of(split) not in map(axis_of, taken) and (not allows or allows(factor, split)):
                sharding |= wanted
    return sharding
