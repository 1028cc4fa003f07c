"""Train a job on this machine's devices, beside its serial program run by Paddle, and compare them."""

import json
import os
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

from meshpass import ops as table
from meshpass.analysis.caveats import batch_caveats
from meshpass.analysis.memory import Timeline
from meshpass.analysis.randomness import draws_anew
from meshpass.analysis.step import step_of
from meshpass.errors import MeshpassError
from meshpass.files.load import Ranks
from meshpass.files.signals import unwinding
from meshpass.ir import DType, Op, Program
from meshpass.ir.variable import dtype_name
from meshpass.spellings import spell_size
from meshpass.verify import Programs, Progress, Settings, copies, demand_comparable, precision_of, recording, sums
from meshpass.verify.differences import LIMITS, differences, drift
from meshpass.verify.feeds import Feeds
from meshpass.verify.launcher import obstacle
from meshpass.verify.recording import Plan, Record, record
from meshpass.verify.result import UnfitBatchError, Verdict
from meshpass.verify.tolerance import NOISE_MARGIN

_PROCESS_BYTES = 250 * 10**6  # Paddle, before it holds any tensor
_STATE_COPIES = 4  # that a process has on the host while it records


def verify_launched(serial: Programs, job: Ranks, settings: Settings, timeout: float, progress: Progress) -> Verdict:
    """Raises MeshpassError where it cannot tell."""
    manifest, ranks, first = job.manifest(), job.mesh.ranks, job.programs(0)
    demand_comparable(serial, first, manifest)
    micro_steps, precision = manifest.get("micro_steps", 1), precision_of(first["main"])
    main = copies.with_gradients_times(copies.without_dropout(serial["main"]), micro_steps if sums(manifest) else 1)
    step, verdict = step_of(main), Verdict(ranks, dtype_name(precision), updates=settings.updates)
    feeds = Feeds(main, job.mesh.replicas.size * micro_steps, settings.batch, settings.seed, settings.feeds)
    fixed = [var.name for var in feeds.variables if var.shape[:1] != (-1,) and var.name not in feeds.settings]
    if feeds.parts > 1 and fixed:
        raise MeshpassError(
            f"the first size of {fixed[0]} is fixed, so the serial program cannot take the job's {feeds.parts} "
            "micro-batches at once. Export it with the batch first and open, or verify without --launch"
        )
    on_gpus, verdict.devices = _devices(ranks)
    _demand_memory(main, first["main"], ranks, feeds, on_gpus)
    if any(map(copies.drops, serial["main"].all_ops())):
        verdict.note("dropout was switched off on both sides, since they would draw other masks")
    if not on_gpus and precision != DType.FLOAT32:
        verdict.note(f"{verdict.precision} was emulated, since a CPU lacks its kernels")
    if obstacle():
        verdict.note(f"the ranks' store listened on every address: there is no network namespace, as {obstacle()}")

    gradients = {gradient.parameter: gradient.name for gradient in step.gradients}
    trained = [name for gradient in step.gradients for name in gradient.state]
    factors, bits = copies.clip_factors(step), LIMITS[precision].bits
    plan = Plan([], step.loss or "", [factors], gradients, trained, settings.seed, timeout, on_gpus, bits)
    with unwinding(), tempfile.TemporaryDirectory(prefix="meshpass-") as name:
        folder = Path(name)
        progress(0, 3, "training the serial program")
        copies.write(serial | {"main": main}, folder / "serial")
        plan, expected = _serial_run(plan, feeds, folder, verdict)
        progress(1, 3, f"training the job on {verdict.devices}")
        may_skip = [applied and precision == DType.FLOAT16 for applied in expected.applied]
        launched = replace(plan, factors=_copy_job(job, factors, folder / "job"), may_skip=may_skip)
        found = record(recording.job, launched, folder, ranks)
        progress(2, 3, "comparing")
        _judge(main, expected, found, precision, plan, folder, verdict)
    return verdict


