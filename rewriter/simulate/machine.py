"""One rank: its variables, and the running of its ops in file order."""

from collections.abc import Callable, Generator, Iterable, Mapping
from functools import partial

import numpy as np

from .. import ops as table
from ..errors import MeshpassError
from ..ir import NO_VARIABLE, AttrKind, Op, Program, Shape, Var, VarKind
from ..ir.attrs import VAR_KINDS
from ..ir.identity import final_gradients
from ..ir.numbers import NUMPY_TYPES, Array, rounded
from ..ops import Trait
from . import foreign
from .call import Call, Results, UnsupportedError
from .kernels import kernel_for

_IDLE = Trait.FEED, Trait.FETCH, Trait.ORDERING, Trait.RING_SETUP
_MOST_ITERATIONS = 10_000

Variables = Mapping[str, Var]
Run = Generator[tuple[Op, Array], Array, None]  # yields each collective with its input, and is sent the result
Hook = Callable[["Machine", Op], None]


class RunError(Exception):
    """The program cannot go on."""

    def __init__(self, problem: str, rank: int | None = None, op: Op | None = None) -> None:
        super().__init__(problem)
        self.rank, self.op = rank, op


def is_simulated(op: Op) -> bool:
    """Whether the op runs without Paddle, at least in its usual form."""
    built_in = _is_idle(op) or _runs_block(op) or table.has(op, Trait.FUSES) or table.row(op.type).collective
    return built_in or kernel_for(op.type) is not None


def _is_idle(op: Op) -> bool:
    return any(trait in _IDLE for trait in table.row(op.type).traits)


def _runs_block(op: Op) -> bool:
    """Of the gradient ops that do, only a branch's is simulated."""
    return table.has(op, Trait.INLINE_BLOCK) or Trait.BRANCH in table.row(op.type).traits


