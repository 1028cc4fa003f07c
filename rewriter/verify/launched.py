"""Train a job on this machine's devices, beside its serial program run by Paddle, and compare them."""

import os
import signal
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

from .. import ops as table
from ..analysis.memory import Timeline
from ..analysis.randomness import draws_anew, is_switched_off
from ..analysis.step import step_of
from ..errors import MeshpassError
from ..files.load import Ranks
from ..files.locate import MANIFEST
from ..files.manifest import manifest_text
from ..ir import DType, Op, Program, dtype_name
from ..syntax import format_size
from . import Programs, Settings, ShowProgress, copies, job_precision, recording, require_comparable
from .differences import LIMITS, Limits, differences, drift
from .feeds import Feeds
from .launcher import obstacle
from .recording import Recording, RunSpec, record
from .result import Verdict, ZeroGradientsError
from .split import Split, split_of
from .tolerance import NOISE_MARGIN

_PROCESS_BYTES = 250 * 10**6  # Paddle, before it holds any tensor
_STATE_COPIES = 4  # that a process has on the host while it records


def verify_launched(
    serial: Programs, job: Ranks, settings: Settings, timeout: float, progress: ShowProgress
) -> Verdict:
    """Raises MeshpassError where the two cannot be run at all."""
    manifest, ranks, first = job.manifest, job.mesh.ranks, job.programs(0)
    require_comparable(serial, first, manifest)
    split, precision = split_of(serial["main"], manifest), job_precision(job)
    main = copies.with_gradients_times(copies.without_dropout(serial["main"]), split.gain)
    step, verdict = step_of(main), Verdict(ranks, dtype_name(precision), warnings=manifest.warnings)
    feeds = Feeds(main, split.micro_batches, settings.batch, settings.seed, settings.feeds)
    if feeds.count > 1 and (fixed := feeds.fixed):
        raise MeshpassError(
            f"the first size of {fixed[0]} is fixed, so the serial program cannot take the job's {feeds.count} "
            "micro-batches at once. Export it with the batch first and open, or verify without --launch"
        )
    on_gpus, verdict.devices = _devices(ranks)
    _require_memory(main, first["main"], ranks, feeds, on_gpus)
    if any(map(copies.drops, serial["main"].all_ops())):
        verdict.note("dropout was switched off on both sides, since they would draw other masks")
    if not on_gpus and precision != DType.FLOAT32:
        verdict.note(f"{verdict.precision} was emulated, since a CPU lacks its kernels")
    if obstacle():
        verdict.note(f"the ranks' store listened on every address: there is no network namespace, as {obstacle()}")

    gradients = {gradient.parameter: gradient.name for gradient in step.gradients}
    trained = [name for gradient in step.gradients for name in gradient.state]
    factors, limits = copies.clip_factors(step), LIMITS[precision]
    spec = RunSpec([], step.loss or "", [factors], gradients, trained, settings.seed, timeout, on_gpus, limits.bits)
    spec.is_mean = split.is_mean
    with tempfile.TemporaryDirectory(prefix="meshpass-") as name:
        folder = Path(name)
        progress(0, 3, "training the serial program")
        copies.write(serial | {"main": main}, folder / "serial")
        try:
            (spec, expected), excuses = feeds.first_fit(partial(_serial_run, spec, settings.updates, folder))
        except ZeroGradientsError as error:
            verdict.cannot_tell(str(error))
            return verdict
        verdict.note(*excuses)
        verdict.note_zero_gradients([name for name in gradients if name not in expected.trained])
        progress(1, 3, f"training the job on {verdict.devices}")
        may_skip = [applied and precision == DType.FLOAT16 for applied in expected.applied]
        launched = replace(spec, factors=_copy_job(job, factors, folder / "job"), may_skip=may_skip)
        found = record(recording.job, launched, folder, ranks)
        progress(2, 3, "comparing")
        _judge(main, split, expected, found, limits, spec, folder, verdict)
    verdict.allow_for(split.caveats)
    return verdict


