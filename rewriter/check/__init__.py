"""Static checks of written files. They run no op, so the size of the model does not matter."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshpass import ops as table
from meshpass.analysis.collectives import exchange_of, group_of
from meshpass.check.collectives import Call, calls_of, collective_flaws
from meshpass.check.finding import Finding, Flaw
from meshpass.check.gradients import Sum, gradient_flaws
from meshpass.check.kernels import kernel_flaws
from meshpass.check.layouts import Layouts
from meshpass.check.manifest import manifest_flaws
from meshpass.check.operands import operand_flaws
from meshpass.check.structure import state_flaws, structure_flaws
from meshpass.ir import Mesh, Op, Program
from meshpass.ir.mesh import BATCH_AXIS
from meshpass.lower.gates import unfold

Programs = dict[str, Program]


@dataclass
class Report:
    findings: dict[object, Finding] = field(default_factory=dict)
    ops: int = 0
    unknown: set[str] = field(default_factory=set)  # op types whose dtypes and shapes could not be checked
    notes: list[str] = field(default_factory=list)

    def add(self, rank: int, program: str, flaw: Flaw) -> None:
        key = program, flaw.rule, str(flaw.op), flaw.message
        ranks = self.findings.setdefault(key, Finding(flaw, program, [])).ranks
        if rank not in ranks[-1:]:
            ranks.append(rank)

    def count(self, severity: str) -> int:
        return sum(finding.flaw.severity == severity for finding in self.findings.values())


def check(programs_of: Callable[[int], Programs], mesh: Mesh, manifest: dict[str, Any], ranks: Sequence[int]) -> Report:
    """One rank is held at a time."""
    report = Report()
    calls: dict[str, list[list[Call]]] = {"startup": [], "main": []}
    for rank in ranks:
        programs = programs_of(rank)
        for title, flaw in _Rank(rank, mesh, manifest).flaws(programs):
            report.add(rank, title, flaw)
        for title, listed in calls.items():
            listed.append(list(calls_of(programs[title])) if title in programs else [])
        for op in (op for program in programs.values() for op in program.all_ops()):
            report.ops += 1
            if not table.is_known(op.type):
                report.unknown.add(op.type)
        if rank == ranks[0] and not ("startup" in programs and manifest.get("has_startup", True)):
            report.notes.append("the model's startup is not here, so its initialisers were not checked")
    if len(ranks) == mesh.ranks > 1:
        for title, listed in calls.items():
            for rank, flaw in collective_flaws(listed, manifest.get("rings", {})):
                report.add(rank, title, flaw)
    elif mesh.ranks > 1 or any(calls["main"]):
        report.notes.append("this is one rank of a job, so its collectives were not compared with the others'")
    return report


class _Rank:
    def __init__(self, rank: int, mesh: Mesh, manifest: dict[str, Any]) -> None:
        self.rank, self.mesh, self.manifest = rank, mesh, manifest

    def flaws(self, programs: Programs) -> Iterator[tuple[str, Flaw]]:
        for title, program in programs.items():
            found = (*structure_flaws(program), *operand_flaws(program), *kernel_flaws(program))
            yield from ((title, flaw) for flaw in found)
        main, startup = programs["main"], programs.get("startup")
        if startup is not None:
            yield from (("main", flaw) for flaw in state_flaws(main, startup, self.manifest.get("has_startup", True)))
        flat = unfold(main)
        listed = manifest_flaws(programs | {"main": flat}, self.rank, self.mesh, self.manifest)
        yield from (("main", flaw) for flaw in (*self._distribution(flat), *listed))

    def _distribution(self, main: Program) -> Iterator[Flaw]:
        is_job = self.mesh.ranks > 1
        split = is_job or any(op.origin is not None and "ring_id" in op.attrs for op in main.all_ops())
        yield from Layouts(main, split).flaws(self._axes if is_job else None)
        local = {name for name, entry in self.manifest.get("state", {}).items() if entry.get("per_replica")}
        if is_job:
            yield from gradient_flaws(main, self._sum, self.mesh.sizes().get(BATCH_AXIS, 1), local)
        else:  # the groups are not known, but one ring is the same as itself
            yield from gradient_flaws(main, lambda op: Sum(op.attr("ring_id"), 1, True), None, local)

    def _group(self, op: Op) -> Sequence[int]:
        return group_of(self.manifest.get("rings", {}), op.attr("ring_id"), self.rank) or [self.rank]

    def _positions(self, op: Op, axis: str) -> frozenset[int]:
        return frozenset(map(self.mesh.span(axis).position, self._group(op)))

    def _axes(self, op: Op) -> frozenset[str]:
        return frozenset(axis for axis in self.mesh.axes if len(self._positions(op, axis)) > 1)

    def _sum(self, op: Op) -> Sum | None:
        if BATCH_AXIS not in self._axes(op):
            return None
        exchange, among = exchange_of(op), self._positions(op, BATCH_AXIS)
        received = exchange is None or exchange.root in (None, self._group(op).index(self.rank))
        return Sum(among, len(among), received)
