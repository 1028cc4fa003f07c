"""meshpass rewrites saved PaddlePaddle programs.

The names in `__all__` are public, as are those of `meshpass.runtime`. Every other submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import VERSION as __version__

if TYPE_CHECKING:
    from .api import apply, diff, load, save
    from .errors import MeshpassError
    from .ir import make_op
    from .ir.edit import Edit
    from .ir.job import Job
    from .passes.base import Pass, option

__all__ = ["Edit", "Job", "MeshpassError", "Pass", "__version__", "apply", "diff", "load", "make_op", "option", "save"]

# Imported on first use, so that `meshpass --help` does not pay for them.
_HOMES = {
    **dict.fromkeys(["apply", "diff", "load", "save"], "api"),
    **dict.fromkeys(["Pass", "option"], "passes.base"),
    "Edit": "ir.edit",
    "Job": "ir.job",
    "MeshpassError": "errors",
    "make_op": "ir",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'meshpass' has no attribute {name!r}")
    return getattr(import_module(f"meshpass.{_HOMES[name]}"), name)
