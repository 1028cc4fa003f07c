"""How ops treat the samples of a batch, where their rows do not say.

A row's factors tell along which dimensions an op can be sharded. Some ops keep samples apart and still cannot be
sharded, because they draw random numbers or have sizes in their attributes.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from ..ir import Op, Var
from .factoring import derive, factors
from .norms import channel_axis
from .reshapes import squeezed_factors
from .row import Factors, Operands
from .rules import FactorRule, alike, along, relate
from .sizes import own_dims, position, positions, trailing_dims
from .table import by_type, forward_type, has, row
from .traits import Trait


class BatchUse(Enum):
    """Ops that work on the batch's size, or on the positions of its rows."""

    SHAPE = auto()
    ELEMENT_COUNT = auto()
    PRODUCT = auto()  # of its elements, as when a shape is multiplied out
    RANGE = auto()
    SELECTS_VALUES = auto()  # keeps the elements of X where Mask holds
    SELECTS_POSITIONS = auto()  # lists the positions where Condition holds
    PICKS_ALONG_AXIS = auto()  # takes the slices of X that Index names
    PICKS_BY_POSITION = auto()  # takes what the last dimension of Index points at
    FILLS_SHAPE = auto()  # makes a tensor of a given shape, from nothing or by broadcasting X
    TILES = auto()


_USES = by_type(
    {
        "shape": BatchUse.SHAPE,
        "size": BatchUse.ELEMENT_COUNT,
        "reduce_prod": BatchUse.PRODUCT,
        "range": BatchUse.RANGE,
        "masked_select": BatchUse.SELECTS_VALUES,
        "where_index": BatchUse.SELECTS_POSITIONS,
        "gather index_select": BatchUse.PICKS_ALONG_AXIS,
        "gather_nd": BatchUse.PICKS_BY_POSITION,
        "empty expand_v2 fill_constant gaussian_random randint uniform_random": BatchUse.FILLS_SHAPE,
        "expand tile": BatchUse.TILES,
    }
)
_MASK_SLOTS: dict[BatchUse | None, str] = {BatchUse.SELECTS_VALUES: "Mask", BatchUse.SELECTS_POSITIONS: "Condition"}


def batch_use(op: Op) -> BatchUse | None:
    return _USES.get(op.type)


def mask_slot(op: Op) -> str | None:
    """For an op that selects by a mask, and for its gradient op, the slot of that mask."""
    return _MASK_SLOTS.get(_USES.get(forward_type(op.type)))


def divisor_slot(op: Op) -> str | None:
    """For an op that divides by an input, be it a gradient op, the slot of that input."""
    if Trait.DIVIDES in row(op.type).traits:
        return "Y"
    return "Total_weight" if op.input("Total_weight") else None


class Average(NamedTuple):
    result: str
    divisor: str | None = None  # the variable by which it divides, unless that is the number of elements


def average_of(op: Op) -> Average | None:
    """For an op that averages: a mean, or a loss with a reduction of its own."""
    if has(op, Trait.AVERAGES):
        return Average(op.outputs["Out"][0])
    if op.type == "kldiv_loss" and op.attr("reduction", "mean") in ("mean", "batchmean"):
        return Average(op.outputs["Loss"][0])
    if op.type == "nll_loss" and op.attr("reduction", "mean") == "mean":
        return Average(op.outputs["Out"][0], op.output("Total_weight"))
    return None


def _set_value(o: Operands) -> Factors | None:
    shape = o.shape("Input")
    dims = own_dims(shape, positions(o.static("axes"), len(shape)))
    if o.static("none_axes", ()):
        return None
    dropped = positions(o.static("decrease_axes", ()), len(shape))
    kept = tuple(factor for dim, factor in enumerate(dims) if dim not in dropped)
    rank = len(o.shape("ValueTensor")) if o.has("ValueTensor") else 0
    return relate(o, Input=dims, Out=dims, ValueTensor=dims if rank == len(dims) else kept[len(kept) - rank :])


def _first_dimension(slots: str) -> FactorRule:
    def rule(o: Operands) -> Factors:
        present = filter(o.has, slots.split())
        return relate(o, summed=(), uneven=(), **{s: (0, *(None for _ in o.shape(s)[1:])) for s in present})

    return rule


