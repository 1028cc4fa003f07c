"""Ops that keep the elements in their order and change only the shape."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..ir import Shape
from .row import Factors, Operands, Precision, Row, UnsureError
from .rules import FOLLOW, FULL, REARRANGING, Shapes, given_sizes, moving, relate
from .sizes import leading, or_open, position, positions, product, same_size
from .traits import Trait

# A size, or the name of one that is known only at run time: a dimension of X, or what the -1 in `shape` comes to.
_Size = int | str
# For each dimension of Out, the dimensions of X that it merges.
Grouping = Callable[[Operands, Shape], list[Sequence[int]]]
_REST = "rest"


def source_shape(o: Operands) -> Shape:
    """The shape of X, which a gradient op learns from XShape."""
    return o.shape("XShape")[1:] if o.op.inputs.get("XShape") else o.shape("X")


def _volume(sizes: Sequence[_Size]) -> tuple[int, frozenset[str]]:
    """The product, as its known part and the names of the unknown ones."""
    known = math.prod(size for size in sizes if isinstance(size, int))
    return known, frozenset(size for size in sizes if isinstance(size, str))


def _sizes(o: Operands, target: Shape) -> tuple[list[_Size], list[_Size]]:
    """The sizes of X and of Out."""
    x: list[_Size] = [size if size >= 0 else f"x{i}" for i, size in enumerate(source_shape(o))]
    # A gradient op lacks the tensors that gave the shape, but they leave these traces.
    if target.count(-1) > 1 or min(target, default=0) < -1 or (not target and _volume(x) != _volume([])):
        raise UnsureError("shape")
    out: list[_Size] = [x[i] if size == 0 else size for i, size in enumerate(target) if size >= 0]
    (total, unknown), (taken, copied) = _volume(x), _volume(out)
    if -1 in target:
        out.insert(target.index(-1), total // taken if unknown == copied else _REST)
    if unknown == copied:
        same_size(total, _volume(out)[0])
    return x, out


def _reshape(o: Operands) -> Factors | None:
    """Two dimensions share a factor when as many elements lie outside them, or inside them."""
    o.without("Shape", "ShapeTensor")
    x, out = _sizes(o, o.static("shape"))
    x_dims: list[int | None] = [None] * len(x)
    out_dims: list[int | None] = [None] * len(out)
    uneven = []
    for i in range(len(x)):
        for j in range(len(out)):
            if x[i] == 1 or out[j] == 1 or x_dims[i] is not None or out_dims[j] is not None:
                continue
            if _volume(x[:i]) == _volume(out[:j]) or _volume(x[i:]) == _volume(out[j:]):
                x_dims[i] = out_dims[j] = i
                if x[i] != out[j] and _volume(x[i + 1 :]) != _volume(out[j + 1 :]):
                    uneven.append(i)
    # A 0 in `shape` goes on copying an unknown size from X, so the two have to be cut alike.
    if any(isinstance(size, str) and size != _REST and out_dims[j] != x_dims[j] for j, size in enumerate(out)):
        return None
    return relate(o, X=tuple(x_dims), XShape=(None, *x_dims), Out=tuple(out_dims), uneven=uneven)


def _reshape_by_attribute_or_tensors(o: Operands) -> Factors | None:
    try:
        return _reshape(o) or _trailing_factors(o)
    except (UnsureError, ValueError):
        return _trailing_factors(o)


def _trailing_factors(o: Operands) -> Factors | None:
    """Whatever tensors make of the leading sizes, two dimensions are sharded alike if as many elements lie within."""
    o.without("Shape")
    x, out, target = o.shape("X"), o.shape("Out"), o.static("shape")
    if len(target) != len(out) or ("X" in o.op.inputs and len(o.names("ShapeTensor")) != len(out)):
        return None
    copied = [i for i, entry in enumerate(target) if entry == 0]  # a 0 would copy the size of a shard
    within = {math.prod(x[i:]): i for i in range(len(x)) if min(x[i:]) > 0 and x[i] > 1 and i not in copied}
    out_dims = tuple(
        within.get(math.prod(out[j:])) if min(out[j:]) > 0 and out[j] > 1 and 0 not in target[j:] else None
        for j in range(len(out))
    )
    x_dims = tuple(i if i in out_dims else None for i in range(len(x)))
    return relate(o, X=x_dims, XShape=(None, *x_dims), Out=out_dims, uneven=within.values())


def _reshape_shapes(o: Operands) -> Shapes:
    x, given = source_shape(o), given_sizes(o, "shape", "ShapeTensor", "Shape")
    target = or_open(given)  # one size that is not known is what the others leave, as a -1 is
    if None in given and target.count(-1) > 1:
        out = tuple(size or x[i] for i, size in enumerate(target))
    else:
        out = tuple(size if isinstance(size, int) else -1 for size in _sizes(o, target)[1])
    return {"Out": [out], "XShape": [(0, *x)]}


def _local_shape(o: Operands) -> dict[str, Any]:
    o.without("Shape", "ShapeTensor")
    x = source_shape(o)
    shape = []
    for i, (entry, size) in enumerate(zip(o.static("shape"), o.shape("Out"), strict=True)):
        still_holds = entry == -1 or size < 0 or (entry == 0 and x[i] == size)
        shape.append(entry if still_holds else size)
    return {"shape": tuple(shape)}


def _flatten_range(o: Operands, x: Shape) -> list[Sequence[int]]:
    start, stop = positions((o.static("start_axis", 1), o.static("stop_axis", 1)), len(x))
    every = range(len(x))
    return [*([i] for i in every[:start]), every[start : stop + 1], *([i] for i in every[stop + 1 :])]


def _flatten_to_matrix(o: Operands, x: Shape) -> list[Sequence[int]]:
    axis = o.static("axis", 1)
    return [range(axis), range(axis, len(x))]


def _squeeze(o: Operands, x: Shape) -> list[Sequence[int]]:
    axes = positions(o.static("axes", ()), len(x))
    return [[i] for i, size in enumerate(x) if not (size in (1, -1) and i in axes) and (axes or size != 1)]


def squeezed_factors(o: Operands) -> Factors:
    return _regrouped(o, _squeeze)


def _squeeze_factors(o: Operands) -> Factors | None:
    """A dimension that is cut down to 1 must not be among those that the op looks at."""
    x = source_shape(o)
    axes = positions(o.static("axes", ()), len(x))
    return squeezed_factors(o) if axes and all(x[i] in (1, -1) for i in axes) else None


def _unsqueeze(o: Operands, x: Shape) -> list[Sequence[int]]:
    o.without("AxesTensor", "AxesTensorList")
    groups: list[Sequence[int]] = [[i] for i in range(len(x))]
    for axis in o.static("axes"):
        groups.insert(position(axis, len(groups) + 1), [])
    return groups


def _regrouped(o: Operands, grouping: Grouping) -> Factors:
    x = source_shape(o)
    groups = grouping(o, x)
    out = tuple(leading(x, group) for group in groups)
    x_dims = tuple(i if i in out else None for i in range(len(x)))
    uneven = [i for i, group in zip(out, groups) if i is not None and sum(x[j] != 1 for j in group) > 1]
    return relate(o, X=x_dims, XShape=(None, *x_dims), Out=out, uneven=uneven)


def _regrouping(grouping: Grouping, precision: Precision, factors: Callable[[Operands], Any] | None = None) -> Row:
    def shapes(o: Operands) -> Shapes:
        x = source_shape(o)
        return {"Out": [tuple(product([x[i] for i in group]) for group in grouping(o, x))], "XShape": [(0, *x)]}

    return moving(factors or (lambda o: _regrouped(o, grouping)), shapes, precision, traits=REARRANGING)


_reshaping = partial(moving, local_attrs=_local_shape, size_list="ShapeTensor", traits={*REARRANGING, Trait.RESHAPES})

ROWS = {
    "reshape2": _reshaping(_reshape_by_attribute_or_tensors, _reshape_shapes, FOLLOW),
    "reshape": _reshaping(_reshape, _reshape_shapes),
    "flatten_contiguous_range": _regrouping(_flatten_range, FOLLOW),
    "flatten2": _regrouping(_flatten_to_matrix, FULL),
    "squeeze2": _regrouping(_squeeze, FOLLOW, _squeeze_factors),
    "unsqueeze2": _regrouping(_unsqueeze, FOLLOW),
}
