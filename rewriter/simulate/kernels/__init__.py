"""Paddle's ops in numpy, in the families of the op table."""

from importlib import import_module
from pkgutil import iter_modules

from ..call import Function

_MODULES = [import_module(f".{found.name}", __name__) for found in iter_modules(__path__)]
FAMILIES = [module for module in _MODULES if hasattr(module, "KERNELS")]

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
