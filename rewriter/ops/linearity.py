"""The operands in which an op is linear: multiplying them by a number multiplies its results by that number."""

from collections.abc import Sequence

from ..ir import FLOATS, NO_VARIABLE, DType, Op
from .queries import constants, values_read
from .row import GRAD
from .table import by_type, has, is_gradient, row
from .traits import Trait

# Commas part the alternatives. An op is linear in the slots of one alternative together, with the others held fixed.
_LINEAR_IN = by_type(
    {
        "bmm dot elementwise_mul matmul matmul_v2 mul": "X, Y",
        "conv2d conv3d depthwise_conv2d": "Input, Filter",
        "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose": "Input Bias, Filter Bias",
        "addmm": "Input X, Input Y",
        "elementwise_add elementwise_sub grad_add where": "X Y",
        "fused_rotary_position_embedding": "q k v",
        "scatter": "X Updates",
        "slice strided_slice take_along_axis": "Input",
        "lookup_table lookup_table_v2": "W",
        "all_gather all_reduce broadcast reduce reduce_scatter": "x",
        "print": "In",
        "assign cast channel_shuffle concat cumsum depend dropout elementwise_div expand expand_as_v2 expand_v2 "
        "flatten2 flatten_contiguous_range flip fold gather gather_nd index_select masked_select mean memcpy pad "
        "pad3d pixel_shuffle read_from_array reduce_mean reduce_sum repeat_interleave reshape reshape2 reverse roll "
        "select_input select_output share_data split squeeze2 stack sum tile transpose transpose2 tril_triu unbind "
        "unfold unsqueeze2 unstack write_to_array "
        "alltoall c_allgather c_allreduce_sum c_broadcast c_concat c_identity c_reduce_sum c_reducescatter c_split "
        "mp_allreduce_sum": "X",
        "scale": "X, ScaleTensor",
    }
)
_OFFSETS = {"scale": "bias", "pad": "pad_value", "pad3d": "value"}  # unless they are 0, these spoil the linearity
_SECOND_ORDER = "DD"  # begins the name of an incoming gradient's slot in older second-order gradient ops


def operands_read(op: Op) -> Sequence[str]:
    """The inputs on whose values the results depend. Some ops ask for an input's memory, but use only its shape."""
    if op.type == "shape":
        return ()
    return op.inputs.get("ValueTensor", ()) if has(op, Trait.CONSTANT) else values_read(op)


def truncates(op: Op) -> bool:
    """Whether the op is a cast that is not linear, since it drops a fraction or keeps only a truth value."""
    source, target = op.attr("in_dtype"), op.attr("out_dtype")
    if not has(op, Trait.CASTS) or source == target:
        return False
    return bool(target == DType.BOOL or (source in FLOATS and target not in FLOATS))


def linear_operands(op: Op) -> list[list[str]]:
    """Each set of inputs in which the op is linear. A gradient op is linear in its incoming gradients."""
    if is_gradient(op.type):
        if Trait.STATISTICS_AS_GRADIENTS in row(op.type).traits:
            return []
        choices = [[slot for slot in op.inputs if slot.endswith(GRAD) or slot.startswith(_SECOND_ORDER)]]
    elif op.type not in _LINEAR_IN or (op.type in _OFFSETS and op.attr(_OFFSETS[op.type])):
        return []
    else:
        choices = [choice.split() for choice in _LINEAR_IN[op.type].split(",")]
    return [[name for slot in slots for name in op.inputs.get(slot, ()) if name != NO_VARIABLE] for slots in choices]


def gives_zeros(op: Op) -> bool:
    return has(op, Trait.CONSTANT) and not operands_read(op) and not any(constants(op))
