"""`meshpass apply`."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from meshpass.errors import MeshpassError

from .shared import (
    batch_option,
    cluster_option,
    format_option,
    full_option,
    max_memory_option,
    require_stat_alone,
    say,
    startup_option,
)

if TYPE_CHECKING:
    from meshpass.costs.cluster import Cluster
    from meshpass.emit.lowered import Lowered
    from meshpass.files.recipe import Recipe
    from meshpass.ir.job import Job
    from meshpass.verify.result import Verdict

    from .comparable import Measured
    from .render.progress import Progress
    from .render.report import Report

_MOST_STALE = 10


@click.command(short_help="Run passes on a program, and write a job.")
@click.argument("program")
@startup_option
@click.option("--mesh", metavar="AXIS=SIZE,...", help="The mesh of ranks, as in dp=4,mp=2. dp splits the batch.")
@click.option("--shard", "shards", metavar="GLOB=SPEC", multiple=True, help="Split variables, as in '*.up.w=-,mp'.")
@click.option("-p", "--pass", "specs", metavar="PASS[:KEY=VALUE,...]", multiple=True, help="A pass. They run in order.")
@click.option("--recipe", type=Path, metavar="FILE", help="A TOML file with the mesh, the shards and the passes.")
@click.option("-o", "--out", type=Path, metavar="OUT", help="A job folder, or one .pdmodel, .pbtxt or .json file.")
@click.option("--force", is_flag=True, help="Replace an earlier output or report.")
@click.option("--rank", type=int, help="Write and show this rank alone.")
@click.option(
    "--target",
    type=click.Choice(["current", "legacy"], case_sensitive=False),
    default="current",
    help="legacy names collectives c_*, for Paddle before 2.6.",
)
@click.option("--diff", "show_diff", is_flag=True, help="Show the changes. This is the default without -o.")
@full_option
@click.option("--stat", is_flag=True, help="Show only the counts by pass, and the costs.")
@click.option("--report", type=Path, metavar="FILE", help="Also write a report: .md, .html, .json or .txt.")
@batch_option
@max_memory_option
@cluster_option()
@click.option("--verify", is_flag=True, help="Simulate the job beside PROGRAM first, and write it only if they agree.")
@click.option("--strict", is_flag=True, help="Write no job, and exit with 1, if there is a warning.")
@click.option("--check", is_flag=True, help="Write no job, and exit with 1 if OUT is out of date.")
@click.option("--timing", is_flag=True, help="Say how long each pass and each other stage took.")
@format_option("markdown", "html")
def apply(**arguments: Any) -> None:
    """Run passes on PROGRAM, and write the job that results.

    \b
    Example:
      meshpass apply example:gpt --mesh dp=4 -p data-parallel -p gradient-merge:steps=4 -o job
    """
    from meshpass.files.recipe import gather

    given = _Apply(**arguments)
    plan = gather(given.recipe, given.mesh, given.shards, given.specs)
    replace(given, batch=given.batch or plan.batch).run(plan)


@dataclass(frozen=True)
class _Apply:
    program: str
    startup: str | None
    mesh: str | None
    shards: tuple[str, ...]
    specs: tuple[str, ...]
    recipe: Path | None
    out: Path | None
    force: bool
    rank: int | None
    target: Literal["current", "legacy"]
    show_diff: bool
    full: bool
    stat: bool
    report: Path | None
    batch: int | None
    max_memory: int | None
    cluster: "Cluster | None"
    verify: bool
    strict: bool
    check: bool
    timing: bool
    output_format: str

    def run(self, plan: "Recipe") -> None:
        from meshpass.driver import rewrite
        from meshpass.emit.lowered import Lowered
        from meshpass.files.load import load_job
        from meshpass.files.save import require_rank

        from .budget import cost_notes
        from .render.progress import Progress

        self._require_outputs()
        with Progress() as progress:
            progress.stage("reading")
            before = load_job(self.program, self.startup)
            if os.environ.get("MESHPASS_STAGES") == "1":
                from .stages import print_stages

                print_stages(before)
            job = rewrite(before, plan.passes, plan.mesh, plan.shards, progress.stage, self.batch)
            progress.stage("lowering")
            lowered = Lowered(job, self.target)
            require_rank(lowered.ranks, self.rank)
            progress.stage("measuring")
            costs, notes = self._costs(before, lowered), list(lowered.notes)
            failures, passed = self._judged(costs, lowered)
            verdict = _verified(before, lowered, self.out, progress) if self.verify else None
            if verdict is not None:
                _record(verdict, before, failures, passed)
            if self.out is not None:
                progress.stage("checking the output" if self.check else "writing")
                self._deliver(lowered, self.out, notes, failures, passed)
            progress.stage("comparing")
            with_costs = bool(plan.passes) or self.stat or (self.batch, self.max_memory, self.cluster) != (None,) * 3
            notes += [*costs.notes(), *cost_notes(costs.after, self.batch)] if with_costs else []
            report = self._report(before, lowered, costs, notes)
        self._show(
            replace(report, failures=tuple(failures), passed=() if failures else tuple(passed)), with_costs, verdict
        )
        if self.timing:
            for title, seconds in progress.seconds():
                say("timing", f"{seconds:7.3f} s  {title}")
        self._conclude(failures, lowered.ranks)
        undecided = verdict is not None and verdict.mismatch is None and verdict.doubt is not None
        raise SystemExit(2 if undecided and len(failures) == 1 else 1 if failures else 0)

    def _judged(self, costs: "Measured", lowered: "Lowered") -> tuple[list[str], list[str]]:
        """What failed, and what passed."""
        from .budget import over_budget, within_budget

        failures, passed = [], []
        if excess := over_budget(costs.after, self.batch, self.max_memory):
            failures.append(excess)
        elif self.max_memory is not None:
            passed.append(within_budget(costs.after, self.max_memory))
        if self.strict and lowered.job.warnings:
            failures.append("--strict allows no warning")
        elif self.strict:
            passed.append("there is no warning")
        return failures, passed

    def _deliver(self, lowered: "Lowered", out: Path, notes: list[str], failures: list[str], passed: list[str]) -> None:
        from meshpass.files.save import save_job
        from meshpass.files.stale import stale_files

        if not self.check and not failures:
            notes += save_job(lowered, out, force=self.force, rank=self.rank)
        elif self.check and (stale := stale_files(lowered, out, self.rank)):
            if rest := stale[_MOST_STALE:]:
                stale[_MOST_STALE:] = [f"and {len(rest):,} more"]
            failures.append("\n".join([f"{out} is out of date. Run this with --force in place of --check", *stale]))
        elif self.check:
            passed.append(f"{out} is up to date")

    def _show(self, report: "Report", with_costs: bool, verdict: "Verdict | None") -> None:
        from meshpass.text import printable

        from .render.report import print_report, say_notes
        from .report_file import write_report
        from .verify import print_verdict, verdict_details, verdict_json, verdict_line

        document = report
        if verdict is not None:  # a document is read away from the terminal, so it holds the outcome itself
            notes = verdict_line(verdict), *report.notes
            document = replace(report, notes=notes, extra={"verify": verdict_json(verdict)})
        if self.report is not None:
            write_report(document, self.report, self.force)
        listed = self.output_format != "terminal" or self.show_diff or self.full or not (self.out or self.report)
        if verdict is not None and self.output_format == "terminal" and report.passed:
            # The head has this verdict, so its details go there too, and nothing is left to say of it at the end.
            details = {verdict_line(verdict): [*map(printable, verdict_details(verdict))]}
            passed = tuple("\n".join([text, *details.get(text, ())]) for text in report.passed)
            document = report = replace(report, passed=passed, notes=(*report.notes, *verdict.notes))
            verdict = None
        print_report(document, self.output_format, ops=listed and not self.stat, tables=with_costs)
        say_notes(report, self.output_format)
        if verdict is not None and self.output_format == "terminal":
            print_verdict(verdict)

    def _require_outputs(self) -> None:
        from meshpass.files.save import require_writable

        from .report_file import require_report

        listings = {"--diff": self.show_diff, "--full": self.full and self.report is None}
        require_stat_alone(self.stat, self.output_format, listings)
        if self.check and self.out is None:
            raise MeshpassError("--check needs -o, the stored output to compare with")
        if self.out is not None and not self.check:
            require_writable(self.out, self.force)
        elif self.force and self.report is None:
            raise MeshpassError(f"--force has nothing to replace {'with --check' if self.check else 'without -o'}")
        if self.report is not None:
            require_report(self.report, self.force, self.out, [self.program, self.startup, self.recipe])

    def _costs(self, before: "Job", lowered: "Lowered") -> "Measured":
        from meshpass.costs import costs_of
        from meshpass.emit.lowered import Lowered

        from .comparable import measure_both

        # Measuring the startup program takes time, so that is done only where it is judged or recorded.
        wanted = self.max_memory is not None or self.report is not None or self.output_format != "terminal"
        return measure_both(
            (Lowered(before), lowered),
            (None, self.rank),
            lambda side, only: costs_of(side, self.batch or 1, only, with_startup=wanted, cluster=self.cluster),
            keep_second=True,  # --max-memory judges the job as it is written
        )

    def _report(self, before: "Job", lowered: "Lowered", costs: "Measured", notes: list[str]) -> "Report":
        from meshpass.diffing import compare

        from .render.report import Report

        rank, added = self.rank or 0, lowered.job.pipeline[len(before.pipeline) :]
        difference = compare(
            before.programs, lowered.programs(rank), partial(lowered.explain_removed, rank=rank), derived=True
        )
        after = "its rewrite" if self.out is None else str(self.out)
        return Report(self.program, after, difference, rank, lowered.manifest, added, costs, tuple(notes), self.full)

    def _conclude(self, failures: list[str], ranks: int) -> None:
        from .render.report import head_is_in_view

        shown, in_view = f"rank {self.rank or 0} of {ranks}", head_is_in_view(self.output_format)
        if self.report is not None:
            say("wrote", str(self.report))
        for whole in failures:
            failure = whole.partition("\n")[0] if in_view else whole
            say("error", failure if self.check or self.out is None else f"{failure}, so {self.out} was not written")
        if failures:
            return
        if self.out is None:
            say("note", f"no job was written; add -o OUT{f'. This is {shown}' if ranks > 1 else ''}")
        elif self.check:
            if not in_view:
                say("note", f"{self.out} is up to date")
        elif ranks == 1 or self.rank is not None:
            say("wrote", f"{self.out}{f', {shown}' if ranks > 1 else ''}")
        else:
            say("wrote", f"{self.out}, {ranks} ranks")


def _record(verdict: "Verdict", before: "Job", failures: list[str], passed: list[str]) -> None:
    from meshpass.analysis.interface import is_training

    from .verify import verdict_line

    acts = "train" if is_training(before.main) else "compute"
    if verdict.mismatch is not None:
        failures.append(f"the rewrite does not {acts} as the original does")
    elif verdict.doubt is not None:
        failures.append(f"--verify cannot tell whether the rewrite {acts}s as the original does")
    else:
        passed.append(verdict_line(verdict))


def _verified(before: "Job", lowered: "Lowered", out: Path | None, progress: "Progress") -> "Verdict":
    from meshpass.files.save import AsWritten
    from meshpass.verify import Settings, verify
    from meshpass.verify.inference import are_models, verify_rewrite

    progress.stage("verifying")
    if lowered.ranks == 1 and are_models(before.main, lowered.job.main):
        return verify_rewrite(before, lowered, out, progress.show)
    return verify(before.programs, AsWritten(lowered), Settings(), progress.show)
