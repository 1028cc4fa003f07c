"""Ops that reduce some dimensions. Only a sum can be taken shard by shard."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from .row import Factors, Operands, Row
from .rules import Shapes, alike, along, like, pure, relate
from .sizes import own_dims, positions, product
from .traits import Trait

T = TypeVar("T")
Axes = Callable[[Operands, int], Collection[int]]


def _axes(attr: str, default: Any, everything: str) -> Axes:
    """The axes in `attr`; all of them where it is empty or the flag `everything` is set."""

    def rule(o: Operands, rank: int) -> Collection[int]:
        o.without("AxisTensor", "AxisTensorList")
        given = () if o.static(everything, False) else o.static(attr, default)
        return positions(given if isinstance(given, tuple) else (given,), rank) or range(rank)

    return rule


def _reduced(o: Operands, items: Sequence[T], axes: Collection[int], one: T) -> tuple[T, ...]:
    keep = any(o.static(name, False) for name in ("keep_dim", "keepdim", "keepdims"))
    return tuple(one if i in axes else item for i, item in enumerate(items) if keep or i not in axes)


def _reduction(axes: Axes, *traits: Trait, grad_shape_only: str = "") -> Row:
    is_sum = Trait.SUMS_ELEMENTS in traits

    def factors(o: Operands) -> Factors:
        x = o.shape("X")
        reduced = axes(o, len(x))
        dims = own_dims(x, whole=() if is_sum else reduced)
        return relate(o, X=dims, Out=_reduced(o, dims, reduced, None), summed=["Out"] if is_sum else [])

    def shapes(o: Operands) -> Shapes:
        x = o.shape("X")
        return {"Out": [_reduced(o, x, axes(o, len(x)), 1)]}

    return pure(factors, shapes, grad_shape_only=grad_shape_only, reduces=True, traits=traits)


def _squared_norm(o: Operands) -> Factors:
    return relate(o, X=own_dims(o.shape("X")), Out=(None,) * len(o.shape("Out")), summed=["Out"])


def _cumsum_shapes(o: Operands) -> Shapes:
    x = o.shape("X")
    return {"Out": [(product(x),) if o.static("flatten", False) else x]}


_DIM = _axes("dim", (0,), "reduce_all")
_AXIS = _axes("axis", -1, "flatten")

ROWS = {
    "reduce_sum": _reduction(_DIM, Trait.LINEAR, Trait.SUMS_ELEMENTS, grad_shape_only="X"),
    "reduce_mean": _reduction(_DIM, Trait.LINEAR, Trait.AVERAGES, grad_shape_only="X"),
    "frobenius_norm reduce_all reduce_amax reduce_amin reduce_any reduce_max reduce_min reduce_prod": _reduction(_DIM),
    "mean": _reduction(lambda o, rank: range(rank), Trait.LINEAR, Trait.AVERAGES, grad_shape_only="X"),
    "logsumexp": _reduction(_axes("axis", (0,), "reduce_all")),
    "p_norm": _reduction(_axes("axis", -1, "asvector")),
    "arg_max arg_min": _reduction(_AXIS),
    "squared_l2_norm": pure(_squared_norm, lambda o: {"Out": [(1,)]}),
    "cumsum": pure(alike("X Out", _AXIS), _cumsum_shapes),
    "cumprod": pure(alike("X Out", along("dim")), like("X")),
    "dist": pure(shapes=lambda o: {"Out": [()]}),
}
