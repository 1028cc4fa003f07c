"""What a program or a job costs: ops, arithmetic, and each rank's memory and traffic."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from .. import ops as table
from ..diffing import printable, role_name
from ..emit.blocks import unfold
from ..emit.lowered import Lowered
from ..emit.spmd import SpmdProgram
from ..files.load import Ranks
from ..ir import Mesh, Program, Role
from ..ops import Trait
from .rank import Meter, RankCosts


@dataclass(frozen=True)
class Costs:
    batch: int
    open_sizes: int  # the most that a feed has; with none, `batch` has no effect
    mesh: Mesh
    micro_steps: int
    by_type: Counter[str]  # the ops of the first rank's main program
    by_role: Counter[str]
    ranks: list[RankCosts]
    uncosted: Counter[str]  # op types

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


def costs_of(job: Ranks, batch: int, only: int | None = None) -> Costs:
    """Of every rank, or of one. Ranks on disk are held one at a time."""
    first, *others = range(job.mesh.ranks) if only is None else [only]
    main, manifest = job.programs(first)["main"], job.manifest

    def meter_of(program: Program) -> Meter:
        return Meter(SpmdProgram(unfold(program)), manifest, batch)

    of_all = Meter(job.spmd(), manifest, batch) if isinstance(job, Lowered) else None
    meter = of_all or meter_of(main)
    measured, uncosted = [meter.measure(first)], meter.uncosted
    for rank in others:
        meter = of_all or meter_of(job.programs(rank)["main"])
        measured.append(meter.measure(rank))
    by_role: Counter[str] = Counter()
    for role, count in Counter([op.role for op in main.all_ops()]).items():
        by_role[role_name(role & ~Role.LOSS)] += count
    by_type = Counter([op.type for op in main.all_ops()])
    return Costs(batch, _open_sizes(main), job.mesh, manifest.micro_steps, by_type, by_role, measured, uncosted)


def _open_sizes(program: Program) -> int:
    sources = {name for name, var in program.vars.items() if -1 in var.shape}
    inputs = table.types_with(Trait.INPUT)
    sources.difference_update(*[op.writes for op in program.all_ops() if op.type not in inputs])
    read = [name for op in program.ops if not sources.isdisjoint(op.reads) for name in op.reads if name in sources]
    return max((program.vars[name].shape.count(-1) for name in read), default=0)
