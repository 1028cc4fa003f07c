"""Everything that a report of a rewrite can show, and the formats that it comes in."""

import json
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import click

from meshpass.costs import Costs
from meshpass.diffing import CHANGE_KINDS, Diff
from meshpass.diffing.selection import Selection
from meshpass.diffing.settings import Setting, what_is_left
from meshpass.ir.manifest import Manifest
from meshpass.text import printable

from ..comparable import Measured
from ..shared import is_one_stream, say_all
from .counts import count_table, totals
from .lines import Page, paged
from .tables import Table, cost_table, settings_table, stage_table
from .terminal import print_diff, print_head, print_tables


@dataclass(frozen=True)
class Report:
    """Its texts are as the user or a file gave them: not yet printable, and not escaped."""

    before: str  # the names of the two sides
    after: str
    diff: Diff
    rank: int = 0  # of the second side
    manifest: Manifest = field(default_factory=Manifest)  # of the second side, if it is a job
    pipeline: tuple[str, ...] = ()  # the passes between the two sides, as -p takes them
    costs: Measured | None = None
    notes: tuple[str, ...] = ()
    full: bool = False  # show every change, folding none
    extra: dict[str, Any] = field(default_factory=dict)  # more keys for the JSON
    failures: tuple[str, ...] = ()  # of the checks that the user asked for
    passed: tuple[str, ...] = ()  # given only if none failed, so that a failure stands alone
    selection: Selection = field(default_factory=Selection)
    settings: tuple[Setting, ...] = ()  # those that differ, if both sides are jobs

    @property
    def passes(self) -> list[str]:
        return [spec.partition(":")[0] for spec in self.pipeline]

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why the second side may not train as its serial program does."""
        return self.manifest.warnings

    @property
    def other_notes(self) -> list[str]:
        """The notes that the head does not have. Only the JSON lists those among the notes too."""
        return [note for note in self.notes if note not in (*self.warnings, *self.passed)]

    @property
    def head(self) -> list[tuple[str, str]]:
        """What comes first in every format, each text with its label."""
        filters = [f"only the changes that fit {self.selection}"] if self.selection else []
        labelled = {"failed": self.failures, "warning": self.warnings, "passed": self.passed, "filter": filters}
        return [(label, text) for label, texts in labelled.items() for text in texts]

    @property
    def whose_ops(self) -> str:
        ranks = self.costs.after.mesh.ranks if self.costs else self.manifest.mesh.ranks
        return f"ops on rank {self.rank} of {ranks:,}" if ranks > 1 else "ops"

    @property
    def sums(self) -> str:
        """The count table in one line."""
        return f"{self.whose_ops.capitalize()}: {'; '.join(map(str, totals(self.diff)))}"

    @property
    def unexplained(self) -> str:
        return what_is_left(self.settings)

    def count_table(self) -> Table:
        return count_table(self.diff, self.passes, self.whose_ops, self.unexplained)

    def cost_table(self, brief: bool = False) -> Table:
        if self.costs is None:
            return Table([], [], range(0))
        return cost_table(self.costs.before, self.costs.after, same_size=not self.costs.unlike, brief=brief)

    def tables(self) -> list[Table]:
        return [settings_table(self.settings), self.cost_table(), self.count_table(), stage_table(self.manifest)]

    def to_json(self, ops: bool = True) -> dict[str, Any]:
        found: dict[str, Any] = {"failures": list(self.failures), "warnings": list(self.warnings), **self.extra}
        if self.selection:
            found["filters"] = self.selection.by_flag()
        if self.settings:
            found["settings"] = [{"name": s.name, "before": s.before, "after": s.after} for s in self.settings]
        found["notes"] = [*(f"failed: {failure}" for failure in self.failures), *self.notes]
        if self.costs:
            found["costs"] = _costs_json(*self.costs.as_declared)
        if self.costs and self.costs.filled and not self.costs.unlike:
            found["costs_at_one_size"] = _costs_json(self.costs.before, self.costs.after)
        found["rank"] = self.rank
        found["ops"] = {
            each.program: {"before": each.before, "after": each.after, **{k: each.kinds[k] for k in CHANGE_KINDS}}
            for each in totals(self.diff)
        }
        found["counts"] = [
            {"pass": name and printable(name), **{kind: tally.kinds[kind] for kind in CHANGE_KINDS}}
            for name, tally in self.diff.by_pass().items()
        ]
        return found | (self.diff.to_json() if ops else {})


def _costs_json(before: Costs, after: Costs) -> dict[str, Any]:
    return {"before": before.to_json(), "after": after.to_json()}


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
    """On a terminal the head and the tables come first, where a pager opens."""
    if output_format != "terminal":
        click.echo(as_text(report, output_format, ops).encode(), nl=False)  # UTF-8, whatever the locale
        return
    shown = report.tables() if tables else [stage_table(report.manifest)] if ops and report.diff else []
    has_tables, has_ops = any(table.rows for table in shown), ops and bool(report.diff)
    with paged() if ops else nullcontext(Page()) as page:
        print_head(page, report.head)
        if report.head and has_tables:
            page.line()
        print_tables(page, *shown)
        if has_ops and (report.head or has_tables):
            page.line()
        if has_ops:
            print_diff(page, report.diff, full=report.full)


def head_is_in_view(output_format: str) -> bool:
    """Whether a reader of stderr has also seen the report's head."""
    return output_format == "terminal" and is_one_stream()


def say_notes(report: Report, output_format: str) -> None:
    """On stderr. The warnings are repeated there, unless the report's head has just put them in the same place."""
    say_all(report.other_notes, () if head_is_in_view(output_format) else report.warnings)
