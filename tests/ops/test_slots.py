"""The table's slots are those of real Paddle."""

import paddle
import pytest

from meshpass.ops.table import ROWS

ONLY_IN_GPU_BUILDS = {"c_gen_nccl_id", "gen_nccl_id"}
CUSTOM = {"fused_rms_norm"}
ONLY_IN_PADDLE_3 = {"fused_rms_norm_ext", "fused_rms_norm_quant", "swiglu"}


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_each_op_has_paddles_slots_in_paddles_order(side):
    protos = paddle.base.framework.OpProtoHolder.instance()
    for op_type in sorted(ROWS.keys() - ONLY_IN_GPU_BUILDS - CUSTOM - ONLY_IN_PADDLE_3):
        slots = getattr(protos.get_op_proto(op_type), side)
        expected = [(slot.name, not (slot.dispensable or slot.intermediate), slot.duplicable) for slot in slots]
        assert list(getattr(ROWS[op_type], side)) == expected, op_type


def test_a_row_names_only_slots_that_one_of_its_ops_has():
    for op_type, row in ROWS.items():
        own = {slot.name for slot in (*row.inputs, *row.outputs)}
        own |= {"inv_var", "invvar"} if op_type == "rms_norm" else set()  # its slots in Paddle 3
        assert {*row.full_slots, *row.shape_only, *row.grad_shape_only, *row.statistics} <= own, op_type
