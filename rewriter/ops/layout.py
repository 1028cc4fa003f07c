"""Ops that move, join, part, repeat or pad elements."""

from collections.abc import Collection
from functools import partial
from typing import Any

from ..ir import Shape
from .reshapes import source_shape
from .row import Factors, Operands, UnsureError
from .rules import FOLLOW, REARRANGING, Shapes, alike, given_sizes, like, moving, relate
from .sizes import (
    broadcast,
    or_open,
    own_dims,
    position,
    positions,
    product,
    replaced,
    same_shape,
    same_size,
    trailing_dims,
)
from .traits import Trait

_REPEAT_TENSORS = "RepeatTimes", "repeat_times_tensor", "ExpandTimes", "expand_times_tensor"


def _order(o: Operands) -> list[int]:
    rank = len(source_shape(o))
    order = positions(o.static("axis"), rank)
    if sorted(order) != list(range(rank)):
        raise ValueError(f"{order} is no order of {rank} dimensions")
    return order


def _transpose(o: Operands) -> Factors:
    dims = own_dims(source_shape(o))
    return relate(o, X=dims, XShape=(None, *dims), Out=tuple(_order(o)))


def _transpose_shapes(o: Operands) -> Shapes:
    x = source_shape(o)
    return {"Out": [tuple(x[i] for i in _order(o))], "XShape": [(0, *x)]}


def _seam(o: Operands, rank: int) -> tuple[int]:
    """The dimension along which tensors are joined or parted."""
    o.without("AxisTensor")
    return (position(o.static("axis", 0), rank),)


def _concat_shapes(o: Operands) -> Shapes:
    shapes = o.shapes("X")
    (axis,) = _seam(o, len(shapes[0]))
    sizes = [shape[axis] for shape in shapes]
    rest = same_shape([replaced(shape, axis, -1) for shape in shapes])
    return {"Out": [replaced(rest, axis, -1 if min(sizes) < 0 else sum(sizes))]}


