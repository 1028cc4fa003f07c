"""Static checks of written files. They run no op, so the size of the model does not matter."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from .. import ops as table
from ..emit.blocks import unfold
from ..ir import BATCH_AXIS, Mesh, Op, Program
from ..ir.manifest import Manifest, group_of
from ..ir.schedule import PIPELINE_AXIS
from ..ops import exchange_of
from .collectives import CollectiveCall, calls_of, first_divergence
from .finding import Diagnostic, Finding
from .gradients import Sum, gradient_diagnostics
from .layouts import LayoutCheck
from .manifest import manifest_diagnostics
from .operands import operand_diagnostics
from .schedule import schedule_diagnostics, scheduled_calls
from .structure import state_diagnostics, structure_diagnostics

Programs = dict[str, Program]


@dataclass
class CheckResult:
    findings: dict[object, Finding] = field(default_factory=dict)
    ops: int = 0
    unknown: set[str] = field(default_factory=set)  # op types whose dtypes and shapes could not be checked
    notes: list[str] = field(default_factory=list)

    def add(self, rank: int, program: str, diagnostic: Diagnostic) -> None:
        key = program, diagnostic.rule, str(diagnostic.op), diagnostic.message
        ranks = self.findings.setdefault(key, Finding(diagnostic, program, [])).ranks
        if rank not in ranks[-1:]:
            ranks.append(rank)

    def count(self, severity: str) -> int:
        return sum(finding.diagnostic.severity == severity for finding in self.findings.values())


def check(programs_of: Callable[[int], Programs], mesh: Mesh, manifest: Manifest, ranks: Sequence[int]) -> CheckResult:
    """One rank is held at a time."""
    report = CheckResult()
    calls: dict[str, list[list[CollectiveCall]]] = {"startup": [], "main": []}
    scheduled: list[list[CollectiveCall]] = []
    for rank in ranks:
        programs = programs_of(rank)
        checker = _Rank(rank, mesh, manifest)
        for title, diagnostic in checker.diagnostics(programs):
            report.add(rank, title, diagnostic)
        scheduled.append(checker.calls_across_stages(programs["main"]))
        for title, listed in calls.items():
            listed.append(list(calls_of(programs[title])) if title in programs else [])
        for op in (op for program in programs.values() for op in program.all_ops()):
            report.ops += 1
            if not table.is_known(op.type):
                report.unknown.add(op.type)
        if rank == ranks[0] and not ("startup" in programs and manifest.has_startup):
            report.notes.append("the model's startup is not here, so its initialisers were not checked")
    if len(ranks) == mesh.ranks > 1:
        # The ranks of a stage share their schedule, so only what crosses stages can go wrong with it.
        for title, listed in (*calls.items(), ("main", scheduled)):
            if divergence := first_divergence(listed, manifest.rings):
                rank, op, message = divergence
                report.add(rank, title, Diagnostic("collective", op, message))
    elif mesh.ranks > 1 or any(calls["main"]):
        report.notes.append("this is one rank of a job, so its collectives were not compared with the others'")
    return report


class _Rank:
    def __init__(self, rank: int, mesh: Mesh, manifest: Manifest) -> None:
        self.rank, self.mesh, self.manifest = rank, mesh, manifest

    def diagnostics(self, programs: Programs) -> Iterator[tuple[str, Diagnostic]]:
        for title, program in programs.items():
            for diagnostic in (*structure_diagnostics(program), *operand_diagnostics(program)):
                yield title, diagnostic
        main, startup = programs["main"], programs.get("startup")
        state = () if startup is None else state_diagnostics(main, startup, self.manifest.has_startup)
        flat = unfold(main)
        listed = manifest_diagnostics(programs | {"main": flat}, self.rank, self.mesh, self.manifest)
        yield from (("main", diagnostic) for diagnostic in (*state, *self._distribution(flat), *listed))
        if (stages := self.manifest.stages) is not None:
            turns = stages.schedule[self.manifest.stage_of(self.rank)]
            yield from (("main", each) for each in schedule_diagnostics(main, turns, self.manifest.micro_steps))

    def calls_across_stages(self, main: Program) -> list[CollectiveCall]:
        manifest = self.manifest
        if manifest.stages is None:
            return []
        rings = {
            ring
            for ring, groups in manifest.rings.items()
            if any(len({*map(manifest.stage_of, g)}) > 1 for g in groups)
        }
        return scheduled_calls(
            main, manifest.stages.schedule[manifest.stage_of(self.rank)], manifest.micro_steps, rings
        )

    def _distribution(self, main: Program) -> Iterator[Diagnostic]:
        is_job = self.mesh.ranks > 1
        split = is_job or any(op.origin is not None and "ring_id" in op.attrs for op in main.all_ops())
        yield from LayoutCheck(main, split).diagnostics(self._axes if is_job else None)
        local = {name for name, entry in self.manifest.state.items() if entry.per_replica}
        if not is_job:  # the groups are not known, but one ring is the same as itself
            yield from gradient_diagnostics(main, lambda op: Sum(op.attr("ring_id"), 1, True), BATCH_AXIS, None, local)
            return
        replicas = self.mesh.replicas.size
        yield from gradient_diagnostics(main, partial(self._sum, BATCH_AXIS), BATCH_AXIS, lambda _: replicas, local)
        if self.manifest.stages is not None:
            yield from gradient_diagnostics(
                main, partial(self._sum, PIPELINE_AXIS), PIPELINE_AXIS, self._keepers, local
            )

    def _keepers(self, parameter: str) -> int | None:
        """The number of stages that keep it."""
        entry = self.manifest.state.get(parameter)
        return None if entry is None else len({*map(self.manifest.stage_of, entry.ranks)})

    def _group(self, op: Op) -> Sequence[int]:
        return group_of(self.manifest.rings, op.attr("ring_id"), self.rank) or [self.rank]

    def _positions(self, op: Op, axis: str) -> frozenset[int]:
        return frozenset(map(self.mesh.group(axis).position, self._group(op)))

    def _axes(self, op: Op) -> frozenset[str]:
        return frozenset(axis for axis in self.mesh.axes if len(self._positions(op, axis)) > 1)

    def _sum(self, axis: str, op: Op) -> Sum | None:
        if axis not in self._axes(op):
            return None
        exchange, among = exchange_of(op), self._positions(op, axis)
        received = exchange is None or exchange.root in (None, self._group(op).index(self.rank))
        return Sum(among, len(among), received)
