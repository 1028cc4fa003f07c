"""Control flow, input and output, ordering, and collectives."""

from functools import partial

from .fusion import offsets
from .row import Effect, Operands, Precision, UnsureError
from .rules import FOLLOW, Shapes, like, moving
from .traits import Trait


def _same_as_input(o: Operands) -> Shapes:
    # A rank that only receives a broadcast may name no input.
    return {output: o.shapes(slot) for slot, output in (("x", "out"), ("X", "Out")) if o.has(slot)}


def _gathered(o: Operands) -> Shapes:
    ranks = o.static("nranks")
    each = _same_as_input(o).items()
    return {slot: [(max(shape[0] * ranks, -1), *shape[1:]) for shape in shapes] for slot, shapes in each}


def _scattered(o: Operands) -> Shapes:
    ranks = o.static("nranks")
    each = _same_as_input(o).items()
    return {slot: [(shape[0] // ranks, *shape[1:]) for shape in shapes] for slot, shapes in each}


def _either(o: Operands) -> Shapes:
    """The sizes on which the branches agree."""
    shapes = o.shapes("X")
    if len({len(shape) for shape in shapes}) != 1:
        raise UnsureError("X")
    return {"Out": [tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes))]}


def _fused(o: Operands) -> Shapes:
    """Paddle declares its own buffers with any size, and some gradients with none."""
    parts = o.variables("Input")
    if o.op.origin is None or any(min(part.shape, default=0) <= 0 for part in parts):
        raise UnsureError("Input")
    return {"FusedOutput": [(offsets(o.op, [part.elements() for part in parts])[-1],)]}


_acting = partial(moving, effect=Effect.STATEFUL)
_collective = partial(moving, precision=FOLLOW, collective=True)

ROWS = {
    "conditional_block": _acting(traits={Trait.BRANCH, Trait.INLINE_BLOCK}),
    "while": _acting(traits={Trait.LOOP, Trait.INLINE_BLOCK}),
    "recurrent": _acting(traits={Trait.LOOP}),
    "conditional_block_infer": _acting(),
    "select_output": _acting(shapes=lambda o: {"Out": o.shapes("X") * len(o.names("Out"))}, traits={Trait.DISPATCHES}),
    "select_input": _acting(shapes=_either, traits={Trait.SELECTS}),
    "lod_array_length read_from_array tensor_array_to_tensor write_to_array": _acting(),
    "feed": _acting(traits={Trait.INPUT, Trait.FEED}),
    "read": _acting(traits={Trait.INPUT}),
    "fetch fetch_v2": _acting(traits={Trait.FETCH}),
    "assert load load_combine py_func save save_combine": _acting(),
    "print": _acting(shapes=like("In")),
    "coalesce_tensor": _acting(shapes=_fused, traits={Trait.FUSES}),
    "memcpy share_buffer share_data": _acting(shapes=like("X")),
    "increment": _acting(shapes=like("X")),
    "c_sync_calc_stream c_sync_comm_stream c_wait_comm c_wait_compute nop": _acting(
        precision=Precision.ANY, traits={Trait.ORDERING}
    ),
    # Paddle asks no buffer for X either, but Out is X, so its value lives on.
    "depend": _acting(precision=Precision.ANY, shapes=like("X"), shape_only="Dep"),
    "c_comm_init c_comm_init_all c_gen_nccl_id gen_nccl_id": _acting(traits={Trait.RING_SETUP}),
    "all_reduce": _collective(shapes=_same_as_input, traits={Trait.LINEAR}),
    "c_allreduce_max c_allreduce_min c_allreduce_prod c_allreduce_sum mp_allreduce_sum": _collective(
        shapes=_same_as_input
    ),
    "all_gather c_allgather": _collective(shapes=_gathered),
    "c_reducescatter reduce_scatter": _collective(shapes=_scattered),
    "broadcast c_broadcast c_reduce_max c_reduce_min c_reduce_prod c_reduce_sum reduce": _collective(
        shapes=_same_as_input, effect=Effect.STATEFUL
    ),
    "alltoall c_identity": _acting(shapes=_same_as_input, collective=True),
    "barrier c_concat c_split recv_v2 send_v2": _acting(collective=True),
}
