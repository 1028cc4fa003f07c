"""Optimizers, and the ops that scale a loss."""

from dataclasses import replace

from .row import Effect, Operands, Row
from .rules import FOLLOW, Shapes, like, pairwise, pure
from .sizes import same_shape
from .traits import Trait

# State with the shape of its parameter: the input slot, and the output slot that updates it.
_STATE = {
    slot: slot + "Out"
    for slot in (
        "Param",
        "MasterParam",
        "AvgSquaredGrad",
        "AvgSquaredUpdate",
        "InfNorm",
        "MeanGrad",
        "MeanSquare",
        "Moment",
        "Moment1",
        "Moment2",
        "Moment2Max",
        "Velocity",
    )
} | {"LinearAccumulator": "LinearAccumOut", "SquaredAccumulator": "SquaredAccumOut"}


def _update_shapes(o: Operands) -> Shapes:
    for slot in ("Grad", *_STATE):
        for pair in zip(o.shapes("Param"), o.shapes(slot)):
            same_shape(pair)
    return {output: o.shapes(slot) for slot, output in _STATE.items() if o.has(slot)}


def _optimizer(flops_per_element: int) -> Row:
    return Row(
        factors=pairwise(" ".join((*_STATE, *_STATE.values(), "Grad"))),
        shapes=_update_shapes,
        flops=lambda o, batch: flops_per_element * sum(parameter.elements() for parameter in o.variables("Param")),
        updates_parameter=True,
    )


def _unscale_shapes(o: Operands) -> Shapes:
    return {"Out": o.shapes("X"), "FoundInfinite": [(1,)]}


ROWS = {
    "sgd": _optimizer(2),
    "merged_momentum momentum": _optimizer(4),
    "adagrad adamax decayed_adagrad rmsprop": _optimizer(8),
    "adadelta adam adamw ftrl merged_adam": _optimizer(12),
    # These take the norm of a whole tensor.
    "lamb lars_momentum": replace(_optimizer(16), factors=None),
    "dpsgd": replace(_optimizer(16), factors=None, draws=True),
    # Each shard gets a flag of its own, which tells of that shard alone.
    "check_finite_and_unscale": pure(
        pairwise("X Out"), _unscale_shapes, FOLLOW, full_slots="Scale", traits={Trait.UNSCALES}
    ),
    "update_loss_scaling": pure(
        pairwise("X Out"),
        like("X"),
        FOLLOW,
        effect=Effect.STATEFUL,
        full_slots="PrevLossScaling LossScaling",
        traits={Trait.MOVES_LOSS_SCALE},
    ),
}
