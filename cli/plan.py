"""`meshpass plan`."""

from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshpass.errors import MeshpassError

from .shared import cluster_option, format_option, print_json, say, say_all, startup_option

if TYPE_CHECKING:
    from meshpass.costs.cluster import Cluster
    from meshpass.ir.job import Job
    from meshpass.planner import Finalist, SearchResult
    from meshpass.planner.candidates import Request

_SAMPLES = click.IntRange(1, 2**32)
_PRECISIONS = click.Choice(["bfloat16", "float16", "float32"], case_sensitive=False)


@click.command(short_help="Find the fastest mesh and passes that fit a cluster.")
@click.argument("program")
@startup_option
@cluster_option(required=True)
@click.option("--global-batch", type=_SAMPLES, required=True, metavar="N", help="The samples in one update.")
@click.option("--precision", type=_PRECISIONS, help="[default: bfloat16, or float16 on a device without it]")
@click.option(
    "--headroom", type=click.IntRange(0, 99), default=20, metavar="PERCENT", help="Memory to keep free.  [default: 20]"
)
@click.option("--mesh", metavar="AXIS=SIZE,...", help="Pin any of pp, dp and mp. The others are searched.")
@click.option("--batch", type=_SAMPLES, metavar="N", help="Pin the micro-batch.")
@click.option("--sharding", type=click.IntRange(0, 3), metavar="STAGE", help="Pin the stage of ZeRO. 0 is none.")
@click.option("--accumulate", type=click.Choice(["owner", "replica"]), help="Pin this option of sharding.")
@click.option("--recompute/--no-recompute", default=None, help="Pin whether activations are replayed.")
@click.option("--vocab/--no-vocab", default=None, help="Pin this option of tensor-parallel.")
@click.option("--sequence/--no-sequence", default=None, help="Pin this option of tensor-parallel.")
@click.option("-o", "--out", type=Path, metavar="FILE.toml", help="Write the best plan as a recipe for apply.")
@click.option("--force", is_flag=True, help="Replace an earlier recipe.")
@format_option()
def plan(
    program: str,
    startup: str | None,
    cluster: "Cluster",
    global_batch: int,
    precision: str | None,
    headroom: int,
    mesh: str | None,
    out: Path | None,
    force: bool,
    output_format: str,
    **choices: Any,
) -> None:
    """Search for the mesh and the passes with which PROGRAM trains fastest on a cluster, and fits.

    \b
    Example:
      meshpass plan example:gpt --cluster 8xA100-40GB --global-batch 64 -o plan.toml
    """
    from meshpass.files.load import load_job
    from meshpass.planner import SHOWN, search
    from meshpass.planner.candidates import Request
    from meshpass.syntax import format_size

    from .render.plans import plans_json, print_plans
    from .render.progress import Progress

    _require_output(out, force, cluster)
    pinned = _pinned_axes(mesh) | {name: value for name, value in choices.items() if value is not None}
    memory = cluster.memory * (100 - headroom) // 100
    request = Request(cluster, global_batch, _precision(precision, cluster), memory, pinned)
    with Progress() as progress:
        progress.stage("reading")
        job = load_job(program, startup)
        outcome = search(job, request, progress.stage)
    best = outcome.fitting(memory)[:SHOWN]
    if output_format == "json":
        print_json(plans_json(request, outcome, best))
    elif best:
        print_plans(request, outcome, best)
    say_all(_notes(job, request, outcome), best[0].warnings if best else ())
    if not best:
        least = min(outcome.trials, key=lambda trial: trial.needs)
        say(
            "error",
            f"nothing fits in {format_size(memory)} a device. The least found is {format_size(least.needs)}, with "
            f"{least.candidate}. To keep {headroom}% free, that takes devices of "
            f"{format_size(ceil(least.needs * 100 / (100 - headroom)))}",
        )
        raise SystemExit(1)
    if out is not None:
        _write_recipe(best[0], outcome, out, force)


def _notes(job: "Job", request: "Request", outcome: "SearchResult") -> list[str]:
    from meshpass.ir import HALF
    from meshpass.planner import SHOWN

    from .budget import cost_notes

    notes = [f"left out {refusal}" for refusal in outcome.refusals[:SHOWN]]
    if request.precision == "float32" and any(var.dtype in HALF for var in job.main.vars.values()):
        notes.append("the program has values in half precision, which --precision float32 leaves as they are")
    return notes + cost_notes(outcome.trials[0].costs, None)


def _require_output(out: Path | None, force: bool, cluster: "Cluster") -> None:
    from meshpass.files.save import require_replaceable

    if out is None:
        if force:
            raise MeshpassError("--force has nothing to replace without -o")
    elif out.suffix.lower() != ".toml":
        raise MeshpassError(f"-o {out} must end in .toml, since a plan is written as a recipe")
    elif out.resolve() == Path(cluster.name).resolve():
        raise MeshpassError(f"-o {out} names the cluster's file. Choose another name")
    else:
        require_replaceable(out, force)


def _pinned_axes(text: str | None) -> dict[str, Any]:
    from meshpass.planner.candidates import AXES
    from meshpass.syntax import parse_mesh

    sizes = {} if text is None else parse_mesh(text).sizes()
    for axis in sizes.keys() - AXES:
        raise MeshpassError(f"a plan has the axes {', '.join(AXES)}, and no {axis}")
    return sizes


def _precision(given: str | None, cluster: "Cluster") -> str:
    if given == "bfloat16" and not cluster.bfloat16:
        raise MeshpassError(f"{cluster.name} has no bfloat16. Use --precision float16")
    return given or ("bfloat16" if cluster.bfloat16 else "float16")


def _write_recipe(trial: "Finalist", outcome: "SearchResult", out: Path, force: bool) -> None:
    from meshpass.files.atomic import staged
    from meshpass.files.recipe import recipe_text
    from meshpass.files.save import require_replaceable

    chosen = trial.candidate
    text = recipe_text(chosen.mesh, chosen.passes, chosen.batch if outcome.takes_batch else None)
    with staged(out, lambda: require_replaceable(out, force)) as draft:
        draft.write_text(text, encoding="utf-8")
    say("wrote", str(out))
