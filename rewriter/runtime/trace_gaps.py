"""Where a program that `paddle.jit.to_static` traced would differ from the layer in silence."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

from ..errors import MeshpassError
from .backend import framework, is_paddle3, paddle

_LOG = logging.getLogger("meshpass")
_NOT_IN_PLACE = re.compile(r"(\w+_)\(\) is the same as \w+\(\) and does not perform inplace")
# Paddle's functions that take -1 for a size. Its others expect it, and compare it in Python.
_FUNCTIONAL = paddle.nn.functional
_COMPUTE_WITH_SIZES = {each.__name__ for each in (_FUNCTIONAL.kl_div, _FUNCTIONAL.nll_loss, _FUNCTIONAL.npair_loss)}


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


@contextmanager
def measuring_open_sizes() -> Iterator[None]:
    """Code that `to_static` does not convert would compute with -1 for an open size. Here it gets a tensor too."""
    kind = paddle.pir.Value if is_paddle3() and framework.use_pir_api() else framework.Variable
    declared = vars(kind)["shape"]

    def shape(value: Any) -> Any:
        sizes, caller = declared.__get__(value), sys._getframe(1)
        is_paddles = caller.f_globals.get("__name__", "").partition(".")[0] == "paddle"
        if -1 not in sizes or (is_paddles and caller.f_code.co_name not in _COMPUTE_WITH_SIZES):
            return sizes
        return paddle.jit.dy2static.Shape(value)

    with mock.patch.object(kind, "shape", property(shape, declared.fset)):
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