def _judge(
    main: Program, serial: Record, ranks: list[Record], precision: DType, plan: Plan, folder: Path, verdict: Verdict
) -> None:
    step, limits = step_of(main), LIMITS[precision]
    found = list(differences(step, serial, ranks, limits))
    verdict.tensors = len(serial.end)
    verdict.loss_error, verdict.gradient_error, verdict.state_error = (
        max((each.error for each in found if each.kind == kind and each.error < float("inf")), default=0.0)
        for kind in ("loss", "gradient", "state")
    )
    if ranks[0].skips:
        verdict.note(f"the loss scale overflowed {ranks[0].skips} times, and each skipped update was run again")
    doubts = [f"{op.type} draws other numbers on each side" for op in filter(_draws, main.all_ops())]
    verdict.mismatch = None if doubts else drift(plan.loss, serial, ranks, limits)
    past = [each for each in found if each.error > getattr(limits, each.kind)]
    if verdict.mismatch or not past:
        return
    if doubts := doubts + (batch_caveats(main) if len(plan.batches[0]) > 1 else []):
        raise MeshpassError(
            f"{past[0].tensor} differs in {past[0].when}, but a right job would differ too: {doubts[0]}. "
            "Nothing was verified. `verify` without --launch can compare the two"
        )
    noise: dict[tuple[str, str], float] = {}
    for run in record(recording.noisy_serial, plan, folder):
        for each in differences(step, serial, [run], limits):
            noise[each.when, each.tensor] = max(each.error, noise.get((each.when, each.tensor), 0.0))
    wrong = next((each for each in past if each.error > NOISE_MARGIN * noise[each.when, each.tensor]), None)
    worst = max(past, key=lambda each: each.error)
    if wrong is not None:
        verdict.mismatch = wrong.mismatch()
    elif worst.error > limits.telling:
        raise MeshpassError(
            f"{worst.tensor} is off by {worst.error:.0%}, but rounding does the like to the serial program. "
            "Nothing was verified. Try fewer --updates, a larger --batch, or real --feeds"
        )
    else:
        verdict.note(f"errors up to {worst.error:.2g} passed, as rounding does the like to the serial program")


def _draws(op: Op) -> bool:
    return draws_anew(op) or (table.row(op.type).is_random and op.attr("dropout_prob") != 0 and not op.attr("is_test"))


def _serial_run(plan: Plan, usual: Feeds, folder: Path, verdict: Verdict) -> tuple[Plan, Record]:
    failures = []
    for feeds in usual.alternatives():
        plan = replace(plan, batches=list(map(feeds.batch, range(verdict.updates))), settings=feeds.settings)
        try:
            (found,) = record(recording.serial, plan, folder)
        except UnfitBatchError as error:
            failures.append(error)
            continue
        if not any(found.applied):
            raise MeshpassError("the serial program's updates moved nothing, so nothing was verified. Raise --updates")
        if feeds is not usual:
            verdict.note(feeds.excuse())
        return plan, found
    raise failures[0]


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
    if job.manifest():
        (folder / "meshpass.json").write_text(json.dumps(job.manifest()))
    return computed


def _devices(ranks: int) -> tuple[bool, str]:
    """Whether they are GPUs, and what to call them."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from meshpass.runtime.backend import gpu_count, paddle
    except ImportError as error:
        if error.name != "paddle":
            raise
        raise MeshpassError(f"{error}. Without --launch, verify needs no Paddle") from None
    if 0 < (gpus := gpu_count()) < ranks:
        raise MeshpassError(
            f"the job has {ranks} ranks, and Paddle has GPUs for {gpus}. Verify the same passes on a smaller mesh, "
            "or set CUDA_VISIBLE_DEVICES to an empty value to run on the CPU"
        )
    kind = ("GPU", "GPUs") if gpus else ("CPU process", "CPU processes")
    return gpus > 0, f"{ranks} {kind[ranks > 1]}, with Paddle {paddle.__version__}"


def _demand_memory(serial: Program, rank: Program, ranks: int, feeds: Feeds, on_gpus: bool) -> None:
    """Of the host. A GPU that runs out says so itself, where the host would end some process without a word."""
    whole = Timeline(serial, feeds.samples * feeds.parts)
    recorded = _PROCESS_BYTES + _STATE_COPIES * sum(whole.state.values())
    tensors = 0 if on_gpus else max(whole.peak(), ranks * Timeline(rank, feeds.samples).peak())
    needed = (ranks + 1) * recorded + tensors
    if hasattr(os, "sysconf") and needed > (there := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise MeshpassError(
            f"this job would take about {spell_size(needed)}, and this machine has {spell_size(there)}. Nothing was "
            "verified. Verify the same passes on fewer layers, ranks or samples"
        )
