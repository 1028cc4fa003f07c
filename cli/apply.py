"""`meshpass apply`."""

from pathlib import Path
from typing import Literal

import click

from meshpass.cli.shared import format_option, print_json, say, startup_option
from meshpass.cli.verify import print_verdict, simulate, verdict_json
from meshpass.errors import MeshpassError


@click.command(short_help="Run passes on a program, and write a job.")
@click.argument("program")
@startup_option
@click.option("--mesh", metavar="AXIS=SIZE,...", help="The mesh of ranks, as in dp=4,mp=2. dp splits the batch.")
@click.option("--shard", "shards", metavar="GLOB=SPEC", multiple=True, help="Split variables, as in '*.up.w=-,mp'.")
@click.option("-p", "--pass", "specs", metavar="PASS[:KEY=VALUE,...]", multiple=True, help="A pass. They run in order.")
@click.option("--recipe", type=Path, metavar="FILE", help="A TOML file with the mesh, the shards and the passes.")
@click.option("-o", "--out", type=Path, metavar="OUT", help="A job folder, or one .pdmodel or .pbtxt file.")
@click.option("--force", is_flag=True, help="Replace an earlier output.")
@click.option("--rank", type=int, help="Write and show this rank alone.")
@click.option(
    "--target",
    type=click.Choice(["current", "legacy"], case_sensitive=False),
    default="current",
    help="legacy spells collectives c_*, for Paddle before 2.6.",
)
@click.option("--diff", "show_diff", is_flag=True, help="Show every change. This is the default without -o.")
@click.option("--verify", is_flag=True, help="Simulate the job beside PROGRAM first, and write it only if they agree.")
@format_option()
def apply(
    program: str,
    startup: str | None,
    mesh: str | None,
    shards: tuple[str, ...],
    specs: tuple[str, ...],
    recipe: Path | None,
    out: Path | None,
    force: bool,
    rank: int | None,
    target: Literal["current", "legacy"],
    show_diff: bool,
    verify: bool,
    output_format: str,
) -> None:
    """Run passes on PROGRAM, and write the job that results.

    \b
    Example:
      meshpass apply example:gpt --mesh dp=4 -p data-parallel -p gradient-merge:steps=4 -o job
    """
    from meshpass import pipeline
    from meshpass.diffing import compare
    from meshpass.files.load import load_job
    from meshpass.files.recipe import gather
    from meshpass.files.save import AsWritten, demand_rank, demand_writable, save_job
    from meshpass.lower.ranks import Lowered

    plan = gather(recipe, mesh, shards, specs)
    if out is not None:
        demand_writable(out, force)
    elif force:
        raise MeshpassError("--force has nothing to replace without -o")
    before = load_job(program, startup)
    lowered = Lowered(pipeline.run(before, plan.passes, plan.mesh, plan.shards), target)
    demand_rank(lowered.ranks, rank)
    notes, originals = list(lowered.notes), {"main": before.main, "startup": before.startup}
    verdict = simulate(originals, AsWritten(lowered)) if verify else None
    failed = verdict is not None and verdict.mismatch is not None
    if out is not None and not failed:
        notes += save_job(lowered, out, force=force, rank=rank)
    for note in notes:
        say("note", note)

    difference = compare(originals, lowered.programs(rank or 0), lowered.explain_removed)
    if output_format == "json":
        print_json({**difference.to_json(), "notes": notes, **({"verify": verdict_json(verdict)} if verdict else {})})
    else:
        from meshpass.cli.render.summary import print_summary
        from meshpass.cli.render.terminal import print_diff

        if show_diff or out is None:
            print_diff(difference)
        if plan.passes:
            print_summary(difference, list(dict.fromkeys(instance.name for instance in plan.passes)))
        if verdict is not None:
            print_verdict(verdict)
    if failed:
        say("error", "the rewrite does not train as the original does, so nothing was written")
        raise SystemExit(1)
    say(*_outcome(out, lowered.ranks, rank))


def _outcome(out: Path | None, ranks: int, rank: int | None) -> tuple[str, str]:
    if out is None:
        return "note", f"nothing was written; add -o OUT{f'. This is rank {rank or 0} of {ranks}' if ranks > 1 else ''}"
    if ranks == 1:
        return "wrote", str(out)
    return (
        "wrote",
        f"{out}, {ranks} ranks; the figures are rank 0's" if rank is None else f"{out}, rank {rank} of {ranks}",
    )
