"""What one row of the op table says."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ..ir import FLOATS, AttrKind, DType, Op, Shape, Var
from ..ir.attrs import VAR_KINDS
from .traits import Trait

GRAD = "@GRAD"  # ends the name of a slot that holds the gradient of another
MOST_NUMBERS = 32  # in a tensor whose elements are followed

Dims = tuple[int | None, ...]  # a factor for each dimension; None where the dimension must stay whole
Number = int | float
Numbers = tuple[Number | None, ...]  # the elements of a small tensor; None where only a run gives one


class Precision(Enum):
    HALF = "white"  # worth running in half precision
    FOLLOW = "gray"  # safe in half precision when its inputs already are
    FULL = "black"  # needs fp32 for range or accuracy, or has no half kernel
    ANY = "any"  # takes any dtype, and its outputs' dtypes do not depend on it


class Effect(Enum):
    PURE = "pure"  # the same inputs give the same outputs
    RANDOM = "random"
    STATEFUL = "stateful"  # must run exactly as often as the file says


class Slot(NamedTuple):
    name: str
    required: bool
    is_list: bool


class GpuKernels(NamedTuple):
    """The float dtypes that an op and its gradient op take on a GPU."""

    dtypes: frozenset[DType] = FLOATS
    cudnn_only: frozenset[DType] = frozenset()  # those of them that need use_cudnn


class UnsureError(Exception):
    """A rule met a form of its op that it does not cover."""


class Operands:
    """An op's slots under their forward names, so that one rule serves an op and its gradient.

    For a gradient op, `X` is the slot `X` where it has one, and otherwise `X@GRAD`, which has the same shape.
    """

    def __init__(self, op: Op, variables: Mapping[str, Var], known: Mapping[str, Numbers] | None = None) -> None:
        self.op = op
        self._variables = variables
        self.known = known  # the elements of small tensors, if the caller follows them

    def attr(self, name: str, default: Any = None) -> Any:
        return self.op.attr(name, default)

    def static(self, name: str, default: Any = None) -> Any:
        """An attribute whose value is in the file, not in a tensor. Without a default it must be present."""
        value = self.attr(name, default)
        found = self.op.attrs.get(name)
        if value is None or (found is not None and found.kind in VAR_KINDS):
            raise UnsureError(name)
        return value

    def given(self, name: str, *slots: str, default: Any = None) -> tuple[int | None, ...]:
        """The integers in the first of the slots that the op has, or else in the attribute that they override."""
        for slot in slots:
            if self.has(slot):
                return tuple(None if number is None else int(number) for number in self.numbers(slot))
        found = self.op.attrs.get(name)
        if found is not None and found.kind in VAR_KINDS:
            names = found.value if found.kind == AttrKind.VARS else (found.value,)
            return tuple(None if n is None else int(n) for each in names for n in self.numbers_of(each))
        value = self.static(name, default)
        return value if isinstance(value, tuple) else (value,)

    def numbers(self, slot: str) -> Numbers:
        """The elements of all the slot's arguments."""
        return tuple(number for name in self.names(slot) for number in self.numbers_of(name))

    def numbers_of(self, name: str) -> Numbers:
        if self.known is not None and name in self.known:
            return self.known[name]
        var = self._variables[name]
        if min(var.shape, default=0) < 0 or var.elements() > MOST_NUMBERS:
            raise UnsureError(name)
        return (None,) * var.elements()

    def without(self, *slots: str) -> None:
        """Gives up on an op that has any of these slots."""
        if any(self.has(slot) for slot in slots):
            raise UnsureError(slots)

    def names(self, slot: str) -> tuple[str, ...]:
        inputs, outputs = self.op.inputs, self.op.outputs
        return inputs.get(slot) or outputs.get(slot) or inputs.get(slot + GRAD) or outputs.get(slot + GRAD) or ()

    def has(self, slot: str) -> bool:
        return bool(self.names(slot))

    def variables(self, slot: str) -> list[Var]:
        return [self._variables[name] for name in self.names(slot)]

    def shapes(self, slot: str) -> list[Shape]:
        return [var.shape for var in self.variables(slot)]

    def shape(self, slot: str) -> Shape:
        return self._variables[self.names(slot)[0]].shape