def _recurrent(o: Operands) -> Factors:
    """Time comes first, and the batch second."""
    dims = (None, 0, None)
    return relate(o, Input=dims, PreState=dims, Out=dims, State=dims, SequenceLength=(0,))


def _masked_axes(o: Operands, rank: int) -> list[int]:
    """One mask serves all the positions along the other axes."""
    own = positions(o.static("axis", ()), rank) or range(rank)
    return [dim for dim in range(rank) if dim not in own]


def _broadcast(o: Operands) -> Factors:
    rank = len(o.shape("Out"))
    given = tuple(trailing_dims(shape, rank) for shape in o.shapes("X"))
    return Factors({"X": given, "Out": (tuple(range(rank)),) * len(given)})


def _expand_as(o: Operands) -> Factors:
    dims = own_dims(o.shape("Out"))
    return relate(o, X=trailing_dims(o.shape("X"), len(dims)), Y=dims, Out=dims)


def _lookup(o: Operands) -> Factors:
    return relate(o, Ids=own_dims(o.shape("Ids")), Out=(*own_dims(o.shape("Out")[:-1]), None))


def _gather(o: Operands) -> Factors:
    o.without("Axis")
    x, index = o.shape("X"), o.shape("Index")
    axis = position(o.static("axis", 0), len(x))
    dims, picks = own_dims(x, whole=(axis,)), (axis, None)[: len(index)]
    return relate(o, X=dims, Index=picks, Out=(*dims[:axis], *picks[:1], *dims[axis + 1 :]))


def _matmul(o: Operands) -> Factors | None:
    """Paddle ignores trans_y for a vector, and sets it where class weights meet soft labels."""
    x = o.shape("X")
    if len(o.shape("Y")) == 1 and len(x) > 1 and o.static("trans_y", False) and not o.static("trans_x", False):
        dims = tuple(range(len(x)))
        return relate(o, X=dims, Y=dims[-1:], Out=dims[:-1], summed=["Out"])
    rule = row("matmul_v2").factors
    return rule(o) if rule else None


def _sequence_mask(o: Operands) -> Factors | None:
    """Without a length of its own, the mask is as long as the batch's longest sequence."""
    dims = own_dims(o.shape("X"))
    return relate(o, X=dims, Y=(*dims, None)) if o.has("MaxLenTensor") or o.static("maxlen", -1) > 0 else None


_RULES: dict[str, FactorRule] = by_type(
    {
        "batch_norm": alike("X Y", lambda o, rank: (channel_axis(o),)),  # its statistics are a caveat of their own
        "affine_channel": _first_dimension("X Out"),
        "bernoulli exponential memcpy poisson share_data": alike("X Out"),
        "bilinear_tensor_product": _first_dimension("X Y Out"),
        "broadcast_tensors": _broadcast,
        "cross_entropy2": _first_dimension("X Label Y MatchX"),
        "deformable_conv deformable_conv_v1": _first_dimension("Input Offset Mask Output"),
        "dropout_nd": alike("X Out", _masked_axes),
        "expand_as_v2": _expand_as,
        "fold unfold": _first_dimension("X Y"),
        "gather": _gather,
        "grid_sampler": _first_dimension("X Grid Output"),
        "gumbel_softmax multinomial": alike("X Out", along()),
        "index_sample": _first_dimension("X Index Out"),
        "lookup_table lookup_table_v2": _lookup,
        "matmul_v2": _matmul,
        "print": alike("In Out"),
        "rnn": _recurrent,
        "sequence_mask": _sequence_mask,
        "set_value": _set_value,
        "squeeze2": squeezed_factors,
        "take_along_axis": alike("Input Index Result", along("Axis", 0)),
        "yolo_box": _first_dimension("X ImgSize Boxes Scores"),
    }
)


def sample_factors(op: Op, variables: Mapping[str, Var]) -> Factors | None:
    """As `factors`, for telling whether the op's results for one sample depend on the others."""
    rule = _RULES.get(op.type)
    return factors(op, variables) if rule is None else derive(rule, op, variables)


def keeps_samples_apart(op: Op) -> bool:
    """Whether the above is known for an op, of which the table may know nothing else."""
    return op.type in _RULES
