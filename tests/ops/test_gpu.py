"""The dtypes that the op table gives each op on a GPU."""

import json

import pytest

from meshpass import ops as table
from meshpass.ir import DType, ProcessGroup, RankMask, Role, build
from meshpass.ir.variable import FLOATS, dtype_name
from meshpass.ops import legacy_form
from meshpass.ops.table import ROWS
from support.commands import SHARED, needs_shared

# Their kernel does not follow the dtype of their data.
UNTYPED = {op_type for op_type, row in ROWS.items() if {table.Trait.ORDERING, table.Trait.FETCH} & set(row.traits)}
UNTYPED |= {"assert", "load", "load_combine", "save_combine"}


def names(dtypes):
    return set(map(dtype_name, dtypes))


@needs_shared
def test_every_row_agrees_with_the_registry_of_the_gpu_build():
    registry = json.loads((SHARED / "judge/gpu_kernels.json").read_text())
    compared = 0
    for forward in ROWS.keys() - UNTYPED:
        kernels = table.row(forward).gpu
        for op_type in {forward, f"{forward}_grad"} & registry["dtypes"].keys():
            listed = registry["dtypes"][op_type]
            if not listed:
                assert names(kernels.dtypes) == {"float32", "float64"}, op_type
            elif floats := names(FLOATS).intersection(listed):
                plain = floats.intersection(registry["dtypes_without_cudnn"].get(op_type, listed))
                assert (names(kernels.dtypes), names(kernels.cudnn_only)) == (floats, floats - plain), op_type
                compared += 1
    assert compared > 350


def test_a_gradient_op_has_the_kernels_of_its_forward_op():
    assert names(table.row("matmul_grad").gpu.dtypes) == {"float16", "float32", "float64"}
    assert names(table.row("conv2d_grad").gpu.cudnn_only) == {"float16", "bfloat16"}
    assert table.row("depthwise_conv2d_grad").gpu == (FLOATS, frozenset())


@pytest.mark.parametrize(
    ("dtype", "op_type", "root"),
    [(DType.BFLOAT16, "c_allreduce_sum", None), (DType.FLOAT16, "c_reduce_sum", 1), (None, "c_reduce_sum", 1)],
)
def test_a_legacy_reduce_has_a_kernel_for_its_dtype(dtype, op_type, root):
    reduce = build.reduce("g", RankMask(ProcessGroup("dp", 1, 2), 1), Role.BACKWARD).with_attrs({"ring_id": 3})
    op = legacy_form(reduce, dtype)
    assert (op.type, op.attr("root_id"), op.attr("ring_id"), op.role) == (op_type, root, 3, Role.BACKWARD)
    assert (op.inputs, op.outputs) == ({"X": ("g",)}, {"Out": ("g",)})