class Machine:
    def __init__(self, rank: int, draw: Callable[["Machine", Op, Shape], Array], *, rounds: bool) -> None:
        self.rank = rank
        self.values: dict[str, Array] = {}
        self.variables: Variables = {}  # of the block that is running
        self.before: Hook | None = None  # these two are called around each op
        self.after: Hook | None = None
        self._draw, self._rounds = draw, rounds
        self._views: dict[str, dict[str, int]] = {}  # the views of each fused buffer, and where they start

    def play(self, program: Program, ops: Iterable[Op] | None = None, block: int = 0) -> Run:
        variables = program.visible(block)
        before, after = self.before, self.after
        for op in program.blocks[block].ops if ops is None else ops:
            if _is_idle(op):
                continue
            self.variables = variables
            if _runs_block(op):
                yield from self._control(program, op)
                continue
            if before:
                before(self, op)
            if table.row(op.type).collective:
                self._require_fit(op, bool(op.reads and op.writes))
                self.write(op.writes[0], (yield op, self.read(op.reads[0], op)))
            elif table.has(op, Trait.FUSES):
                self._fuse(op)
            else:
                self.compute(op)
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
        for view, start in self._views.get(name, {}).items():
            size = self.values[view].size
            self.values[view] = value.ravel()[start : start + size].reshape(self.values[view].shape)

    def views_of(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(view for name in names for view in self._views.get(name, ()))

    def compute(self, op: Op) -> None:
        inputs = {slot: self._read_slot(op, slot, names) for slot, names in op.inputs.items() if names}
        for attr in op.attrs.values():
            if attr.kind in VAR_KINDS:
                names = (attr.value,) if attr.kind == AttrKind.VAR else attr.value
                inputs[f"attr:{attr.name}"] = [self.read(name, op) for name in names]
        function, from_paddle = kernel_for(op.type), False
        try:
            try:
                if function is None:
                    raise UnsupportedError
                results = function(Call(op, inputs, self.variables, partial(self._draw, self, op)))
            except UnsupportedError as form:
                results, from_paddle = foreign.run(op, self.variables, self.values, str(form)), True
        except (ValueError, IndexError, KeyError, TypeError, ZeroDivisionError) as error:
            raise RunError(f"its operands do not fit it ({error})", self.rank, op) from error
        self._store(op, results, from_paddle)

    def _read_slot(self, op: Op, slot: str, names: tuple[str, ...]) -> list[Array]:
        if table.has(op, Trait.SELECTS) and slot == "X":  # the branch that did not run left no value
            return [self.values.get(name, np.empty(0)) for name in names]
        if slot.endswith(table.GRAD) and len(op.inputs) > 1 and not any(name in self.values for name in names):
            unused = all(name == NO_VARIABLE for name in names)
            others = any(n in self.values for s, given in op.inputs.items() if s.endswith(table.GRAD) for n in given)
            if unused or others:  # Paddle lets a gradient op name the gradient of an output that has none
                return []
        return [self.read(name, op) for name in names if name != NO_VARIABLE]

    def _store(self, op: Op, results: Results, from_paddle: bool) -> None:
        for slot, names in op.outputs.items():
            given = results.get(slot)
            for name, value in zip(names, given if isinstance(given, list | tuple) else [given]):
                if value is None or name == NO_VARIABLE:
                    continue
                array = np.asarray(value)
                self.write(name, array)
                # Paddle declares some indices as floats, such as those of `mode`, and its kernels need the true dtype.
                if from_paddle and array.dtype != self.values[name].dtype:
                    self.values[name] = array

    def _require_fit(self, op: Op, fits: bool) -> None:
        if not fits:
            raise RunError("its operands do not fit it", self.rank, op)

    def _fuse(self, op: Op) -> None:
        has_views = bool(op.input("Input") and op.output("Output"))
        self._require_fit(op, has_views and len(op.outputs.get("FusedOutput", ())) == 1)
        sources, views, (buffer,) = op.inputs["Input"], op.outputs["Output"], op.outputs["FusedOutput"]
        if not op.attr("copy_data"):
            raise MeshpassError(f"{op} shares memory without copying, which cannot be simulated")
        values = [self.read(name, op) for name in sources]
        self.values.update(zip(views, values))
        self._views = {name: older for name, older in self._views.items() if set(views).isdisjoint(older)}
        try:
            *starts, end = table.offsets(op, [value.size for value in values])
        except TypeError as error:
            raise RunError(f"its attributes do not fit it ({error})", self.rank, op) from error
        # Paddle leaves the padding as it finds it, so any use of it must show.
        fused = np.full(end, np.nan if values[0].dtype.kind == "f" else 0, values[0].dtype)
        for start, value in zip(starts, values):
            fused[start : start + value.size] = value.ravel()
        self._views[buffer] = dict(zip(views, starts))
        self.write(buffer, fused)

    def _control(self, program: Program, op: Op) -> Run:
        self._require_fit(op, len(op.blocks) == 1)
        (block,), condition = op.blocks, op.input("Cond") or op.input("Condition") or ""
        if table.has(op, Trait.LOOP):
            for _ in range(_MOST_ITERATIONS):
                if not self.read(condition, op).item():
                    return
                yield from self.play(program, block=block)
            raise RunError(f"it has not ended after {_MOST_ITERATIONS} iterations", self.rank, op)
        if op.attr("is_scalar_condition"):
            runs = bool(self.read(condition, op).item())
        else:  # Paddle then only asks whether the inputs have elements
            runs = all(self.read(name, op).size for name in op.inputs.get("Input", ()))
        if table.has(op, Trait.BRANCH):
            if runs:
                yield from self.play(program, block=block)
            return
        # The gradient block's variables shadow those outside it, and its results are then copied out.
        outside, gradients = dict(self.values), final_gradients(program)
        if runs:
            yield from self.play(program, block=block)
        inside, self.values, local = self.values, outside, program.blocks[block].vars
        for source, name in zip(op.inputs.get("Input", ()), op.outputs.get("Input" + table.GRAD, ())):
            inner = gradients.get(source, "")
            if runs and inner in inside and (inner in local or inside[inner] is not outside.get(inner)):
                outside[name] = inside[inner]
            elif name != NO_VARIABLE and source in outside and self.variables[source].kind == VarKind.DENSE:
                outside[name] = np.zeros_like(outside[source])
