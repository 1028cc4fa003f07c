"""What a program or a job costs: ops, arithmetic, and each rank's memory and traffic."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from meshpass.analysis.open_sizes import shapes_at
from meshpass.costs.rank import Meter, RankCosts
from meshpass.diffing.attributes import role_name
from meshpass.diffing.text import printable
from meshpass.files.load import Ranks
from meshpass.ir import Mesh, Program, Role


@dataclass(frozen=True)
class Costs:
    batch: int
    open_sizes: int  # the most that a feed has; with none, `batch` has no effect
    mesh: Mesh
    micro_steps: int
    by_type: Counter[str]  # the ops of the first rank's main program
    by_role: Counter[str]
    ranks: list[RankCosts]
    uncosted: Counter[str]  # op types, on the first rank

    @property
    def fullest(self) -> RankCosts:
        return max(self.ranks, key=lambda rank: rank.peak_bytes)

    def to_json(self) -> dict[str, Any]:
        def counts(counter: Counter[str]) -> dict[str, int]:
            return {printable(name): count for name, count in counter.most_common()}

        return {
            "batch": self.batch if self.open_sizes else None,
            "mesh": self.mesh.sizes(),
            "micro_steps": self.micro_steps,
            "ops": self.by_type.total(),
            "ops_by_type": counts(self.by_type),
            "ops_by_role": counts(self.by_role),
            "parameters": self.ranks[0].parameters,
            "flops": max(rank.flops for rank in self.ranks),
            "peak_bytes": self.fullest.peak_bytes,
            "ranks": [rank.to_json() for rank in self.ranks],
            "uncosted": counts(self.uncosted),
        }


def costs_of(job: Ranks, batch: int, ranks: Mapping[int, int] | None = None) -> Costs:
    """`ranks` gives the ranks to report, each with the rank to measure for it. One is held at a time."""
    ranks = ranks or {rank: rank for rank in range(job.mesh.ranks)}
    first, *others = dict.fromkeys(ranks.values())
    main = job.programs(first)["main"]
    meter = Meter(job.manifest(), batch, shapes_at(main, batch))
    measured = {first: meter.measure(first, main)}
    uncosted = meter.uncosted.copy()
    measured |= {rank: meter.measure(rank, job.programs(rank)["main"]) for rank in others}
    return Costs(
        batch,
        _open_sizes(main),
        job.mesh,
        meter.micro_steps,
        Counter(op.type for op in main.all_ops()),
        Counter(role_name(op.role & ~Role.LOSS) for op in main.all_ops()),
        [replace(measured[like], rank=rank) for rank, like in ranks.items()],
        uncosted,
    )


def _open_sizes(program: Program) -> int:
    written = {name for op in program.all_ops() if op.type not in ("feed", "read") for name in op.writes}
    read = {name for op in program.ops for name in op.reads}
    return max(
        (var.shape.count(-1) for name, var in program.vars.items() if name in read and name not in written), default=0
    )
