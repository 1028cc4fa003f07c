"""Ops that make tensors from attributes, from shapes or at random."""

import math
from functools import partial
from typing import Any

from ..ir import Shape
from .row import Effect, Factors, Operands, Precision, UnsureError
from .rules import Shapes, alike, given_sizes, like, moving, pure, relate
from .sizes import or_open, own_dims, replaced
from .traits import Trait


def _given_shape(o: Operands) -> Shape:
    o.without("ShapeTensor", "ShapeTensorList")
    return tuple(o.static("shape"))


def _given_shapes(o: Operands) -> Shapes:
    return {"Out": [or_open(given_sizes(o, "shape", "ShapeTensor", "ShapeTensorList"))]}


def _range_shapes(o: Operands) -> Shapes:
    (start,), (end,), (step,) = map(o.numbers, ("Start", "End", "Step"))
    if start is None or end is None or step is None:
        raise UnsureError("End")
    return {"Out": [(max(math.ceil((end - start) / step), 0),)]}


def _eye_shapes(o: Operands) -> Shapes:
    (rows,), (columns,) = o.given("num_rows"), o.given("num_columns", default=-1)
    return {"Out": [or_open((rows, rows if columns == -1 else columns))]}


def _sample_shapes(o: Operands) -> Shapes:
    return {"Out": [o.shape("X")[:-1] + or_open(o.given("num_samples", default=1))]}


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
    return {"Y": [o.shape("X") + or_open(o.given("maxlen", "MaxLenTensor", default=-1))]}


_constant = partial(moving, traits={Trait.CONSTANT})
_measuring = partial(moving, precision=Precision.ANY, traits={Trait.MEASURES})
_drawing = partial(pure, effect=Effect.RANDOM)

ROWS = {
    "fill_constant": moving(
        _uniform, _given_shapes, local_attrs=_local_shape, constants="value", traits={Trait.CONSTANT, Trait.FILLS}
    ),
    "empty": moving(_uniform, _given_shapes, local_attrs=_local_shape, traits={Trait.ALLOCATES}),
    "fill_any_like": _constant(alike("X Out"), like("X"), constants="value"),
    "fill_zeros_like": _constant(alike("X Out"), like("X")),
    "fill_constant_batch_size_like": _constant(_batch_like, _batch_like_shapes, constants="value", shape_only="Input"),
    "assign_value": _constant(shapes=_given_shapes, constants="fp32_values values"),
    "eye": moving(shapes=_eye_shapes),
    "linspace": moving(shapes=lambda o: {"Out": [or_open(given_sizes(o, "num", "Num"))]}, traits={Trait.COUNTS}),
    "range": moving(shapes=_range_shapes, traits={Trait.COUNTS}),
    "sequence_mask": moving(shapes=_mask_shapes),
    "shape": _measuring(shapes=lambda o: {"Out": [(len(o.shape("Input")),)]}),
    "size": _measuring(shapes=lambda o: {"Out": [()]}, shape_only="Input"),
    # A smaller draw is no slice of a larger one, so these have no factors.
    "gaussian_random randint truncated_gaussian_random uniform_random": _drawing(
        shapes=_given_shapes, local_attrs=_local_shape
    ),
    "bernoulli dropout_nd exponential gumbel_softmax poisson": _drawing(shapes=like("X")),
    "multinomial": _drawing(shapes=_sample_shapes),
    "randperm": _drawing(shapes=lambda o: {"Out": [(o.static("n"),)]}),
    "seed": _drawing(shapes=lambda o: {"Out": [(1,)]}, traits={Trait.DRAWS_SEED}),
}
