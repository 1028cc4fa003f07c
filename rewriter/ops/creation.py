"""Ops that make tensors from attributes, from shapes or at random."""

from functools import partial
from typing import Any

from meshpass.ir import Shape
from meshpass.ops.row import Effect, Factors, Operands, Precision
from meshpass.ops.rules import Shapes, alike, like, no_flops, own_dims, pure, relate, replaced


def _given_shape(o: Operands) -> Shape:
    o.without("ShapeTensor", "ShapeTensorList")
    return tuple(o.static("shape"))


def _given_shapes(o: Operands) -> Shapes:
    return {"Out": [_given_shape(o)]}


def _uniform(o: Operands) -> Factors:
    """Every part of a tensor with one value is such a tensor."""
    return relate(o, Out=own_dims(_given_shape(o)))


def _local_shape(o: Operands) -> dict[str, Any]:
    return {"shape": o.shape("Out")} if len(_given_shape(o)) == len(o.shape("Out")) else {}


def _batch_like(o: Operands) -> Factors:
    source, target = o.static("input_dim_idx", 0), o.static("output_dim_idx", 0)
    return relate(
        o,
        Input=tuple(0 if i == source else None for i in range(len(o.shape("Input")))),
        Out=tuple(0 if i == target else None for i in range(len(_given_shape(o)))),
    )


def _batch_like_shapes(o: Operands) -> Shapes:
    batch = o.shape("Input")[o.static("input_dim_idx", 0)]
    return {"Out": [replaced(_given_shape(o), o.static("output_dim_idx", 0), batch)]}


def _mask_shapes(o: Operands) -> Shapes:
    return {"Y": [(*o.shape("X"), -1 if o.has("MaxLenTensor") else o.static("maxlen", -1))]}


_making = partial(pure, flops=no_flops)
_drawing = partial(pure, effect=Effect.RANDOM)

ROWS = {
    "fill_constant": _making(_uniform, _given_shapes, local_attrs=_local_shape, constants="value"),
    "empty": _making(_uniform, _given_shapes, local_attrs=_local_shape),
    "fill_any_like": _making(alike("X Out"), like("X"), constants="value"),
    "fill_zeros_like": _making(alike("X Out"), like("X")),
    "fill_constant_batch_size_like": _making(_batch_like, _batch_like_shapes, constants="value", shape_only="Input"),
    "assign_value": _making(shapes=_given_shapes),
    "eye linspace range": _making(),
    "sequence_mask": _making(shapes=_mask_shapes),
    "shape": _making(shapes=lambda o: {"Out": [(len(o.shape("Input")),)]}, precision=Precision.ANY),
    "size": _making(shapes=lambda o: {"Out": [()]}, precision=Precision.ANY, shape_only="Input"),
    # A smaller draw is no slice of a larger one, so these have no factors.
    "gaussian_random randint truncated_gaussian_random uniform_random": _drawing(
        shapes=_given_shapes, local_attrs=_local_shape
    ),
    "bernoulli dropout_nd exponential gumbel_softmax poisson": _drawing(shapes=like("X")),
    "multinomial randperm": _drawing(),
    "seed": _drawing(shapes=lambda o: {"Out": [(1,)]}),
}
