"""`meshpass verify`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshpass.errors import MeshpassError

from .shared import format_option, print_json, say, startup_option

if TYPE_CHECKING:
    from meshpass.files.load import Stored
    from meshpass.ir import Program
    from meshpass.ir.job import Job
    from meshpass.verify.result import Verdict

    from .render.progress import Progress

_TIMEOUT = 600


@click.command(short_help="Run a rewrite beside its original, and compare them.")
@click.argument("serial")
@click.argument("job")
@startup_option
@click.option("--feeds", type=Path, metavar="FILE.npz", help="Batches by feed name, each [step, batch, ...].")
@click.option("--updates", type=click.IntRange(2, 1000), default=3, show_default=True, help="Updates to compare.")
@click.option(
    "--batch",
    type=click.IntRange(1),
    help="Size of a made-up batch, if it is open.  [default: 4, or 2 for inference]",
)
@click.option("--seed", type=click.IntRange(0), default=0, help="For the made-up batches and the random ops.")
@click.option("--launch", is_flag=True, help="Train both on Paddle, the job on this machine's GPUs or CPU.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 10**6),
    metavar="SECONDS",
    help=f"With --launch, the time that each side may take.  [default: {_TIMEOUT}]",
)
@format_option()
def verify(
    serial: str, job: str, startup: str | None, launch: bool, timeout: int | None, output_format: str, **options: Any
) -> None:
    """Train SERIAL and every rank of JOB for a few updates in numpy, and compare them.

    It compares the loss, the gradients that reach the update, and every parameter, moment and statistic.
    With --launch, Paddle trains them instead, and the ranks are real processes.

    Two inference models are run with their weights on the same inputs, and the outputs that they share are compared.

    Exits with 0 if the two are equal, with 1 at the first difference, and with 2 if it cannot tell.
    """
    from meshpass.files.load import Stored
    from meshpass.verify.inference import are_models

    from .render.progress import Progress

    if timeout is not None and not launch:
        raise MeshpassError("--timeout has no effect without --launch")
    given = {name: value for name, value in options.items() if value is not None}
    if "feeds" in given and "batch" in given:
        raise MeshpassError("--batch has no effect with --feeds, which brings its own batches")
    original = Stored(serial, startup)
    if original.ranks > 1:
        raise MeshpassError(f"{serial} is a job of {original.ranks} ranks. The serial program comes first")
    written = Stored(job)
    with Progress() as progress:
        progress.stage("reading")
        programs = original.programs(0)
        others = written.programs(0) if written.ranks == 1 else None
        if others is not None and are_models(programs["main"], others["main"]):
            verdict = _of_models((serial, original.job(programs)), (job, written.job(others)), given, progress)
        else:
            verdict = _of_job(programs, written, given, (timeout or _TIMEOUT) if launch else None, progress)
            made_from, recorded = (side.manifest.source and side.manifest.source.sha256 for side in (written, original))
            if made_from and made_from != (recorded or original.sha256()):
                verdict.note(
                    f"the job was not written from these files of {serial}. They may differ where no update shows it"
                )
    if output_format == "json":
        print_json(verdict_json(verdict))
    else:
        for warning in verdict.warnings:
            say("warning", warning)
        print_verdict(verdict)
    raise SystemExit(verdict.outcome.value)


def _of_job(
    serial: "dict[str, Program]", job: "Stored", given: dict[str, Any], timeout: int | None, progress: "Progress"
) -> "Verdict":
    """With a `timeout`, the two are launched."""
    from meshpass.verify import Settings
    from meshpass.verify import verify as simulate
    from meshpass.verify.launched import verify_launched

    if timeout is None:
        return simulate(serial, job, Settings(**given), progress.show)
    return verify_launched(serial, job, Settings(**given), timeout, progress.show)


def _of_models(a: "tuple[str, Job]", b: "tuple[str, Job]", given: dict[str, Any], progress: "Progress") -> "Verdict":
    from meshpass.verify import Settings
    from meshpass.verify.inference import BATCH, Model, verify_models

    source = click.get_current_context().get_parameter_source
    for option in ("launch", "updates"):
        if source(option) is not click.core.ParameterSource.DEFAULT:
            raise MeshpassError(f"--{option} is for training, and {a[0]} has no backward pass")
    return verify_models(Model(*a), Model(*b), Settings(**{"batch": BATCH, **given}), progress.show)


def verdict_line(verdict: "Verdict") -> str:
    from meshpass.verify.inference.result import ModelVerdict

    if verdict.mismatch is not None:
        return f"mismatch in {verdict.mismatch.when}"
    if verdict.doubt is not None:
        return f"cannot tell: {verdict.doubt}"
    if isinstance(verdict, ModelVerdict):
        return f"verified: the two models give the same outputs ({verdict.precision})"
    ranks = f"{verdict.ranks} ranks" if verdict.ranks > 1 else "1 rank"
    line = f"verified: the job trains as the serial program does ({ranks}, {verdict.precision})"
    return f"{line}, but {verdict.by_micro_batch}" if verdict.by_micro_batch else line


def verdict_json(verdict: "Verdict") -> dict[str, Any]:
    from meshpass.analysis.source import source_line
    from meshpass.diffing import op_text
    from meshpass.verify.inference.result import ModelVerdict

    found, mismatch = verdict.mismatch, None
    if found is not None:
        op, line = (op_text(found.op), source_line(found.op)) if found.op else (None, None)
        where = {"when": found.when, "tensor": found.tensor, "rank": found.rank}
        mismatch = {**where, "op": op, "source": line, "problem": found.problem}
    errors = {"loss": verdict.loss_error, "gradient": verdict.gradient_error, "state": verdict.state_error}
    measured: dict[str, Any] = {"updates": verdict.updates, "errors": errors}
    if isinstance(verdict, ModelVerdict):
        # JSON has no infinity, which is the error where shapes differ or a value overflows.
        outputs = [
            each._asdict() | {"error": each.error if math.isfinite(each.error) else None} for each in verdict.outputs
        ]
        measured = {"precision": verdict.precision, "runs": verdict.runs, "inputs": verdict.inputs, "outputs": outputs}
    return {
        "ok": found is None and verdict.doubt is None,
        "verdict": verdict.outcome.name.lower(),
        "summary": verdict_line(verdict),
        "reason": verdict.doubt if found is None else None,
        **measured,
        "mismatch": mismatch,
        "notes": verdict.notes,
        "warnings": list(verdict.warnings),
    } | ({"devices": verdict.devices} if verdict.devices else {})


def verdict_details(verdict: "Verdict") -> list[str]:
    """The lines under the verdict. They are not yet printable."""
    from meshpass.verify.inference.result import ModelVerdict

    if (mismatch := verdict_json(verdict)["mismatch"]) is not None:
        facts = {key: mismatch[key] for key in ("tensor", "rank", "op", "source", "problem")}
        facts["ran on"] = verdict.devices or None
        return [f"{key:8} {value}" for key, value in facts.items() if value is not None]
    lines = [f"ran on {verdict.devices}"] if verdict.devices else []
    if isinstance(verdict, ModelVerdict) and verdict.runs:
        inputs = ", ".join(f"{name} {shape}" for name, shape in verdict.inputs.items()) or "no inputs"
        lines.append(f"{verdict.runs} run{'s' * (verdict.runs > 1)} on {inputs}")
        lines += [f"{each.b}: relative error {each.error:.1e}, limit {each.limit:.0e}" for each in verdict.outputs]
    if verdict.updates:
        lines.append(f"compared {verdict.updates} updates of {verdict.tensors} tensors")
        lines.append(
            f"largest relative error: loss {verdict.loss_error:.1e}, gradient {verdict.gradient_error:.1e}, "
            f"state {verdict.state_error:.1e}"
        )
        if verdict.overflows and not verdict.doubt:
            lines.append("a step that overflows changes nothing, and training goes on after it")
    return lines


def print_verdict(verdict: "Verdict") -> None:
    from meshpass.text import printable

    from .render.lines import Page

    for note in verdict.notes:
        say("note", note)
    page = Page()
    page.line(printable(verdict_line(verdict)), "old" if verdict.mismatch is not None or verdict.doubt else "new")
    for line in verdict_details(verdict):
        page.line(f"  {printable(line)}")
