"""Everything that a report of a rewrite can show, and the formats that it comes in."""

import json
from dataclasses import dataclass, field
from typing import Any

import click

from meshpass.costs import Costs
from meshpass.diffing import CHANGE_KINDS, Diff, printable
from meshpass.ir.manifest import Manifest

from .lines import Page, paged
from .tables import Table, cost_table, pass_table, stage_table
from .terminal import print_diff, print_tables


@dataclass(frozen=True)
class Report:
    """Its texts are as the user or a file gave them: not yet printable, and not escaped."""

    before: str  # the names of the two sides
    after: str
    diff: Diff
    rank: int = 0  # of the second side
    manifest: Manifest = field(default_factory=Manifest)  # of the second side, if it is a job
    pipeline: tuple[str, ...] = ()  # the passes between the two sides, as -p takes them
    costs: tuple[Costs, Costs] | None = None
    notes: tuple[str, ...] = ()
    full: bool = False  # show every change, folding none
    extra: dict[str, Any] = field(default_factory=dict)  # more keys for the JSON

    @property
    def passes(self) -> list[str]:
        return [spec.partition(":")[0] for spec in self.pipeline]

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why the second side may not train as its serial program does."""
        return self.manifest.warnings

    @property
    def other_notes(self) -> list[str]:
        """The notes that are not warnings. Only the JSON lists the warnings among the notes too."""
        return [note for note in self.notes if note not in self.warnings]

    def tables(self) -> list[Table]:
        costs = [cost_table(*self.costs)] if self.costs else []
        return [pass_table(self.diff, self.passes), *costs, stage_table(self.manifest)]

    def to_json(self, ops: bool = True) -> dict[str, Any]:
        costs = {"costs": dict(zip(("before", "after"), map(Costs.to_json, self.costs)))} if self.costs else {}
        counts = [
            {"pass": name and printable(name), **{kind: tally.kinds[kind] for kind in CHANGE_KINDS}}
            for name, tally in self.diff.by_pass().items()
        ]
        listing = self.diff.to_json() if ops else {}
        said = {"notes": list(self.notes), "warnings": list(self.warnings)}
        return {**listing, "counts": counts, "rank": self.rank, **costs, **said, **self.extra}


def as_text(report: Report, output_format: str, ops: bool = True) -> str:
    """The report as json, markdown or html."""
    if output_format == "markdown":
        from .markdown import markdown

        return markdown(report, ops)
    if output_format == "html":
        from .html import html

        return html(report)
    return json.dumps(report.to_json(ops), indent=2) + "\n"


def print_report(report: Report, output_format: str, *, ops: bool, tables: bool) -> None:
    """On a terminal the tables come first, where a pager opens."""
    if output_format != "terminal":
        click.echo(as_text(report, output_format, ops).encode(), nl=False)  # UTF-8, whatever the locale
    elif ops:
        with paged() as page:
            shown = report.tables() if tables else [stage_table(report.manifest)]
            print_tables(page, *shown)
            if report.diff and any(table.rows for table in shown):
                page.line()
            print_diff(page, report.diff, full=report.full)
    elif tables:
        print_tables(Page(), *report.tables())