def _judge(
    main: Program,
    split: Split,
    serial: Recording,
    ranks: list[Recording],
    limits: Limits,
    spec: RunSpec,
    folder: Path,
    verdict: Verdict,
) -> None:
    step = step_of(main)
    found = list(differences(step, serial, ranks, limits))
    verdict.updates, verdict.tensors = len(spec.batches), len(serial.end)
    verdict.loss_error, verdict.gradient_error, verdict.state_error = (
        max((each.error for each in found if each.kind == kind and each.error < float("inf")), default=0.0)
        for kind in ("loss", "gradient", "state")
    )
    if ranks[0].skips:
        verdict.note(f"the loss scale overflowed {ranks[0].skips} times, and each skipped update was run again")
    doubts = [f"{op.type} draws other numbers on each side" for op in filter(_draws, main.all_ops())]
    verdict.mismatch = None if doubts else drift(spec.loss, serial, ranks, limits)
    past = [each for each in found if each.error > getattr(limits, each.kind)]
    if verdict.mismatch or not past:
        return
    if doubts := doubts + split.batch_norm:
        verdict.cannot_tell(
            f"{past[0].tensor} differs in {past[0].when}, but a right job would differ too: {doubts[0].rstrip('.')}. "
            "`verify` without --launch can compare the two"
        )
        return
    noise: dict[tuple[str, str], float] = {}
    for run in record(recording.noisy_serial, spec, folder):
        for each in differences(step, serial, [run], limits):
            noise[each.when, each.tensor] = max(each.error, noise.get((each.when, each.tensor), 0.0))
    wrong = next((each for each in past if each.error > NOISE_MARGIN * noise[each.when, each.tensor]), None)
    worst = max(past, key=lambda each: each.error)
    if wrong is not None:
        verdict.mismatch = wrong.mismatch()
    elif worst.error > limits.ceiling:
        verdict.cannot_tell(
            f"{worst.tensor} is off by {worst.error:.0%}. Rounding does the like to the serial program, but excuses "
            f"no more than {limits.ceiling:.0%}. Try fewer --updates, a larger --batch, or real --feeds"
        )
    else:
        verdict.note(f"errors up to {worst.error:.2g} passed, as rounding does the like to the serial program")


def _draws(op: Op) -> bool:
    return draws_anew(op) or (table.row(op.type).is_random and not is_switched_off(op))


def _serial_run(spec: RunSpec, updates: int, folder: Path, feeds: Feeds) -> tuple[RunSpec, Recording]:
    spec = replace(spec, batches=list(map(feeds.batch, range(updates))), settings=feeds.settings)
    (found,) = record(recording.serial, spec, folder)
    if not found.trained:
        raise ZeroGradientsError
    if not any(found.applied):
        raise MeshpassError("the serial program's updates moved nothing, so nothing was verified. Raise --updates")
    return spec, found


def _copy_job(job: Ranks, factors: list[str], folder: Path) -> list[list[str]]:
    """Returns the factors that each rank computes."""
    computed = []
    for rank in range(job.mesh.ranks):
        programs = job.programs(rank)
        if "startup" not in programs:
            raise MeshpassError(f"rank {rank} has no startup. Write the job again")
        main = copies.without_dropout(programs["main"])
        computed.append(sorted({name for op in main.all_ops() for name in op.writes}.intersection(factors)))
        place = folder / f"rank{rank}" if job.mesh.ranks > 1 else folder
        copies.write(copies.exposing(programs | {"main": main}, computed[-1]), place)
    if job.manifest.exists:
        (folder / MANIFEST).write_text(manifest_text(job.manifest))
    return computed


def _devices(ranks: int) -> tuple[bool, str]:
    """Whether they are GPUs, and what to call them."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from ..runtime.backend import gpu_count, paddle
    except ImportError as error:
        if error.name != "paddle":
            raise
        raise MeshpassError(f"{error}. Without --launch, verify needs no Paddle") from None
    if callable(handler := signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, handler)  # Paddle's import installs its own, which would leave the ranks running
    if 0 < (gpus := gpu_count()) < ranks:
        raise MeshpassError(
            f"the job has {ranks} ranks, and Paddle has GPUs for {gpus}. Verify the same passes on a smaller mesh, "
            "or set CUDA_VISIBLE_DEVICES to an empty value to run on the CPU"
        )
    kind = ("GPU", "GPUs") if gpus else ("CPU process", "CPU processes")
    return gpus > 0, f"{ranks} {kind[ranks > 1]}, with Paddle {paddle.__version__}"


def _require_memory(serial: Program, rank: Program, ranks: int, feeds: Feeds, on_gpus: bool) -> None:
    """Of the host. A GPU that runs out says so itself, where the host would end some process without a word."""
    whole = Timeline(serial, feeds.samples * feeds.count)
    recorded = _PROCESS_BYTES + _STATE_COPIES * sum(whole.state.values())
    tensors = 0 if on_gpus else max(whole.peak(), ranks * Timeline(rank, feeds.samples).peak())
    needed = (ranks + 1) * recorded + tensors
    if hasattr(os, "sysconf") and needed > (there := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise MeshpassError(
            f"this job would take about {format_size(needed)}, and this machine has {format_size(there)}. Nothing was "
            "verified. Verify the same passes on fewer layers, ranks or samples"
        )
