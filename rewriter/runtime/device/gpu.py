"""Any job on GPUs, over NCCL.

Paddle's executor binds a device to the first ring that it meets. Under 2.6 the c_* ops avoid that, since each looks its
own ring up. Paddle 3 lacks them, but finds an op's ring among its process groups.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from ...ir import DType, Op, Program, Var, dtype_name
from ...ir.manifest import Rings
from ...ir.numbers import rounded
from ...ops import current_form, exchange_of, legacy_form
from ..backend import Array, core, failures, is_paddle3, paddle
from ..launch import store, watchdog
from ..peers import Peers
from .base import Device

# Groups meet in the store under their id, so each needs its own. Paddle counts those of a script up from 10.
_FIRST_GROUP_ID = 2**20
# Paddle keeps a group for the life of the process. Every rank numbers all groups, its own or not, in one order.
_group_ids: dict[tuple[int, tuple[int, ...]], int] = {}
_made: dict[int, Any] = {}


class Gpu(Device):
    def __init__(self, peers: Peers, rings: Rings) -> None:
        super().__init__(peers, rings, paddle.CUDAPlace(peers.process.gpu))
        for ring in sorted(rings):
            for group in rings[ring]:
                _group_ids.setdefault((ring, tuple(group)), _FIRST_GROUP_ID + len(_group_ids))
        self.ids = {ring: _group_ids[ring, tuple(group)] for ring, group in self.groups.items()}
        for ring, group_id in self.ids.items():
            if group_id not in _made:
                with self._communicating(f"make ring {ring}"), failures(f"make ring {ring}"):
                    _made[group_id] = self._make(group_id, self.groups[ring])

    def adapt(self, program: Program) -> Program:
        return program.map_ops(partial(self._bound_to_its_group, program.declared()))

    def stored(self, value: Array, dtype: int | None) -> Array:
        if dtype != DType.BFLOAT16:
            return np.array(value, dtype_name(dtype), order="C")
        bits = np.array(rounded(np.asarray(value, np.float32), dtype), order="C").view(np.uint32)
        return np.asarray(bits >> 16, np.uint16)  # numpy has no bfloat16, so Paddle takes its bits

    def generators(self) -> list[Any]:
        return [core.default_cpu_generator(), core.default_cuda_generator(self.peers.process.gpu)]

    def _communicating(self, doing: str) -> AbstractContextManager[None]:
        rank, timeout = self.peers.process.rank, self.peers.timeout
        return watchdog(rank, timeout, f"the other ranks to {doing}") if self.groups else nullcontext()

    def _make(self, group_id: int, group: Sequence[int]) -> Any:
        position = group.index(self.peers.process.rank)
        core.CommContextManager.set_device_id(self.peers.process.gpu)
        if is_paddle3():
            return core.ProcessGroupNCCL.create(store(), position, len(group), group_id)
        paddle.set_flags({"FLAGS_dynamic_static_unified_comm": True})  # or the ops look for rings of an older kind
        return core.CommContextManager.create_nccl_comm_context(store(), str(group_id), position, len(group))

    def _bound_to_its_group(self, variables: dict[str, Var], op: Op) -> Op:
        if op.attr("ring_id") not in self.ids:
            return op
        op = op.with_attrs({"ring_id": self.ids[op.attr("ring_id")]})
        if exchange_of(op) is None:  # a block that holds collectives
            return op
        op = current_form(op)
        return op if is_paddle3() else legacy_form(op, variables[op.reads[0]].dtype)
