"""The parts from which the families build their rows."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from ..ir import Shape
from ..ir.variable import elements
from .row import Dims, Effect, Factors, Operands, Precision, Row, UnsureError
from .sizes import own_dims, position
from .traits import Trait

Shapes = dict[str, list[Shape]]
FactorRule = Callable[[Operands], Factors | None]
ShapeRule = Callable[[Operands], Shapes]

# What a rule raises on an op with missing slots, undeclared variables or attributes of another type.
UNCOVERED = (UnsureError, LookupError, TypeError, AttributeError, ArithmeticError)

FOLLOW, FULL, HALF = Precision.FOLLOW, Precision.FULL, Precision.HALF
REARRANGING = frozenset({Trait.REARRANGES, Trait.LINEAR})
_NAME_LISTS = {"full_slots": frozenset, "constants": tuple, "shape_only": frozenset, "grad_shape_only": frozenset}


def pure(
    factors: FactorRule | None = None, shapes: ShapeRule | None = None, precision: Precision = FULL, **fields: Any
) -> Row:
    """A row, by default of an op with no effects. Lists of names are given with spaces between them."""
    fields.setdefault("effect", Effect.PURE)
    for name, collection in _NAME_LISTS.items():
        fields[name] = collection(fields.get(name, "").split())
    return Row(factors=factors, shapes=shapes, precision=precision, **fields)


def relate(o: Operands, *, summed: Iterable[str] = (), uneven: Iterable[int] = (), **slots: Dims) -> Factors:
    """Factors in which all arguments of a slot are alike. Slots that the op lacks are dropped."""
    entries = {slot: (dims,) * len(o.names(slot)) for slot, dims in slots.items() if o.has(slot)}
    return Factors(entries, frozenset(summed), frozenset(uneven))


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


def given_sizes(o: Operands, name: str, *slots: str) -> tuple[int | None, ...]:
    """The sizes in an attribute or in the tensors that override it. Gives up unless one of them is known."""
    sizes = o.given(name, *slots)
    if sizes and sizes.count(None) == len(sizes):
        raise UnsureError(name)
    return sizes


def along(attr: str = "axis", default: int = -1) -> Callable[[Operands, int], tuple[int]]:
    """For `alike`: the dimension that an attribute names stays whole."""
    return lambda o, rank: (position(o.static(attr, default), rank),)


def no_flops(o: Operands, batch: int) -> int:
    return 0


def per_element(count: int, shape: Callable[[Operands], Shape]) -> Callable[[Operands, int], int]:
    """The flops of an op that does `count` operations for each element of a tensor of this shape."""
    return lambda o, batch: count * elements(shape(o), batch)


moving = partial(pure, flops=no_flops)  # an op that does no arithmetic
