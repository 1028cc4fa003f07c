"""Run the forward pass on samples, and find the ops that half precision would spoil."""

from pathlib import Path

import numpy as np

from ...analysis.liveness import names_used, with_inner_ops
from ...analysis.phases import Phase
from ...analysis.step import Step
from ...errors import MeshpassError
from ...ir import Op, dtype_name
from ...ir.attrs import RECOMPUTED
from ...ir.edit import Edit
from ...ir.job import Job
from ...simulate.machine import RunError
from ...simulate.samples import Batch, batches_of, feed_variables, read_arrays
from ...simulate.single import Values, foreign_types, ops_for, run_once
from ...text import elided
from .gauge import Gauge
from .policy import Policy

_MOST_NOTES = 10


def calibrate(edit: Edit, step: Step, policy: Policy, path: Path) -> dict[Op, str]:
    """The ops that `policy` has in half and that must stay fp32, each with the reason."""
    job = edit.job
    if any(any(var.layout.dims) for var in job.main.vars.values()):
        raise MeshpassError("calibrate runs the whole model, and this one is already split. Put amp before that pass")
    ops = [op for op in job.main.ops if policy.serves or step.phase[op] is Phase.FORWARD or RECOMPUTED in op.attrs]
    used = names_used(with_inner_ops(job.main, ops))
    batches = _samples(job, used, path)
    gauge = Gauge(policy)
    try:
        foreign_types(job.main, ops)
        state = _state(edit, used)
        for batch in batches:
            gauge.start()
            run_once(job.main, ops, state | batch, keep=(), before=gauge.before, after=gauge.after)
    except RunError as error:
        raise MeshpassError(f"the program cannot run the samples in {path}: at {error.op}, {error}") from error
    _report(edit, policy, gauge, ops, len(batches))
    return {op: why for op, why in gauge.reasons.items() if op not in policy.forced}


def _samples(job: Job, used: set[str], path: Path) -> list[Batch]:
    batches = batches_of(read_arrays(path), [var for var in feed_variables(job.main) if var.name in used], path)
    for name in (name for batch in batches for name, values in batch.items() if np.isnan(values).any()):
        raise MeshpassError(f"{name} in {path} holds NaN, so nothing can be measured on it")
    return batches


def _state(edit: Edit, used: set[str]) -> Values:
    """The saved weights, and for any others what startup gives."""
    job = edit.job
    saved = {} if job.weights is None else job.weights.tensors()
    needed = {v.name for v in job.main.all_vars() if v.is_state_tensor and v.name in used}
    state, unsaved = {name: saved[name].whole() for name in needed & saved.keys()}, needed - saved.keys()
    if unsaved:
        state = run_once(job.startup, ops_for(job.startup, unsaved), {}, keep=unsaved) | state
        if missing := sorted(needed - state.keys()):
            raise MeshpassError(
                f"calibrate needs the values of {elided(missing)}. "
                "Put NAME.pdiparams beside the program, or give its startup with --startup"
            )
    if not saved and unsaved:
        edit.note("calibrate used initial weights. Training may make the values larger")
    return state


def _report(edit: Edit, policy: Policy, gauge: Gauge, ops: list[Op], runs: int) -> None:
    half, kept = dtype_name(policy.half), []
    inner = list(with_inner_ops(edit.job.main, ops))
    for op in (op for op in inner if op in gauge.reasons):
        if op in policy.forced:
            edit.warn(f"{op} has no float32 kernel, so it runs in {half} though {gauge.reasons[op]}")
        else:
            kept.append(f"{op} stays float32: {gauge.reasons[op]}")
    measured = [op for op in inner if op in policy.in_half]
    edit.note(f"on {runs} batch{'es' * (runs > 1)}, calibrate keeps {len(kept)} of {len(measured)} half ops in float32")
    for line in kept[:_MOST_NOTES]:
        edit.note(line)
    if len(kept) > _MOST_NOTES:
        edit.note(f"--full gives the reasons for the other {len(kept) - _MOST_NOTES}")
    if unseen := [op for op in measured if op not in gauge.seen]:
        edit.note(f"no sample reaches {elided(unseen)}, so that goes to {half} unmeasured")
    if gauge.first_nan is not None:
        edit.warn(f"{gauge.first_nan} gives NaN on the samples in float32, so what follows it was not measured in full")
