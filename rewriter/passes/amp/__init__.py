"""Mixed precision: choose each op's precision, insert the casts, keep masters, scale the loss."""

from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Literal

from ... import ops as table
from ...analysis.interface import is_training
from ...analysis.requirements import require_dense, require_one_update
from ...analysis.step import step_of
from ...errors import MeshpassError
from ...ir import DType, Op, Program
from ...ir.edit import Edit
from ...ir.job import Job
from ...ir.plan import LossScaling
from ...ops import Trait
from ...syntax import matching
from ..base import Pass, option
from .casts import insert_casts
from .masters import store_in_half
from .policy import Lists, Policy
from .scaling import DYNAMIC_OPTIONS, Unscaled, scale_loss
from .unscaled import unscale_where_needed

_SCALING = LossScaling._fields


@dataclass(frozen=True)
class Amp(Pass):
    """Run matmuls, convolutions and the ops between them in half precision.

    Softmax, the loss and the whole update stay fp32. With float16 the loss is scaled, and a step that overflows
    changes no parameter or optimizer state. A program with no backward pass gets the casts alone.
    """

    name = "amp"

    dtype: Literal["float16", "bfloat16"] = option("float16", "The half type")
    level: Literal["o1", "o2"] = option("o1", "o2 also stores parameters in half, with fp32 masters for the optimizer")
    custom_white_list: tuple[str, ...] = option((), "Op types to run in half")
    custom_black_list: tuple[str, ...] = option((), "Op types to keep in fp32")
    custom_black_varnames: tuple[str, ...] = option((), "Globs of variables whose ops stay fp32")
    defer_grad_cast: bool = option(False, "Reduce gradients in half, and cast them afterwards, as o2 always does")
    init_loss_scaling: float = option(32768.0, "The first loss scale")
    use_dynamic_loss_scaling: bool = option(True, "Move the scale as steps overflow or do not")
    incr_every_n_steps: int = option(1000, "Good updates after which the scale grows", least=1)
    decr_every_n_nan_or_inf: int = option(2, "Overflows after which it shrinks", least=1)
    incr_ratio: float = option(2.0, "The factor by which it grows")
    decr_ratio: float = option(0.8, "The factor by which it shrinks")
    stop_update: bool = option(False, "Freeze the scale and its counters")
    calibrate: Path | None = option(None, "An .npz file of samples. Ops that half would spoil on them stay fp32")

    def run(self, job: Job) -> Edit:
        self._check_options()
        step = step_of(job.main)
        unscaling, dequantizing = table.types_with(Trait.UNSCALES), table.types_with(Trait.DEQUANTIZES)
        for op in job.main.all_ops():
            if op.type in unscaling or (op.origin is not None and op.origin.pass_name == self.name):
                raise MeshpassError(
                    f"the program is already in mixed precision, as {op} shows. Start from the fp32 one"
                )
            if op.type in dequantizing and self.dtype == "float16":
                raise MeshpassError(
                    f"{op} follows sums of quantised values, which overflow float16. Convert the unquantised model"
                )
        half = DType.FLOAT16 if self.dtype == "float16" else DType.BFLOAT16
        trains = is_training(job.main)
        if not trains:
            for name in (name for name in self._changed() if name in (*_SCALING, "defer_grad_cast")):
                raise MeshpassError(f"{name} has no effect on a program with no backward pass")
        elif half is DType.FLOAT16 or self.level == "o2" or self.defer_grad_cast:
            require_one_update(step)
            require_dense(step)

        scales, unscaled = half is DType.FLOAT16 and trains, Unscaled()
        lists = self._lists(job.main)
        if scales:
            # A rewrite of its own, so that the casts are chosen for the program with these ops in it.
            first = Edit(job, self.name)
            unscaled = unscale_where_needed(first, step, self.init_loss_scaling)
            if first.main:
                job = first.apply()
                step = step_of(job.main)

        edit = Edit(job, self.name)
        late = self.defer_grad_cast or self.level == "o2"
        choose = partial(Policy, job, step, half, lists, eager=self.level == "o2", late=late)
        policy, reasons = choose(unscaled.ops), dict[Op, str]()
        if self.calibrate is not None:
            from .calibration import calibrate  # the simulator is slow to import

            reasons = calibrate(edit, step, policy, self.calibrate)
            policy = choose(unscaled.ops.union(reasons))
        if not policy.in_half:
            edit.note("no op of this program can run in half precision")
        for op_type in sorted(lists.white - {op.type for op in policy.in_half}):
            why = "" if half in table.row(op_type).gpu.dtypes else f": a GPU has no {self.dtype} kernel for it"
            edit.note(f"{op_type} is on custom_white_list, but keeps its dtype{why}")
        if policy.overflowing:
            name, op = next(iter(policy.overflowing.items()))
            edit.note(
                f"{table.forward_type(op.type)} has no float32 kernel, so {name} is cast though it may become infinite "
                f"in {self.dtype}. In an attention mask, that changes only the rows that are masked whole"
            )
        if self.defer_grad_cast and any(gradient.accumulated for gradient in step.gradients):
            edit.note("defer_grad_cast has no effect on gradients that are merged: their accumulators are fp32")
        if policy.in_half and not trains and self.level == "o1":
            edit.note("the weights stay fp32, and are cast at each run. level=o2 stores them in half")
        refreshes = store_in_half(edit, step, policy) if self.level == "o2" else {}
        insert_casts(edit.main, step, policy, reasons)
        predicate: tuple[str, ...] = ()
        if scales:
            scaling = LossScaling(*(getattr(self, name) for name in _SCALING))
            edit.plan = replace(job.plan, loss_scaling=scaling)
            predicate = (scale_loss(edit, step, scaling, unscaled),)
        for op, casts in refreshes.items():
            edit.main.after(op, casts, "refresh the half parameter from its master", op.place.predicates + predicate)
        return edit

    def _changed(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]

    def _check_options(self) -> None:
        for name in self._changed():
            if self.dtype == "bfloat16" and name in _SCALING and name != "use_dynamic_loss_scaling":
                raise MeshpassError(f"{name} has no effect: bfloat16 has fp32's range and needs no loss scaling")
            if name in DYNAMIC_OPTIONS and not self.use_dynamic_loss_scaling:
                raise MeshpassError(f"{name} has no effect when use_dynamic_loss_scaling is false")
        if not 1e-30 <= self.init_loss_scaling <= 3e38:
            raise MeshpassError("init_loss_scaling must be a positive number that fits fp32")
        if not (1 < self.incr_ratio <= 3e38 and 1e-30 < self.decr_ratio < 1):
            raise MeshpassError("incr_ratio must be above 1, and decr_ratio between 0 and 1")

    def _lists(self, program: Program) -> Lists:
        types = set(map(table.forward_type, {op.type for op in program.all_ops()}))
        white, black = (
            frozenset(matching(given, types, "op type of this program"))
            for given in (self.custom_white_list, self.custom_black_list)
        )
        if white & black:
            raise MeshpassError(f"{min(white & black)} is on both custom_white_list and custom_black_list")
        for op_type in sorted(white):
            if not table.is_known(op_type) or table.row(op_type).effect is table.Effect.STATEFUL:
                raise MeshpassError(
                    f"it is not known which slots of {op_type} take half. Take it off custom_white_list"
                )
        names = (var.name for var in program.all_vars())
        return Lists(white, black, frozenset(matching(self.custom_black_varnames, names, "variable")))
