"""Run a job beside its serial program in the simulator, and compare them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from meshpass.analysis.caveats import batch_caveats
from meshpass.analysis.demands import demand_backward, demand_dense, demand_gradients
from meshpass.analysis.step import step_of
from meshpass.errors import MeshpassError
from meshpass.files.load import Ranks
from meshpass.ir import DType, Mesh, Program
from meshpass.ir.attrs import GATE
from meshpass.ir.mesh import BATCH_AXIS
from meshpass.ir.variable import HALF, dtype_name
from meshpass.passes.gradient_merge import GradientMerge
from meshpass.registry import parse_pass
from meshpass.simulate.foreign import demand_runnable
from meshpass.simulate.machine import RunError, is_simulated
from meshpass.verify.feeds import Feeds
from meshpass.verify.names import Names
from meshpass.verify.reference import Reference
from meshpass.verify.result import Mismatch, UnfitBatchError, Verdict
from meshpass.verify.size import demand_feasible
from meshpass.verify.subject import Subject
from meshpass.verify.tolerance import TOLERANCES
from meshpass.verify.trial import Trial

Programs = dict[str, Program]
Progress = Callable[[int, int, str], None]  # stages done, stages in all, and the one that starts
Stage = tuple[str, Callable[[], None]]


@dataclass(frozen=True)
class Settings:
    updates: int = 3
    batch: int = 4  # of one micro-batch, where the file leaves it open
    seed: int = 0
    feeds: Path | None = None


def verify(serial: Programs, job: Ranks, settings: Settings, progress: Progress) -> Verdict:
    """Raises MeshpassError where it cannot tell: that is neither a pass nor a mismatch."""
    mesh, manifest, first = job.mesh, job.manifest(), job.programs(0)
    demand_comparable(serial, first, manifest)
    main, micro_steps = serial["main"], manifest.get("micro_steps", 1)
    usual = Feeds(main, mesh.sizes().get(BATCH_AXIS, 1) * micro_steps, settings.batch, settings.seed, settings.feeds)
    ranks: list[Programs] = []
    failures = []
    for feeds in usual.alternatives():
        demand_feasible(main, first["main"], mesh.ranks, micro_steps, feeds, settings.updates)
        ranks = ranks or [first, *map(job.programs, range(1, mesh.ranks))]
        try:
            verdict = _verify_on(feeds, serial, ranks, job, settings, progress)
        except UnfitBatchError as error:
            failures.append(error)
            continue
        if feeds is not usual:
            verdict.note(feeds.excuse())
        return verdict
    raise failures[0]


def _verify_on(
    feeds: Feeds, serial: Programs, ranks: list[Programs], job: Ranks, settings: Settings, progress: Progress
) -> Verdict:
    mesh, manifest, main = job.mesh, job.manifest(), serial["main"]
    micro_steps, precision = manifest.get("micro_steps", 1), precision_of(ranks[0]["main"])
    verdict = Verdict(mesh.ranks, dtype_name(precision))
    for programs in (serial, *ranks):
        _demand_kernels(programs, verdict)

    names = Names(*serial.values())
    for caveat in batch_caveats(main, averaged=not sums(manifest)) if feeds.parts > 1 else ():
        verdict.note(caveat)

    def trial(dtype: DType) -> Trial:
        rounds = dtype != DType.FLOAT32
        reference = Reference(main, serial["startup"], names, settings.seed, micro_steps, rounds)
        if reference.by_parts and feeds.parts > 1:
            verdict.note(
                "the serial program ran one micro-batch at a time, as the job does, not the whole batch at once"
            )
        subject = Subject(ranks, mesh, manifest, names, settings.seed, rounds, reference.step.statistics())
        return Trial(reference, subject, feeds, TOLERANCES[dtype], verdict, micro_steps if sums(manifest) else 1)

    stages = list(_stages(trial, precision, precision_of(main), mesh, settings.updates))
    for done, (title, stage) in enumerate(stages):
        progress(done, len(stages), title)
        try:
            with np.errstate(all="ignore"):
                stage()
        except (Mismatch, RunError) as error:
            verdict.mismatch = error if isinstance(error, Mismatch) else _mismatch(error)
            verdict.mismatch.when = title
            break
    if verdict.widened and verdict.mismatch is None:
        verdict.note(f"errors up to {verdict.widened:.2g} passed, as rounding does the like to the serial program")
    return verdict


def _stages(
    trial: Callable[[DType], Trial], precision: DType, serial: DType, mesh: Mesh, updates: int
) -> Iterator[Stage]:
    """A half-precision job runs twice. Without rounding, a small fault shows; with it, one of range does."""
    if mesh.ranks > 1:
        yield "startup, with other random values on each rank", trial(DType.FLOAT32).start_apart
    for dtype in dict.fromkeys((DType.FLOAT32, precision)):
        run = trial(dtype)
        manner = f" in {dtype_name(dtype)}" if dtype in HALF else " without rounding" if precision in HALF else ""
        yield f"startup{manner}", run.start
        for index in range(updates):
            yield f"update {index + 1}{manner}", run.update
        if dtype == DType.FLOAT32 and precision == DType.FLOAT16 != serial:
            for parameter in _to_poison(run):
                yield f"a step in which the gradient of {parameter} overflows", partial(run.overflow, parameter)
                yield "the update after an overflow", run.update


def _to_poison(trial: Trial) -> list[str]:
    """One parameter for each way of being split and owned, up to a few."""
    state = trial.subject.manifest.get("state", {})
    kinds: dict[object, str] = {}
    for gradient in trial.reference.step.gradients:
        entries = [state[name] for name in (gradient.parameter, *gradient.state) if name in state]
        axes = frozenset(axis for entry in entries for axis in entry["dims_mapping"] if axis >= 0)
        kinds.setdefault((axes, all(0 in entry["ranks"] for entry in entries)), gradient.parameter)
    return list(kinds.values())


def _mismatch(error: RunError) -> Mismatch:
    return Mismatch(str(error), next(iter(error.op.writes), None) if error.op else None, error.rank, error.op)


def sums(manifest: dict[str, Any]) -> bool:
    """Whether the job adds its micro-steps' gradients up, and does not average them."""
    merges = (parse_pass(spec) for spec in manifest.get("pipeline", ()) if spec.partition(":")[0] == GradientMerge.name)
    return any(isinstance(merge, GradientMerge) and not merge.avg for merge in merges)


