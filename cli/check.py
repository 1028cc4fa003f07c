"""`meshpass check`."""

from typing import TYPE_CHECKING, Any

import click

from .shared import format_option, print_json, say, startup_option

if TYPE_CHECKING:
    from meshpass.check import CheckResult
    from meshpass.check.finding import Finding

_MOST_SHOWN = 50


@click.command(short_help="Find faults in a program or job, without running it.")
@click.argument("program")
@startup_option
@click.option("--rank", type=int, help="Check this rank of a job alone.")
@format_option()
def check(program: str, startup: str | None, rank: int | None, output_format: str) -> None:
    """Check the structure, dtypes, shapes, layouts, collectives, gradients and state of PROGRAM or a job.

    Repeats the warnings that a job was written with. Exits with 1 if there is an error.
    """
    from meshpass.check import check as find_faults
    from meshpass.files.load import Stored
    from meshpass.files.save import require_rank
    from meshpass.text import printable

    from .render.progress import Progress

    stored = Stored(program, startup, shares_ops=True)
    require_rank(stored.ranks, rank)
    ranks = range(stored.ranks) if rank is None else [rank]
    with Progress() as progress:
        report = find_faults(stored, ranks, progress.show)
    unknown = sorted(map(printable, report.unknown))
    findings = sorted(report.findings.values(), key=lambda finding: finding.diagnostic.severity)
    warnings = stored.manifest.warnings
    if output_format == "json":
        entries, said = [*map(_entry, findings)], {"notes": report.notes, "warnings": list(warnings)}
        print_json({"ok": not report.count("error"), "findings": entries, "unknown_ops": unknown, **said})
    else:
        for note in report.notes:
            say("note", note)
        if unknown:
            say("note", f"dtypes and shapes were not checked for ops outside the op table: {', '.join(unknown)}")
        for warning in warnings:
            say("warning", warning)
        _print(report, findings, len(ranks), len(warnings))
    if report.count("error"):
        raise SystemExit(1)


def _entry(finding: "Finding") -> dict[str, Any]:
    from meshpass.analysis.source import source_line
    from meshpass.diffing import op_text
    from meshpass.text import printable

    diagnostic, op = finding.diagnostic, finding.diagnostic.op
    source = None if op is None else source_line(op)
    return {
        "severity": diagnostic.severity,
        "rule": diagnostic.rule,
        "ranks": finding.ranks,
        "program": finding.program,
        "op": None if op is None else op_text(op),
        "source": source and printable(source),
        "message": printable(f"{'the program' if op is None else op.type} {diagnostic.message}"),
    }


def _print(report: "CheckResult", findings: "list[Finding]", ranks: int, repeated: int) -> None:
    """`repeated` counts the warnings that the job was written with."""
    from meshpass.text import counted

    from .render.lines import Page
    from .render.ranges import ranges_text

    page = Page()
    for entry in map(_entry, findings[:_MOST_SHOWN]):
        where = f"{'ranks' if entry['ranks'][1:] else 'rank'} {ranges_text(entry['ranks'])}, {entry['program']}"
        style = "old" if entry["severity"] == "error" else "changed"
        page.line(f"{entry['severity']} [{entry['rule']}] {where}: {entry['message']}", style)
        for detail in filter(None, (entry["op"], entry["source"])):
            page.code(("plain", " "), 0, [("plain", detail)])
    if len(findings) > _MOST_SHOWN:
        page.line(f"...and {len(findings) - _MOST_SHOWN} more, which --format json lists")
    totals = f"{counted(report.count('error'), 'error')}, {counted(report.count('warning') + repeated, 'warning')}"
    checked = f"{counted(report.ops, 'op')} on {counted(ranks, 'rank')}"
    page.line(f"{totals} in {checked}", "old" if report.count("error") else "new")
