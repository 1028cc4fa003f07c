"""One rank of a pipeline. It runs the ranges of its program in the order of the schedule."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from .. import ops as table
from ..analysis.liveness import subprogram
from ..ir import DType, Op, Program, Shape, Var, build
from ..ir.edit import Names
from ..ir.schedule import Turn, ops_by_range
from ..ops import Trait
from .backend import Array, core, widened
from .batches import Feed
from .device import Device

Saved = dict[str, Any]  # by variable, a tensor of Paddle's, or a shape where no later op reads more


class _Range(NamedTuple):
    loaded: Any
    feeds: set[str]
    takes: list[str]  # from earlier ranges of the same micro-batch
    gives: dict[str, str]  # to later ones, each with the variable that holds it or its sizes


class StageRunner:
    """What one range hands to another lives in the scope only while they run, so micro-batches cannot mix.

    `main` has its ops placed in their ranges. `fetch` names the variables of this stage that each micro-batch reports.
    """

    def __init__(self, main: Program, turns: Sequence[Turn], fetch: Sequence[str], device: Device, scope: Any) -> None:
        self._main, self._turns, self._fetch, self._device, self._scope = main, turns, fetch, device, scope
        self._names = Names(main, Program.empty())
        self._ranges: dict[str, _Range] = {}
        ranges = {name: list(filter(_is_computed, ops)) for name, ops in ops_by_range(main).items()}
        made: set[str] = set()
        takes: dict[str, list[str]] = {}
        for name, ops in ranges.items():
            takes[name] = sorted(made & _read_first(ops))
            made.update(each for op in ops for each in op.writes if self._is_temporary(each))
        # From the last range back, what later ones need: any value, and those of which they read more than the shape.
        needed, with_values = set(fetch), set(fetch)
        self._kept: dict[str, set[str]] = {}
        for name, ops in reversed(ranges.items()):
            self._kept[name] = set(needed)
            if ops:
                self._ranges[name] = self._load(ops, takes[name], needed, with_values)
            needed = needed.union(takes[name])
            with_values.update(each for op in ops for each in (op.reads if op.blocks else table.values_read(op)))

    def update(
        self, feeds: Sequence[Feed], seeded: Callable[[int], AbstractContextManager[None]]
    ) -> list[dict[str, Array]]:
        """Returns what each micro-batch fetched. `seeded` sets the random numbers of a micro-batch."""
        saved: list[Saved] = [{} for _ in feeds]
        for name, index in (turn for turn in self._turns if turn.op_range in self._ranges):
            loaded, fed, takes, gives = self._ranges[name]
            for each in takes:
                self._put(each, saved[index][each])
            saved[index] = {each: value for each, value in saved[index].items() if each in self._kept[name]}
            with seeded(index):
                feed = {each: value for each, value in feeds[index].items() if each in fed}
                self._device.run(loaded, self._scope, f"run {name} for micro-batch {index}", feed)
            saved[index] |= {each: self._take(each, holder) for each, holder in gives.items()}
            for each in (*takes, *gives.values()):
                self._tensor(each)._clear()
        return [self._reported(own, feed) for own, feed in zip(saved, feeds)]

    def _reported(self, saved: Saved, feed: Feed) -> dict[str, Array]:
        values: Mapping[str, Any] = {**feed, **saved}
        return {name: widened(np.array(values[name])) for name in self._fetch}

    def _is_temporary(self, name: str) -> bool:
        return name in self._main.vars and not self._main.vars[name].persistable

    def _load(self, ops: list[Op], takes: list[str], needed: set[str], with_values: set[str]) -> _Range:
        """Paddle frees no persistable variable, and leaves it in our scope. So that is how values pass."""
        main, gives, listed = self._main, {}, []
        variables = dict(main.vars)
        for op in ops:
            listed.append(op)
            for name in (name for name in op.writes if name in needed and self._is_temporary(name)):
                gives[name] = name
                if name not in with_values and name in table.values_written(op):  # keeping it would hold its memory
                    sizes = Var(self._names.fresh(f"{name}.sizes"), DType.INT32, (len(variables[name].shape),))
                    variables[sizes.name], gives[name] = sizes, sizes.name
                    listed.append(build.shape(name, sizes.name, op.role))
        variables |= {name: variables[name].replace(persistable=True) for name in (*takes, *gives.values())}
        program = subprogram(main, listed, variables)
        return _Range(self._device.load(program), _read_first(ops).difference(takes), takes, gives)

    def _tensor(self, name: str) -> Any:
        return self._scope.var(name).get_tensor()

    def _take(self, name: str, holder: str) -> Any:
        tensor = self._tensor(holder)
        if holder != name:
            return tuple(np.array(tensor).tolist()) if self._main.vars[name].shape else ()
        if not tensor._is_initialized():
            return tuple(tensor.shape())
        kept = core.LoDTensor()
        kept._share_data_with(tensor)
        return kept

    def _put(self, name: str, value: Any | Shape) -> None:
        tensor = self._tensor(name)
        if isinstance(value, tuple):
            tensor.set(self._device.stored(np.zeros(1), self._main.vars[name].dtype), core.CPUPlace())  # for its dtype
            tensor._clear()
            tensor._set_dims(list(value))
        else:
            tensor._share_data_with(value)


def _is_computed(op: Op) -> bool:
    return not (table.has(op, Trait.FEED) or table.has(op, Trait.FETCH))


def _read_first(ops: Sequence[Op]) -> set[str]:
    read, written = set[str](), set[str]()
    for op in ops:
        read.update(name for name in op.reads if name not in written)
        written.update(() if table.has(op, Trait.ORDERING) else op.writes)
    return read
