"""Ops that a GPU cannot run in their dtype."""

from collections.abc import Mapping

from .. import ops as table
from ..ir import FLOATS, HALF, DType, Op, Var, dtype_name


def kernel_problem(op: Op, variables: Mapping[str, Var]) -> str | None:
    kernels = table.row(op.type).gpu
    if (kernels.dtypes == FLOATS and not kernels.cudnn_only) or (dtype := _kernel_dtype(op, variables)) is None:
        return None
    lack = f"has no {dtype_name(dtype)} kernel on a GPU"
    if dtype not in kernels.dtypes:
        names = " or ".join(sorted(map(dtype_name, kernels.dtypes)))
        again = ", or apply the passes again to the float32 program" if dtype in HALF else ""
        if dtype == DType.FLOAT32:
            again = ", as -p amp does"
        return f"{lack}. Give it {names} operands{again}"
    if dtype in kernels.cudnn_only and not op.attr("use_cudnn", True):
        return f"{lack} without cuDNN. Set use_cudnn=True, or apply the passes again to the float32 program"
    return None


def _kernel_dtype(op: Op, variables: Mapping[str, Var]) -> int | None:
    """The float dtype by which Paddle picks the kernel: that of the data read, or written if none is read."""
    full = table.row(op.type).full_slots
    floats = [
        variables[name].dtype
        for slot, names in (op.inputs if op.reads else op.outputs).items()
        if slot not in table.ANY_DTYPE and slot.removesuffix(table.GRAD) not in full
        for name in names
        if name in variables and variables[name].dtype in FLOATS
    ]
    return min(floats, key=lambda dtype: dtype not in HALF, default=None)