def _split_shapes(o: Operands) -> Shapes:
    x = o.shape("X")
    (axis,) = _seam(o, len(x))
    count = o.static("num", 0)
    sections = [x[axis] // count] * count if count else given_sizes(o, "sections", "SectionsTensorList")
    sizes = list(or_open(sections))
    if x[axis] >= 0 and sizes.count(-1) <= 1:
        sizes = [x[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
        same_size(x[axis], sum(sizes))
    return {"Out": [replaced(x, axis, size) for size in sizes]}


def _local_sections(o: Operands) -> dict[str, Any]:
    o.without("SectionsTensorList")
    (axis,) = _seam(o, len(o.shape("X")))
    each = zip(o.static("sections", ()), o.shapes("Out"))
    sections = tuple(given if min(given, shape[axis]) < 0 else shape[axis] for given, shape in each)
    return {"sections": sections} if sections else {}


def _stack(o: Operands) -> Factors:
    dims = own_dims(o.shape("X"))
    (axis,) = _seam(o, len(dims) + 1)
    return relate(o, X=dims, Y=(*dims[:axis], None, *dims[axis:]))


def _stack_shapes(o: Operands) -> Shapes:
    shapes = o.shapes("X")
    x = same_shape(shapes)
    (axis,) = _seam(o, len(x) + 1)
    return {"Y": [(*x[:axis], len(shapes), *x[axis:])]}


def _unstack(o: Operands) -> Factors:
    x = o.shape("X")
    dims = own_dims(x, _seam(o, len(x)))
    kept = tuple(factor for factor in dims if factor is not None)
    return relate(o, X=dims, Y=kept, Out=kept)


def _unstack_shapes(o: Operands) -> Shapes:
    x = o.shape("X")
    (axis,) = _seam(o, len(x))
    return {slot: [replaced(x, axis)] * len(o.names(slot)) for slot in ("Y", "Out")}


def _expanded(o: Operands) -> Shape:
    o.without("Shape", "expand_shapes_tensor")
    x, target = o.shape("X"), o.static("shape")
    if len(target) < len(x):
        raise ValueError(f"{list(x)} cannot be expanded to {list(target)}")
    if len(target) > len(x) and -1 in x + target:
        raise UnsureError("Paddle declares unknown sizes at the wrong positions")
    return broadcast(x, tuple(1 if size == -1 else size for size in target))


def _expand_shapes(o: Operands) -> Shapes:
    x, target = o.shape("X"), given_sizes(o, "shape", "Shape", "expand_shapes_tensor")
    if len(target) < len(x) or o.known is None:  # `_expanded` keeps to what Paddle declares rightly
        return {"Out": [_expanded(o)]}
    return {"Out": [broadcast(x, or_open(1 if size == -1 else size for size in target))]}


def _expand_as_shapes(o: Operands) -> Shapes:
    return {"Out": [o.shape("Y") if o.has("Y") else o.static("target_shape")]}


def _expand(o: Operands) -> Factors | None:
    if o.has("expand_shapes_tensor"):  # only the sizes that are known can be given anew for a shard
        dims = tuple(dim if size > 0 else None for dim, size in enumerate(o.shape("Out")))
        return relate(o, X=dims[len(dims) - len(o.shape("X")) :], Out=dims)
    out = _expanded(o)
    if out != o.shape("Out"):  # `shape` is made local from the declared sizes
        return None
    return relate(o, X=trailing_dims(o.shape("X"), len(out)), Out=own_dims(out))


def _expand_as(o: Operands) -> Factors | None:
    out = o.static("target_shape")
    if -1 in out:  # the gradient op has no Y to tell it the sizes
        return None
    return relate(o, X=trailing_dims(o.shape("X"), len(out)), Y=own_dims(out), Out=own_dims(out))


def _local_target(attr: str, o: Operands) -> dict[str, Any]:
    entries = zip(o.static(attr), o.shape("Out"), strict=True)
    return {attr: tuple(entry if min(entry, size) < 0 else size for entry, size in entries)}


def _repeats(o: Operands) -> Shape:
    """How often each dimension of Out repeats X."""
    o.without(*_REPEAT_TENSORS)
    repeats: Shape = o.static("repeat_times", ()) or o.static("expand_times")
    return (1,) * (len(o.shape("X")) - len(repeats)) + repeats


def _tile(o: Operands) -> Factors:
    out = tuple(i if times == 1 else None for i, times in enumerate(_repeats(o)))
    return relate(o, X=out[len(out) - len(o.shape("X")) :], Out=out)


def _tile_shapes(o: Operands) -> Shapes:
    name = "expand_times" if o.attr("expand_times") else "repeat_times"
    x, repeats = o.shape("X"), or_open(given_sizes(o, name, *_REPEAT_TENSORS))
    padded = [(1,) * (max(len(x), len(repeats)) - len(sizes)) + sizes for sizes in (x, repeats)]
    return {"Out": [tuple(map(product, zip(*padded)))]}


def _padded(o: Operands, rank: int) -> list[int]:
    paddings = o.static("paddings")
    return [i for i in range(rank) if paddings[2 * i] or paddings[2 * i + 1]]


def _pad_shapes(o: Operands) -> Shapes:
    paddings = o.static("paddings")
    each = zip(o.shape("X"), paddings[::2], paddings[1::2], strict=True)
    return {"Out": [tuple(-1 if size < 0 else before + size + after for size, before, after in each)]}


def _moved(o: Operands, rank: int) -> Collection[int]:
    axes = positions(o.static("axis", ()), rank)
    if not axes:  # the op works on the flattened tensor
        raise UnsureError("axis")
    return axes


_copying = partial(moving, grad_shape_only="X")  # its gradient op needs only the shape of X

ROWS = {
    "transpose2": moving(_transpose, _transpose_shapes, FOLLOW, traits=REARRANGING),
    "transpose": moving(_transpose, _transpose_shapes, traits=REARRANGING),
    "concat": _copying(
        alike("X Out", _seam), _concat_shapes, FOLLOW, traits={*REARRANGING, Trait.SPLICES, Trait.JOINS}
    ),
    "split": moving(
        alike("X Out", _seam), _split_shapes, FOLLOW, local_attrs=_local_sections, traits={*REARRANGING, Trait.SPLICES}
    ),
    "stack": _copying(_stack, _stack_shapes, FOLLOW, traits={*REARRANGING, Trait.JOINS}),
    "unbind unstack": moving(_unstack, _unstack_shapes, FOLLOW),
    "expand_v2": _copying(
        _expand, _expand_shapes, FOLLOW, local_attrs=partial(_local_target, "shape"), size_list="expand_shapes_tensor"
    ),
    "expand_as_v2": _copying(_expand_as, _expand_as_shapes, local_attrs=partial(_local_target, "target_shape")),
    "tile": _copying(_tile, _tile_shapes, FOLLOW),
    "expand": _copying(_tile, _tile_shapes),
    "pad": moving(alike("X Out", _padded), _pad_shapes, FOLLOW, constants="pad_value"),
    "flip": moving(alike("X Out", _moved), like("X"), FOLLOW),
    "roll": _copying(alike("X Out", _moved), like("X"), FOLLOW),
    "tril_triu": moving(alike("X Out", lambda o, rank: (rank - 2, rank - 1)), like("X"), FOLLOW),
}
