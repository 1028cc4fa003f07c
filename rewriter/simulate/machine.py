"""One rank: its variables, and the running of its ops in file order."""

from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from meshpass import ops as table
from meshpass.errors import MeshpassError
from meshpass.ir import AttrKind, Op, Program, Shape, Var, VarKind
from meshpass.ir.numbers import NUMPY_TYPES, Array, rounded
from meshpass.ir.op import NO_VARIABLE
from meshpass.simulate import foreign
from meshpass.simulate.call import Call, Results, UnsupportedError
from meshpass.simulate.kernels import kernel_for

_IDLE = table.FETCHES | {"nop", "feed", "gen_nccl_id", "c_gen_nccl_id", "c_comm_init", "c_comm_init_all"}
_BLOCKS = frozenset({"conditional_block", "conditional_block_grad", "while"})
_MOST_ITERATIONS = 10_000

Variables = dict[str, Var]
Run = Generator[tuple[Op, Array], Array, None]  # yields each collective with its input, and is sent the result
Hook = Callable[["Machine", Op], None]


class RunError(Exception):
    """The program cannot go on."""

    def __init__(self, problem: str, rank: int | None = None, op: Op | None = None) -> None:
        super().__init__(problem)
        self.rank, self.op = rank, op


class Hooks(NamedTuple):
    before: Hook | None = None
    after: Hook | None = None


def is_simulated(op: Op) -> bool:
    """Whether the op runs without Paddle, at least in its usual form."""
    built_in = op.type in _IDLE or op.type in _BLOCKS or op.type == "coalesce_tensor" or table.row(op.type).collective
    return built_in or kernel_for(op.type) is not None


