"""Static checks of written files. They run no op, so the size of the model does not matter."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from .. import ops as table
from ..emit.blocks import unfold
from ..files.load import Ranks, alike_ranks
from ..ir import Program
from ..ir.manifest import Manifest
from .collectives import CollectiveCall, calls_of, first_divergence
from .finding import Diagnostic, Finding
from .operands import operand_diagnostics
from .rank import RankCheck
from .schedule import scheduled_calls
from .settled import settled_ops
from .structure import state_diagnostics, structure_diagnostics
from .views import RankView, Views


@dataclass
class CheckResult:
    findings: dict[object, Finding] = field(default_factory=dict)
    ops: int = 0
    unknown: set[str] = field(default_factory=set)  # op types whose dtypes and shapes could not be checked
    notes: list[str] = field(default_factory=list)

    def add(self, ranks: Sequence[int], program: str, diagnostics: Iterable[Diagnostic]) -> None:
        for diagnostic in diagnostics:
            key = program, diagnostic.rule, str(diagnostic.op), diagnostic.message
            known = self.findings.setdefault(key, Finding(diagnostic, program, [])).ranks
            known[:] = sorted({*known, *ranks})

    def count(self, severity: str) -> int:
        return sum(finding.diagnostic.severity == severity for finding in self.findings.values())


def check(job: Ranks, ranks: Sequence[int], announce: Callable[[int, int, str], None]) -> CheckResult:
    """One rank is held at a time, and ranks that have the same programs are read once."""
    checker, groups = _JobCheck(job.manifest), alike_ranks(job, ranks)
    for done, alike in enumerate(groups):
        announce(done, len(groups), f"checking rank {alike[0]}")
        checker.add(alike, job.programs(alike[0]))
    checker.compare_ranks()
    return checker.result


class _JobCheck:
    def __init__(self, manifest: Manifest) -> None:
        self.result, self._manifest, self._views = CheckResult(), manifest, Views(manifest)
        self._sound: dict[str, Program] = {}  # the last rank's, if nothing has been found so far
        self._calls: dict[str, dict[int, Sequence[CollectiveCall]]] = {"startup": {}, "main": {}, "scheduled": {}}
        self._across_stages = {
            ring
            for ring, groups in manifest.rings.items()
            if manifest.stages and any(len({*map(manifest.stage_of, group)}) > 1 for group in groups)
        }

    def add(self, ranks: list[int], programs: dict[str, Program]) -> None:
        """The ranks are of one stage, and all have these programs."""
        result, manifest, main = self.result, self._manifest, programs["main"]
        if not self._calls["main"] and not ("startup" in programs and manifest.has_startup):
            result.notes.append("the model's startup is not here, so its initialisers were not checked")
        settled = {title: settled_ops(self._sound.get(title), program) for title, program in programs.items()}
        for title, program in programs.items():
            result.add(ranks, title, [*structure_diagnostics(program), *operand_diagnostics(program, settled[title])])
            self._calls[title] |= dict.fromkeys(ranks, tuple(calls_of(program)))
            types = Counter([op.type for op in program.all_ops()])
            result.ops += types.total() * len(ranks)
            result.unknown.update(op_type for op_type in types if not table.is_known(op_type))
        if "startup" in programs:
            result.add(ranks, "main", state_diagnostics(main, programs["startup"], manifest.has_startup))
        if manifest.stages is not None:
            turns = manifest.stages.schedule[manifest.stage_of(ranks[0])]
            scheduled = scheduled_calls(main, turns, manifest.micro_steps, self._across_stages)
            self._calls["scheduled"] |= dict.fromkeys(ranks, scheduled)

        flat = unfold(main)
        exchanges = [table.exchange_of(op) for op in flat.ops if "ring_id" in op.attrs]
        roots = {exchange.root for exchange in exchanges if exchange and exchange.reduction is not None}
        by_view: dict[RankView, list[int]] = defaultdict(list)
        for rank in ranks:
            by_view[self._views.of(rank, roots)].append(rank)
        for view, alike in by_view.items():
            result.add(alike, "main", RankCheck(view, manifest, settled["main"]).diagnostics(programs, flat))
        self._sound = {} if result.findings else programs

    def compare_ranks(self) -> None:
        ranks, main_calls = self._manifest.mesh.ranks, self._calls["main"]
        if len(main_calls) == ranks > 1:
            # The ranks of a stage share their schedule, so only what crosses stages can go wrong with it.
            for title, calls in self._calls.items():
                if divergence := first_divergence([calls.get(rank, []) for rank in range(ranks)], self._manifest.rings):
                    rank, op, message = divergence
                    program = "startup" if title == "startup" else "main"
                    self.result.add([rank], program, [Diagnostic("collective", op, message)])
        elif ranks > 1 or any(main_calls.values()):
            self.result.notes.append("this is one rank of a job, so its collectives were not compared with the others'")
