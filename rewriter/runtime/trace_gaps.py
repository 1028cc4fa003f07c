"""Where a program that `paddle.jit.to_static` traced would differ from the layer in silence."""

import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

from ..errors import MeshpassError
from .backend import framework, is_paddle3, paddle

_LOG = logging.getLogger("meshpass")
_NOT_IN_PLACE = re.compile(r"(\w+_)\(\) is the same as \w+\(\) and does not perform inplace")


@contextmanager
def warning_of_in_place_calls() -> Iterator[None]:
    """Paddle's other warnings are about running a traced layer in dynamic mode, and are dropped."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for name in sorted({found[1] for each in caught if (found := _NOT_IN_PLACE.search(str(each.message)))}):
        _LOG.warning(
            f"meshpass: the layer calls {name}, which changes nothing in place when it is traced. The export is wrong "
            f"unless the layer assigns the result, as in x = x.{name}(...), also for a buffer"
        )


@contextmanager
def honouring_no_grad() -> Iterator[None]:
    """Paddle 2.6 traces `no_grad` as if it were not there. Here its results stop the gradient, as in Paddle 3."""
    if is_paddle3():
        yield
        return
    enabled, start = True, 0

    def set_enabled(mode: bool) -> None:
        nonlocal enabled, start
        block = framework.default_main_program().current_block()
        if not enabled:
            for name in (name for op in block.ops[start:] for name in op.output_arg_names):
                block._var_recursive(name).stop_gradient = True
        enabled, start = mode, len(block.ops)

    with mock.patch.multiple(paddle.base.dygraph.base, is_grad_enabled=lambda: enabled, _set_grad_enabled=set_enabled):
        yield


def require_whole_assignments(main: Any, variables: Mapping[str, Any]) -> None:
    """Paddle 2.6 traces `buffer[i] = x` as a new variable, which the next step does not see."""
    copies = paddle.jit.dy2static.program_translator.ProgramTranslator.get_instance()._inplace_map
    for name, variable in variables.items():
        if copies.get(main, variable.desc.id()) is not None:
            raise MeshpassError(
                f"the layer assigns to a slice of {name}, which Paddle 2.6 forgets after each step. "
                "Assign the whole buffer, or export with Paddle 3"
            )
