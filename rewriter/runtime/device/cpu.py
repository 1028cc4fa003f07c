"""Any job on the CPU.

Paddle sends all of a process's traffic over the first ring that it uses, so each collective becomes a call into Python.
So does an op that has no CPU kernel.
"""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ...errors import MeshpassError
from ...ir import HALF, Op, Program, Var, build
from ...ir.manifest import Rings
from ...ir.numbers import NUMPY_TYPES
from ...ops import Exchange, Trait, exchange_of, row
from ...ops.collective_results import collective_results
from ..backend import Array, core, paddle, widened
from ..connections import Message
from ..peers import Peers, Replies
from .base import Device
from .half import emulate_half
from .numpy_op import NumpyOp


class Cpu(Device):
    def __init__(self, peers: Peers, rings: Rings) -> None:
        super().__init__(peers, rings, paddle.CPUPlace())
        self._callbacks: dict[tuple[int, Exchange, bool], int] = {}
        self._errors: list[MeshpassError] = []  # of the callbacks, which Paddle wraps in errors of its own

    def adapt(self, program: Program) -> Program:
        return emulate_half(program).map_ops(partial(self._call_into_python, program.declared()))

    def stored(self, value: Array, dtype: int | None) -> Array:
        """Rounded by Paddle's own cast, as training rounds. Else a resumed run would start from other half copies."""
        wide = np.array(value, NUMPY_TYPES[dtype], order="C")
        if dtype not in HALF:
            return wide
        tensor, types = core.LoDTensor(), core.VarDesc.VarType
        tensor.set(wide, self.place)
        return np.array(tensor._as_type(types(dtype))._as_type(types.FP32))

    def generators(self) -> list[Any]:
        return [core.default_cpu_generator()]

    def run(
        self, program: Any, scope: Any, doing: str, feed: Mapping[str, Any] | None = None, fetch: Sequence[str] = ()
    ) -> dict[str, Array]:
        wide = {
            name: widened(value) if isinstance(value, np.ndarray) else value for name, value in (feed or {}).items()
        }
        return super().run(program, scope, doing, wide, fetch)

    @contextmanager
    def _communicating(self, doing: str) -> Iterator[None]:
        self._errors.clear()
        try:
            yield
        except MeshpassError:
            if self._errors:
                raise self._errors[0] from None
            raise

    def _call_into_python(self, variables: Mapping[str, Var], op: Op) -> Op:
        if Trait.NO_CPU_KERNEL in row(op.type).traits:
            kernel = NumpyOp(op, variables, self._errors)
            return build.call_python(op, _registered(kernel), kernel.results)
        if (exchange := exchange_of(op)) is None:
            return op
        key = op.attr("ring_id"), exchange, op.reads == op.writes
        if key not in self._callbacks:
            callback = _Collective(self.peers, self.groups[key[0]], exchange, key[2], self._errors)
            self._callbacks[key] = _registered(callback)
        return build.call_python(op, self._callbacks[key], op.writes)


def _registered(callback: object) -> int:
    # Paddle lets go of its callbacks after Python has shut down, and aborts if that frees one.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    return int(core._append_python_callable_object_and_return_id(callback))


class _Collective:
    """The group's first rank computes every member's result."""

    def __init__(
        self, peers: Peers, group: Sequence[int], exchange: Exchange, in_place: bool, errors: list[MeshpassError]
    ) -> None:
        self.peers, self.group, self.exchange, self.in_place, self.errors = peers, group, exchange, in_place, errors

    def __call__(self, tensor: Any) -> tuple[Any]:
        own = Message(arrays={"value": np.array(tensor)})
        call = f"a step's {self.exchange.pattern.value} among the ranks {list(self.group)}"
        try:
            reply = self.peers.gather_and_reply(call, own, self._results, self.group)
        except MeshpassError as error:
            self.errors.append(error)
            raise
        # `set` keeps a tensor's memory, so the views of a bucket see the result.
        result = tensor if self.in_place else core.LoDTensor()
        result.set(reply.arrays["value"], paddle.CPUPlace())
        return (result,)

    def _results(self, messages: list[Message]) -> Replies:
        with np.errstate(all="ignore"):  # an overflow is for the job to find
            results = collective_results(self.exchange, [message.arrays["value"] for message in messages])
        return lambda position: Message(arrays={"value": results[position]})
