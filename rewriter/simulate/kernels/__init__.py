"""Paddle's ops in numpy, in the families of the op table."""

from meshpass.simulate.call import Function
from meshpass.simulate.kernels import (
    activations,
    control,
    convolution,
    creation,
    draws,
    elementwise,
    images,
    indexing,
    layout,
    linear,
    losses,
    norms,
    optimizers,
    pooling,
    recurrent,
    reductions,
    reshapes,
    resizing,
    slicing,
)

FAMILIES = (
    activations,
    control,
    convolution,
    creation,
    draws,
    elementwise,
    images,
    indexing,
    layout,
    linear,
    losses,
    norms,
    optimizers,
    pooling,
    recurrent,
    reductions,
    reshapes,
    resizing,
    slicing,
)

# A family's key lists, with spaces between them, the op types that share a kernel.
FUNCTIONS: dict[str, Function] = {
    op_type + suffix: function
    for family in FAMILIES
    for op_types, kernel in family.KERNELS.items()
    for op_type in op_types.split()
    for suffix, function in zip(("", "_grad"), kernel)
    if function is not None
}


def kernel_for(op_type: str) -> Function | None:
    return FUNCTIONS.get(op_type)