class Machine:
    def __init__(self, rank: int, draw: Callable[["Machine", Op, Shape], Array], *, rounds: bool) -> None:
        self.rank = rank
        self.values: dict[str, Array] = {}
        self.variables: Variables = {}  # of the block that is running
        self.hooks = Hooks()
        self._draw, self._rounds = draw, rounds
        self._views: dict[str, dict[str, int]] = {}  # the parts of each fused buffer, and where they start

    def play(self, program: Program, ops: Iterable[Op] | None = None, block: int = 0) -> Run:
        variables = program.visible(block)
        before, after = self.hooks
        for op in program.blocks[block].ops if ops is None else ops:
            if op.type in _IDLE:
                continue
            self.variables = variables
            if op.type in _BLOCKS:
                yield from self._control(program, op)
                continue
            if before:
                before(self, op)
            if table.row(op.type).collective:
                self._demand_fit(op, bool(op.reads and op.writes))
                self.write(op.writes[0], (yield op, self.read(op.reads[0], op)))
            elif op.type == "coalesce_tensor":
                self._fuse(op)
            else:
                self._compute(op)
            if after:
                after(self, op)

    def forget_temporaries(self, program: Program) -> None:
        kept = {var.name for var in program.all_vars() if var.persistable}
        self.values = {name: value for name, value in self.values.items() if name in kept}
        self._views.clear()

    def read(self, name: str, op: Op) -> Array:
        if name not in self.values:
            raise RunError(f"it reads {name}, which holds no value", self.rank, op)
        return self.values[name]

    def write(self, name: str, value: Array) -> None:
        var = self.variables.get(name)
        if var is not None and var.dtype in NUMPY_TYPES:
            value = np.asarray(value, NUMPY_TYPES[var.dtype])
            if self._rounds:
                value = rounded(value, var.dtype)
        self.values[name] = value
        for part, start in self._views.get(name, {}).items():
            size = self.values[part].size
            self.values[part] = value.ravel()[start : start + size].reshape(self.values[part].shape)

    def views_of(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(part for name in names for part in self._views.get(name, ())) if self._views else ()

    def _compute(self, op: Op) -> None:
        inputs = {slot: self._read_slot(op, slot, names) for slot, names in op.inputs.items() if names}
        for attr in op.attrs.values():
            if attr.kind in (AttrKind.VAR, AttrKind.VARS):
                names = (attr.value,) if attr.kind == AttrKind.VAR else attr.value
                inputs[f"attr:{attr.name}"] = [self.read(name, op) for name in names]
        function = kernel_for(op.type)
        try:
            try:
                if function is None:
                    raise UnsupportedError
                results = function(Call(op, inputs, self.variables, partial(self._draw, self, op)))
            except UnsupportedError as form:
                results = foreign.run(op, self.variables, self.values, str(form))
        except (ValueError, IndexError, KeyError, TypeError) as error:
            raise RunError(f"its operands do not fit it ({error})", self.rank, op) from error
        self._store(op, results)

    def _read_slot(self, op: Op, slot: str, names: tuple[str, ...]) -> list[Array]:
        if op.type == "select_input" and slot == "X":  # the branch that did not run left no value
            return [self.values.get(name, np.empty(0)) for name in names]
        if slot.endswith(table.GRAD) and len(op.inputs) > 1 and not any(name in self.values for name in names):
            unused = all(name == NO_VARIABLE for name in names)
            others = any(n in self.values for s, given in op.inputs.items() if s.endswith(table.GRAD) for n in given)
            if unused or others:  # Paddle lets a gradient op name the gradient of an output that has none
                return []
        return [self.read(name, op) for name in names if name != NO_VARIABLE]

    def _store(self, op: Op, results: Results) -> None:
        for slot, names in op.outputs.items():
            given = results.get(slot)
            for name, value in zip(names, given if isinstance(given, list | tuple) else [given]):
                if value is not None and name != NO_VARIABLE:
                    self.write(name, np.asarray(value))

    def _demand_fit(self, op: Op, fits: bool) -> None:
        if not fits:
            raise RunError("its operands do not fit it", self.rank, op)

    def _fuse(self, op: Op) -> None:
        self._demand_fit(
            op, bool(op.input("Input") and op.output("Output")) and len(op.outputs.get("FusedOutput", ())) == 1
        )
        sources, parts, (buffer,) = op.inputs["Input"], op.outputs["Output"], op.outputs["FusedOutput"]
        if not op.attr("copy_data"):
            raise MeshpassError(f"{op} shares memory without copying, which cannot be simulated")
        values = [self.read(name, op) for name in sources]
        self.values.update(zip(parts, values))
        self._views = {name: views for name, views in self._views.items() if set(parts).isdisjoint(views)}
        try:
            *starts, end = table.offsets(op, [value.size for value in values])
        except TypeError as error:
            raise RunError(f"its attributes do not fit it ({error})", self.rank, op) from error
        # Paddle leaves the padding as it finds it, so any use of it must show.
        fused = np.full(end, np.nan if values[0].dtype.kind == "f" else 0, values[0].dtype)
        for start, value in zip(starts, values):
            fused[start : start + value.size] = value.ravel()
        self._views[buffer] = dict(zip(parts, starts))
        self.write(buffer, fused)

    def _control(self, program: Program, op: Op) -> Run:
        self._demand_fit(op, len(op.blocks) == 1)
        (block,), condition = op.blocks, op.input("Cond") or op.input("Condition") or ""
        if op.type == "while":
            for _ in range(_MOST_ITERATIONS):
                if not self.read(condition, op).item():
                    return
                yield from self.play(program, block=block)
            raise RunError(f"it has not ended after {_MOST_ITERATIONS} iterations", self.rank, op)
        if op.attr("is_scalar_condition"):
            runs = bool(self.read(condition, op).item())
        else:  # Paddle then only asks whether the inputs have elements
            runs = all(self.read(name, op).size for name in op.inputs.get("Input", ()))
        if op.type == "conditional_block":
            if runs:
                yield from self.play(program, block=block)
            return
        # The gradient block's variables shadow those outside it, and its results are then copied out.
        outside = dict(self.values)
        if runs:
            yield from self.play(program, block=block)
        inside, self.values, local = self.values, outside, program.blocks[block].vars
        for source, name in zip(op.inputs.get("Input", ()), op.outputs.get("Input" + table.GRAD, ())):
            inner = source + table.GRAD
            if runs and inner in inside and (inner in local or inside[inner] is not outside.get(inner)):
                outside[name] = inside[inner]
            elif name != NO_VARIABLE and source in outside and self.variables[source].kind == VarKind.DENSE:
                outside[name] = np.zeros_like(outside[source])
