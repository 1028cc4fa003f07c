"""One table of what each op is. A row describes a forward op; its gradient op's row is derived."""

from .collectives import Exchange, Pattern, current_form, exchange_of, legacy_form
from .factoring import class_factors, factors
from .filters import Filter, bias_fits, channel_before, filter_of
from .fused import fused_factors, with_scaled_bounds
from .fusion import ALIGNMENT, offsets, padded
from .identities import holds_exactly, is_identity
from .indexing import index_bound
from .linearity import gives_zeros, linear_operands, operands_read, truncates
from .norms import channel_axis, is_frozen
from .queries import (
    ANY_DTYPE,
    MAY_BE_EMPTY,
    NO_DATA,
    constants,
    drawn_again_from,
    dropout_attr,
    effect,
    flops,
    frozen_statistics,
    fused_buffers,
    gradient_shapes,
    in_test_mode,
    is_quantized,
    largest_shapes,
    local_attrs,
    output_numbers,
    output_shapes,
    rising_inputs,
    scale_factor,
    seed_input,
    shape_only,
    values_read,
    values_written,
    with_float32_attrs,
)
from .row import GRAD, Dims, Effect, Factors, Numbers, Operands, Precision, Row, Slot
from .samples import BatchUse, average_of, batch_use, divisor_slot, keeps_samples_apart, mask_slot, sample_factors
from .sizes import shapes_agree
from .table import (
    COMPUTE_NUMBERS,
    MOVE_NUMBERS,
    TAKE_FLOATS_AS_SIZES,
    forward_type,
    has,
    having,
    is_gradient,
    is_known,
    row,
    row_sharded_type,
    types_with,
    whole_type,
)
from .traits import Trait
