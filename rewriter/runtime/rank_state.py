"""The state that one rank holds in its scope."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .. import ops as table
from ..analysis.definitions import state_read_first
from ..emit.annotations import annotated_sharding
from ..errors import MeshpassError
from ..ir import BATCH_AXIS, HALF, Op, Program, dtype_name
from ..ir.attrs import DIMS_MAPPING, MASTER_OF, MICRO_STEPS, PASS, SLICES, STAND_IN
from ..ir.manifest import Manifest
from ..ir.shards import shard_index
from ..ops import Trait
from .backend import Array, core, paddle, widened
from .device import Device

SERIAL, ADDED = "state/", "added/"  # a key is one of these and a name: the serial program's, or a pass's


class RankState:
    def __init__(self, programs: Mapping[str, Program], manifest: Manifest, device: Device) -> None:
        self.scope, self._device, self._mesh, state = core.Scope(), device, manifest.mesh, manifest.state
        self._main = main = programs["main"]
        declared = programs["startup"].vars | main.vars
        self._vars = {name: var for name, var in declared.items() if var.is_state_tensor}
        self._needed = state_read_first(main).keys() & self._vars.keys()
        self._counter = next((var for var in self._vars.values() if MICRO_STEPS in var.attrs), None)
        # For each key, the variables here that hold it, the most precise first.
        copies = {SERIAL + name: [entry.variable, name] for name, entry in state.items()}
        copies |= {ADDED + name: [name] for name in self._added()}
        held = {key: [name for name in dict.fromkeys(names) if name in self._vars] for key, names in copies.items()}
        self._copies = {key: names for key, names in held.items() if names}
        self._serial = [declared[name] for name in state if name in declared]
        in_state_dict = {var.name for var in self._serial if var.state_dict_keys}
        self._derived = _derived(programs) - self._needed - in_state_dict

    def inventory(self) -> dict[str, Any]:
        """What rank 0 needs to know about this rank, after startup."""
        unset = {name for name in self._needed if not self._has_value(name)}
        for name in sorted(unset):
            if self._vars[name].inserted:
                raise MeshpassError(f"no startup initialises {name}, which a pass added. Give the whole job folder")
        tensors = {}
        for key, names in self._copies.items():
            var = self._vars[names[0]]
            tensors[key] = {
                "shape": self._tensor(var.name).shape() if self._has_value(var.name) else var.shape,
                "dtype": "float32" if var.dtype in HALF else dtype_name(var.dtype),
                "dims_mapping": var.attr(DIMS_MAPPING, ()),
                "needed": not self._needed.isdisjoint(names),
                "unset": not unset.isdisjoint(names),
                "derived": var.name in self._derived,
                "has_whole_copy": self._has_whole_copy(key),
            }
        optimizers = [op for op in self._main.all_ops() if table.row(op.type).updates_parameter]
        masters = (zip(op.inputs.get("Param", ()), op.inputs.get("MasterParam", ())) for op in optimizers)
        return {
            "tensors": tensors,
            "stand_ins": [SERIAL + var.name for var in self._serial if STAND_IN in var.attrs],
            "keys": {key: var.name for var in self._serial for key in var.state_dict_keys},
            "rates": self._rates(optimizers),
            "masters": {SERIAL + name: SERIAL + master for pairs in masters for name, master in pairs},
        }

    def read(self, keys: Iterable[str]) -> dict[str, Array]:
        """This rank's shards. One that has no value yet is left out."""
        names = {key: self._copies[key][0] for key in keys}
        return {key: widened(np.array(self._tensor(name))) for key, name in names.items() if self._has_value(name)}

    def shapes(self, keys: Iterable[str]) -> dict[str, list[int]]:
        """Of what `read` would give."""
        names = {key: self._copies[key][0] for key in keys}
        return {key: self._tensor(name).shape() for key, name in names.items() if self._has_value(name)}

    def write(self, key: str, shard: Array) -> None:
        values = dict.fromkeys(self._copies.get(key, ()), shard)
        if self._has_whole_copy(key):
            master = self._vars[self._copies[key][0]]
            sharding = annotated_sharding(self._mesh, master)
            slices = [dim if dim and dim.group.name == BATCH_AXIS else None for dim in sharding]
            values[master.name] = shard[shard_index(slices, self._device.peers.process.rank, shard.shape)]
        self.set_variables(values)

    def written_by(self, program: Program) -> dict[str, Array]:
        """By variable, the present values of the state that the program writes."""
        return self.variables(self._vars.keys() & {name for op in program.all_ops() for name in op.writes})

    def variables(self, names: Iterable[str]) -> dict[str, Array]:
        return {name: widened(np.array(self._tensor(name))) for name in names if self._has_value(name)}

    def set_variables(self, values: Mapping[str, Array]) -> None:
        """`set` keeps the tensor's memory, so a view of a buffer, such as an RNN's weight, stays one."""
        for name, shard in values.items():
            tensor = self._tensor(name)
            on_cpu = self._has_value(name) and tensor._place().is_cpu_place()  # as counters are, even beside a GPU
            place = paddle.CPUPlace() if on_cpu else self._device.place
            tensor.set(self._device.stored(shard, self._vars[name].dtype), place)

    def fill(self, key: str, value: float) -> None:
        if key in self._copies:
            name = self._copies[key][0]
            shape = self._tensor(name).shape() if self._has_value(name) else self._vars[name].shape
            self.write(key, np.full(shape, value))

    def micro_step(self) -> int:
        """How many micro-steps have run since the last update."""
        return 0 if self._counter is None else int(np.array(self._tensor(self._counter.name)).item())

    def _has_whole_copy(self, key: str) -> bool:
        """Whether ZeRO slices a master, but not the half parameter that is rounded from it."""
        return [SLICES in self._vars[name].attrs for name in self._copies.get(key, ())] == [True, False]

    def _tensor(self, name: str) -> Any:
        return self.scope.var(name).get_tensor()

    def _has_value(self, name: str) -> bool:
        return bool(self._tensor(name)._is_initialized())

    def _added(self) -> list[str]:
        """What passes added and training moves, such as the loss scale. Merged gradients are zero between updates."""
        merging = None if self._counter is None else self._counter.attr(PASS)
        moved = self._needed & {name for op in self._main.all_ops() for name in op.writes}
        added = (self._vars[name] for name in sorted(moved) if self._vars[name].inserted)
        return [var.name for var in added if var.attr(PASS) != merging and MASTER_OF not in var.attrs]

    def _rates(self, optimizers: list[Op]) -> dict[str, str | None]:
        """The variables that the learning rates come from, each with the op that computes it, if there is one."""
        writers: defaultdict[str, list[Op]] = defaultdict(list)
        for op in (op for op in self._main.all_ops() if not op.blocks):
            for name in table.values_written(op):
                writers[name].append(op)
        rates = {}
        for name in {name for op in optimizers for name in op.inputs.get("LearningRate", ())}:
            seen = {name}
            while name not in self._vars and (source := _multiplied(writers[name])) and source not in seen:
                seen.add(name := source)
            rates[name] = str(writers[name][-1]) if writers[name] else None if name in self._vars else "a feed"
        return rates


def _multiplied(writers: list[Op]) -> str | None:
    """A parameter with a rate of its own reads a multiple of the optimizer's."""
    if len(writers) != 1 or len((op := writers[0]).reads) != 1:
        return None
    return op.reads[0] if table.row(op.type).adds_up or (table.has(op, Trait.SCALES) and not op.attr("bias")) else None


def _derived(programs: Mapping[str, Program]) -> set[str]:
    """Unless main needs their old values, these are no state: what main writes, and the buffers behind views."""
    written = {name for op in programs["main"].ops if not op.blocks for name in op.writes}
    return written | table.fused_buffers(programs["startup"].ops)