def precision_of(program: Program) -> DType:
    halves = {var.dtype for var in program.all_vars()} & HALF
    return next((dtype for dtype in (DType.BFLOAT16, DType.FLOAT16) if dtype in halves), DType.FLOAT32)


def demand_comparable(serial: Programs, job: Programs, manifest: dict[str, Any]) -> None:
    step = step_of(serial["main"])
    if "startup" not in job or (not manifest and any(op.origin for op in job["main"].all_ops())):
        raise MeshpassError(
            "verify needs the whole job, not one file or rank of it. Give the folder with meshpass.json"
        )
    if "startup" not in serial or not manifest.get("has_startup", True):
        raise MeshpassError("verify needs the startup program on both sides. Give --startup, here and to apply")
    if any(GATE in op.attrs for op in serial["main"].ops):
        raise MeshpassError("the serial program is itself a rewrite with a conditional update. Give the original")
    demand_gradients(step)
    demand_backward(step)
    demand_dense(step)
    if step.loss is None or not step.optimizers:
        raise MeshpassError("the serial program has no loss or no optimizer, so there is no training to compare")
    for name, entry in manifest.get("state", {}).items():
        if entry.get("per_replica"):
            raise MeshpassError(f"each replica holds a {name} of its own, so the job has no serial counterpart")


def _demand_kernels(programs: Programs, verdict: Verdict) -> None:
    for program in programs.values():
        for block in program.blocks:
            for op in {op.type: op for op in block.ops if not is_simulated(op)}.values():
                demand_runnable(op, program.visible(block.index))
                verdict.note(f"{op.type} has no kernel here, so Paddle ran it")