class Fusion(NamedTuple):
    """One factor's dimension is made of sections, and another's is a single one of them."""

    fused: int
    part: int
    spans: frozenset[tuple[Fraction, Fraction]]  # the sections that the op takes or makes, from 0 to 1

    def fits(self, sections: Sequence[int]) -> bool:
        return self.spans <= spans_of(sections)


def spans_of(sizes: Sequence[int]) -> frozenset[tuple[Fraction, Fraction]]:
    return frozenset(pairwise(Fraction(edge, sum(sizes)) for edge in accumulate(sizes, initial=0)))


@dataclass(frozen=True)
class Factors:
    """How an op's dimensions relate, as in an einsum.

    Cut every dimension that carries one factor into n equal contiguous shards, and run the op on the i-th shards:
    an output that carries the factor is then the i-th shard of the whole result. An output that lacks it is a
    partial sum of the whole result if its slot is in `summed`, and the whole result otherwise.
    A slot that is not listed is whole. A dimension of size 1 that broadcasts carries no factor.
    """

    slots: Mapping[str, tuple[Dims, ...]]  # one entry for each argument of the slot
    summed: frozenset[str] = frozenset()
    uneven: frozenset[int] = frozenset()  # factors whose dimensions need not be of one size, as in a reshape
    fusion: Fusion | None = None  # only `fused.py` gives one


@dataclass(frozen=True)
class Row:
    """The defaults describe an op about which nothing is known."""

    inputs: tuple[Slot, ...] = ()  # `slots.py` lists these two
    outputs: tuple[Slot, ...] = ()
    factors: Callable[[Operands], Factors | None] | None = None  # None: every operand must be whole
    # The attributes that spell out sizes, given operands whose shapes are those of one shard.
    local_attrs: Callable[[Operands], dict[str, Any]] | None = None
    size_list: str | None = None  # the slot whose scalars, if it has any, override the attribute `shape`
    # Output shapes by slot, from the inputs and attributes alone. Raises ValueError where the inputs do not fit.
    shapes: Callable[[Operands], dict[str, list[Shape]]] | None = None
    bounds: Callable[[Operands], dict[str, list[Shape]]] | None = None  # the largest shapes, from `bounds.py`
    numbers: Callable[[Operands], Numbers] | None = None  # its results, for small tensors, from `numbers.py`
    rising: frozenset[str] = frozenset()  # the slots that pass an upper bound on, from `numbers.py`
    precision: Precision = Precision.FULL
    gpu: GpuKernels = field(default_factory=GpuKernels)  # `gpu.py` lists the ops that lack a kernel
    full_slots: frozenset[str] = frozenset()  # stay fp32, with their gradients, when the op runs in half
    constants: tuple[str, ...] = ()  # attributes whose values enter the arithmetic, and so must fit its dtype
    effect: Effect = Effect.STATEFUL
    draws: bool = False  # stateful, and random as well
    # Running statistics, input slot to output slot. But for moving them, the op is pure.
    statistics: Mapping[str, str] = field(default_factory=dict)
    shape_only: frozenset[str] = frozenset()  # inputs of the op whose values it does not read
    grad_shape_only: frozenset[str] = frozenset()  # the same for its gradient op
    flops: Callable[[Operands, int], int] | None = None  # given the batch size that stands for each -1
    updates_parameter: bool = False  # an optimizer: it has the slots Param, Grad and ParamOut
    collective: bool = False
    traits: Collection[Trait] = ()  # of the op, and not of its gradient op
    row_sharded_as: str | None = None  # the op type that does its work on a shard of a table's rows
    adds_up: bool = False  # Out is the plain sum of the arguments of X, so it commutes with a sum over ranks
    reduces: bool = False  # Out lacks the dimensions of X along which it works

    @property
    def is_random(self) -> bool:
        return self.effect is Effect.RANDOM or self.draws
