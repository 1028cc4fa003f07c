"""Ops that make tensors from attributes, from shapes or at random."""

from functools import partial
from typing import Any

from ..ir import Shape
from .row import Effect, Factors, Operands, Precision
from .rules import Shapes, alike, like, moving, pure, relate
from .sizes import own_dims, replaced
from .traits import Trait


def _given_shape(o: Operands) -> Shape:
    o.without("ShapeTensor", "ShapeTensorList")
    return tuple(o.static("shape"))


def _given_shapes(o: Operands) -> Shapes:
    return {"Out": [_given_shape(o)]}


def _uniform(o: Operands) -> Factors:
    """Every shard of a tensor with one value is such a tensor."""
    return relate(o, Out=own_dims(_given_shape(o)))


def _local_shape(o: Operands) -> dict[str, Any]:
    return {"shape": o.shape("Out")} if len(_given_shape(o)) == len(o.shape("Out")) else {}


def _batch_like(o: Operands) -> Factors:
    source, target = o.static("input_dim_idx", 0), o.static("output_dim_idx", 0)
    given = tuple(0 if i == source else None for i in range(len(o.shape("Input"))))
    return relate(o, Input=given, Out=tuple(0 if i == target else None for i in range(len(_given_shape(o)))))


def _batch_like_shapes(o: Operands) -> Shapes:
    batch = o.shape("Input")[o.static("input_dim_idx", 0)]
    return {"Out": [replaced(_given_shape(o), o.static("output_dim_idx", 0), batch)]}


def _mask_shapes(o: Operands) -> Shapes:
    return {"Y": [(*o.shape("X"), -1 if o.has("MaxLenTensor") else o.static("maxlen", -1))]}


_constant = partial(moving, traits={Trait.CONSTANT})
_drawing = partial(pure, effect=Effect.RANDOM)

ROWS = {
    "fill_constant": moving(
        _uniform, _given_shapes, local_attrs=_local_shape, constants="value", traits={Trait.CONSTANT, Trait.FILLS}
    ),
    "empty": moving(_uniform, _given_shapes, local_attrs=_local_shape),
    "fill_any_like": _constant(alike("X Out"), like("X"), constants="value"),
    "fill_zeros_like": _constant(alike("X Out"), like("X")),
    "fill_constant_batch_size_like": _constant(_batch_like, _batch_like_shapes, constants="value", shape_only="Input"),
    "assign_value": _constant(shapes=_given_shapes, constants="fp32_values values"),
    "eye": moving(),
    "linspace range": moving(traits={Trait.COUNTS}),
    "sequence_mask": moving(shapes=_mask_shapes),
    "shape": moving(shapes=lambda o: {"Out": [(len(o.shape("Input")),)]}, precision=Precision.ANY),
    "size": moving(shapes=lambda o: {"Out": [()]}, precision=Precision.ANY, shape_only="Input"),
    # A smaller draw is no slice of a larger one, so these have no factors.
    "gaussian_random randint truncated_gaussian_random uniform_random": _drawing(
        shapes=_given_shapes, local_attrs=_local_shape
    ),
    "bernoulli dropout_nd exponential gumbel_softmax poisson": _drawing(shapes=like("X")),
    "multinomial randperm": _drawing(),
    "seed": _drawing(shapes=lambda o: {"Out": [(1,)]}, traits={Trait.DRAWS_SEED}),
}
