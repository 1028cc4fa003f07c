"""The layout rules. They know no op: an op runs as it is when each of its factors is sharded along one axis or none."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from ..ir import Mapping, Mesh, Var, VarKind
from ..ir.mesh import BATCH_AXIS
from ..ir.op import NO_VARIABLE, Slots
from ..ops import Dims, Factors

FactorSharding = dict[int, str]  # for each factor that is sharded, the mesh axis


def whole(var: Var) -> Mapping:
    return (None,) * len(var.shape)


def mapping_problem(var: Var, mapping: Mapping, mesh: Mesh) -> str | None:
    """Why the variable cannot have this mapping."""
    sizes = mesh.sizes()
    if len(mapping) != len(var.shape):
        return f"it has the shape {list(var.shape)}, so its mapping needs {len(var.shape)} entries, not {len(mapping)}"
    for dim, (axis, size) in enumerate(zip(mapping, var.shape)):
        if axis is None:
            continue
        if axis not in sizes:
            return f"the mesh {mesh} has no axis {axis}"
        if mapping.count(axis) > 1:
            return f"it uses the axis {axis} twice"
        if var.kind != VarKind.DENSE:
            return "it is not a dense tensor"
        if axis == BATCH_AXIS and not var.persistable:
            continue  # the size in the file is already one replica's
        if size < 0:
            return f"the size of its dimension {dim} is not in the file, so {axis}={sizes[axis]} may not divide it"
        if size % sizes[axis]:
            return f"{axis}={sizes[axis]} does not divide its dimension {dim}, of size {size}"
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
    return tuple(sorted(axis for factor, axis in sharding.items() if factor not in dims))


def agreed_sharding(
    votes: Iterable[tuple[Dims, Mapping]], factors: Factors | None, allows: Callable[[int, str], bool] | None = None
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
    for dims, mapping in votes:
        for factor, axis in zip(dims, mapping):
            if factor is None or axis is None or factor in sharding:
                continue
            rivals = sharding if factors.summed else together[factor]
            if all(sharding.get(rival) != axis for rival in rivals if rival is not None) and (
                not allows or allows(factor, axis)
            ):
                sharding[factor] = axis
    return sharding
