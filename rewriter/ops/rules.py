"""The parts from which the families build their rows."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from meshpass.ir import Shape
from meshpass.ops.row import Dims, Effect, Factors, Operands, Precision, Row, UnsureError

Shapes = dict[str, list[Shape]]
FactorRule = Callable[[Operands], Factors | None]
ShapeRule = Callable[[Operands], Shapes]

# What a rule raises on an op with missing slots, undeclared variables or attributes of another type.
UNCOVERED = (UnsureError, LookupError, TypeError, AttributeError, ArithmeticError)

FOLLOW, FULL, HALF = Precision.FOLLOW, Precision.FULL, Precision.HALF


def pure(
    factors: FactorRule | None = None,
    shapes: ShapeRule | None = None,
    precision: Precision = FULL,
    *,
    effect: Effect = Effect.PURE,
    full_slots: str = "",
    constants: str = "",
    shape_only: str = "",
    grad_shape_only: str = "",
    **fields: Any,
) -> Row:
    """A row, by default of an op with no effects. Lists of names are given with spaces between them."""
    return Row(
        factors=factors,
        shapes=shapes,
        precision=precision,
        effect=effect,
        full_slots=frozenset(full_slots.split()),
        constants=tuple(constants.split()),
        shape_only=frozenset(shape_only.split()),
        grad_shape_only=frozenset(grad_shape_only.split()),
        **fields,
    )


def relate(o: Operands, *, summed: Iterable[str] = (), uneven: Iterable[int] = (), **slots: Dims) -> Factors:
    """Factors in which all arguments of a slot are alike. Slots that the op lacks are dropped."""
    entries = {slot: (dims,) * len(o.names(slot)) for slot, dims in slots.items() if o.has(slot)}
    return Factors(entries, frozenset(summed), frozenset(uneven))


def own_dims(shape: Shape, whole: Collection[int] = ()) -> Dims:
    """Each dimension's position as its factor, but for those that stay whole."""
    return tuple(None if i in whole else i for i in range(len(shape)))


def alike(slots: str, whole: Callable[[Operands, int], Collection[int]] = lambda o, rank: ()) -> FactorRule:
    """The slots have the factors of the first. Given the rank, `whole` names the dimensions that have none."""
    names = slots.split()

    def rule(o: Operands) -> Factors:
        shape = o.shape(names[0])
        dims = own_dims(shape, whole(o, len(shape)))
        return relate(o, summed=(), uneven=(), **dict.fromkeys(names, dims))

    return rule


def pairwise(slots: str) -> FactorRule:
    """The i-th arguments of the slots share factors, which no other argument has."""
    names = slots.split()

    def rule(o: Operands) -> Factors:
        entries, used = [], 0
        for shape in o.shapes(names[0]):
            entries.append(tuple(range(used, used + len(shape))))
            used += len(shape)
        return Factors({slot: tuple(entries) for slot in names if o.has(slot)})

    return rule


def like(source: str, outputs: str = "Out") -> ShapeRule:
    """The outputs have the shapes of one input slot."""
    return lambda o: dict.fromkeys(outputs.split(), o.shapes(source))


def along(attr: str = "axis", default: int = -1) -> Callable[[Operands, int], tuple[int]]:
    """For `alike`: the dimension that an attribute names stays whole."""
    return lambda o, rank: (position(o.static(attr, default), rank),)


def position(axis: int, rank: int) -> int:
    """An axis counted from the front. A scalar accepts the axes of a vector."""
    count = max(rank, 1)
    if not -count <= axis < count:
        raise ValueError(f"axis {axis} is outside {rank} dimensions")
    return axis % count


def positions(axes: Iterable[int], rank: int) -> list[int]:
    return [position(axis, rank) for axis in axes]


def leading(shape: Shape, among: Iterable[int]) -> int | None:
    """The outermost of some dimensions that can be cut: where they are merged, only its parts stay contiguous."""
    return next((i for i in among if shape[i] != 1), None)


def product(sizes: Sequence[int]) -> int:
    return -1 if any(size < 0 for size in sizes) else math.prod(sizes)


def no_flops(o: Operands, batch: int) -> int:
    return 0


def same_size(first: int, second: int) -> int:
    if first >= 0 and second >= 0 and first != second:
        raise ValueError(f"sizes {first} and {second} must be equal")
    return max(first, second)


def same_shape(shapes: Sequence[Shape]) -> Shape:
    """The one shape that all have, with every size that any of them knows."""
    merged = shapes[0]
    for shape in shapes[1:]:
        if not shapes_agree(merged, shape):
            raise ValueError(f"shapes {list(merged)} and {list(shape)} must be equal")
        if len(shape) == len(merged):
            merged = tuple(map(max, merged, shape))
    return merged


def shapes_agree(first: Shape, second: Shape) -> bool:
    """Whether one tensor can have both shapes. Before 2.5, Paddle declared scalars with the shape [1]."""
    if len(first) != len(second):
        return {first, second} <= {(), (1,), (-1,)}
    return all(a == b or a < 0 or b < 0 for a, b in zip(first, second))


def broadcast(first: Shape, second: Shape) -> Shape:
    rank = max(len(first), len(second))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (first, second)]
    return tuple(b if a == 1 else a if b == 1 else same_size(a, b) for a, b in zip(*padded))


def trailing_dims(shape: Shape, rank: int) -> Dims:
    """The factors of an operand that broadcasts to `rank` dimensions."""
    return tuple(range(rank - len(shape), rank))


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
