"""Run a job beside its serial program in the simulator, and compare them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from .. import ops as table
from ..analysis.requirements import require_backward, require_dense, require_gradients
from ..analysis.step import Step, step_of
from ..errors import MeshpassError
from ..files.load import Ranks
from ..ir import HALF, DType, Mesh, Program, dtype_name
from ..ir.attrs import PREDICATED
from ..ir.manifest import Manifest
from ..simulate.foreign import require_runnable
from ..simulate.machine import RunError, is_simulated
from .copies import clip_factors
from .draws import Draws
from .feeds import Feeds
from .reference import Method, Reference
from .result import Mismatch, Verdict, ZeroGradientsError
from .size import require_feasible
from .split import split_of
from .subject import Subject
from .tolerance import TOLERANCES
from .trial import Trial

Programs = dict[str, Program]
ShowProgress = Callable[[int, int, str], None]  # stages done, stages in all, and the one that starts
Stage = tuple[str, Callable[[], None]]


@dataclass(frozen=True)
class Settings:
    updates: int = 3
    batch: int = 4  # of one micro-batch, where the file leaves it open
    seed: int = 0
    feeds: Path | None = None


def verify(serial: Programs, job: Ranks, settings: Settings, progress: ShowProgress) -> Verdict:
    """Raises MeshpassError where the two cannot be run at all."""
    mesh, manifest, first = job.mesh, job.manifest, job.programs(0)
    require_comparable(serial, first, manifest)
    main, micro_steps = serial["main"], manifest.micro_steps
    usual = Feeds(main, mesh.replicas.size * micro_steps, settings.batch, settings.seed, settings.feeds)
    ranks = cache(lambda: [first, *map(job.programs, range(1, mesh.ranks))])

    def attempt(feeds: Feeds) -> Verdict:
        require_feasible(main, first["main"], mesh.ranks, micro_steps, feeds, settings.updates)
        return _verify_on(feeds, serial, ranks(), job, settings, progress)

    try:
        verdict, excuses = usual.first_fit(attempt)
    except ZeroGradientsError as error:
        return Verdict(mesh.ranks, dtype_name(job_precision(job)), warnings=manifest.warnings, doubt=str(error))
    verdict.note(*excuses)
    return verdict


def _verify_on(
    feeds: Feeds, serial: Programs, ranks: list[Programs], job: Ranks, settings: Settings, progress: ShowProgress
) -> Verdict:
    mesh, manifest, main = job.mesh, job.manifest, serial["main"]
    split, precision = split_of(main, manifest), _precision_of(*(programs["main"] for programs in ranks))
    verdict = Verdict(mesh.ranks, dtype_name(precision), warnings=manifest.warnings)
    for programs in (serial, *ranks):
        _require_kernels(programs, verdict)

    reference = partial(Reference, main, serial["startup"], split, feeds, settings.seed)
    method = reference(False, Method()).survey()
    _describe(method, reference(False, method).weights() is not None, verdict)

    def trial(dtype: DType) -> Trial:
        rounds = dtype != DType.FLOAT32
        subject = Subject(ranks, manifest, step_of(main), Draws(settings.seed, mesh, method.common_draws), rounds)
        return Trial(reference(rounds, method), subject, TOLERANCES[dtype], verdict)

    updates = 0 if verdict.doubt else settings.updates  # with no reference for them, startup can still be compared
    stages = list(_stages(trial, precision, _precision_of(main), mesh, updates))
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
    verdict.allow_for(split.caveats)
    return verdict


def _describe(method: Method, has_weights: bool, verdict: Verdict) -> None:
    """Says where the serial side is not simply the serial program on the whole batch."""
    if method.split_norms:
        verdict.by_micro_batch = "batch norm was compared micro-batch by micro-batch"
    if not method.whole:
        verdict.by_micro_batch = "the file fixes the batch size, so it was compared micro-batch by micro-batch"
        if not has_weights:
            verdict.cannot_tell(
                "the file fixes the batch size, and its loss is neither a mean nor a sum over the samples, so the "
                "loss of the whole batch is not known. Export it with the batch size open"
            )
    for op in method.common_draws:
        if not table.has(op, table.Trait.DRAWS_SEED):
            verdict.note(f"every micro-batch was given the one draw of {op}. In training each makes its own")
    for op in method.unmatched_draws:
        verdict.cannot_tell(f"what {op} draws for the whole batch cannot be put together from the micro-batches' draws")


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
        if not updates:
            return
        for index in range(updates):
            yield f"update {index + 1}{manner}", run.update
        yield f"update {updates}{manner}", run.require_gradients
        if dtype == DType.FLOAT32 and mesh.ranks > 1 and _clips_by_norm(run.reference.step):
            yield f"an update with gradients large enough to be clipped{manner}", run.clipped_update
        if dtype == DType.FLOAT32 and precision == DType.FLOAT16 != serial:
            for parameter in _to_poison(run):
                yield f"a step in which the gradient of {parameter} overflows", partial(run.overflow, parameter)
                yield "the update after an overflow", run.update


def _clips_by_norm(step: Step) -> bool:
    return bool(clip_factors(step) or table.having(step.update, table.Trait.CLIPS_BY_NORM))


def _to_poison(trial: Trial) -> list[str]:
    """One parameter for each way of being split and owned, up to a few."""
    state = trial.subject.manifest.state
    kinds: dict[object, str] = {}
    for gradient in trial.reference.step.gradients:
        entries = [state[name] for name in (gradient.parameter, *gradient.state) if name in state]
        axes = frozenset(axis for entry in entries for axis in entry.dims_mapping if axis >= 0)
        kinds.setdefault((axes, all(0 in entry.ranks for entry in entries)), gradient.parameter)
    return list(kinds.values())


def _mismatch(error: RunError) -> Mismatch:
    return Mismatch(str(error), next(iter(error.op.writes), None) if error.op else None, error.rank, error.op)


def _precision_of(*programs: Program) -> DType:
    halves = {var.dtype for program in programs for var in program.all_vars()} & HALF
    return next((dtype for dtype in (DType.BFLOAT16, DType.FLOAT16) if dtype in halves), DType.FLOAT32)


def job_precision(job: Ranks) -> DType:
    """A stage of a pipeline may have no half op, so one rank of each counts."""
    ranks = {job.manifest.stage_of(rank): rank for rank in range(job.mesh.ranks)}
    return _precision_of(*(job.programs(rank)["main"] for rank in ranks.values()))


def require_comparable(serial: Programs, job: Programs, manifest: Manifest) -> None:
    step = step_of(serial["main"])
    if "startup" not in job or (not manifest.exists and any(op.origin for op in job["main"].all_ops())):
        raise MeshpassError(
            "verify needs the whole job, not one file or rank of it. Give the folder with meshpass.json"
        )
    if "startup" not in serial or not manifest.has_startup:
        raise MeshpassError("verify needs the startup program on both sides. Give --startup, here and to apply")
    if any(PREDICATED in op.attrs for op in serial["main"].ops):
        raise MeshpassError("the serial program is itself a rewrite with a conditional update. Give the original")
    require_gradients(step)
    require_backward(step)
    require_dense(step)
    if step.loss is None or not step.optimizers:
        raise MeshpassError("the serial program has no loss or no optimizer, so there is no training to compare")
    for name, entry in manifest.state.items():
        if entry.per_replica:
            raise MeshpassError(f"each replica holds a {name} of its own, so the job has no serial counterpart")


def _require_kernels(programs: Programs, verdict: Verdict) -> None:
    for program in programs.values():
        for block in program.blocks:
            for op in {op.type: op for op in block.ops if not is_simulated(op)}.values():
                require_runnable(op, program.visible(block.index))
                verdict.note(f"{op.type} has no kernel here, so Paddle ran it")
