"""Each rank's plain programs, and the manifest that goes with them."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from meshpass.ir import Guard, Mesh, Op, Origin, Program
from meshpass.ir.job import Job
from meshpass.lower.annotations import write_annotations
from meshpass.lower.collectives import Target, ring_ids, spelled
from meshpass.lower.gates import fold
from meshpass.lower.manifest import manifest
from meshpass.lower.place import Placed, place_collectives


class Lowered:
    """A job that is ready to write. Ranks share their ops, and so the ops' bytes."""

    def __init__(self, job: Job, target: Target = "current") -> None:
        self._unplaced = job
        self._target = target
        self._manifest: dict[str, Any] | None = None
        self._placed = place_collectives(job) if job.lifted else Placed(job)
        self.job = job = self._placed.job
        self.mesh = job.mesh if job.split and job.mesh.ranks > 1 else Mesh()
        self._rings = ring_ids(job)
        self.notes = list(job.notes)
        if target == "legacy" and not self._rings:
            self.notes.append("--target legacy has no effect, since no pass inserted a collective")
        lanes = len({ring.lane for ring in self._rings})
        if job.replicas is not None and 0 < lanes < job.replicas.rings:
            self.notes.append(
                f"{job.replicas.pass_name}: there are buckets for only {lanes} of the rings; lower bucket_mb"
            )
        self._programs: dict[str, _Selector] = {}
        if job.lifted:
            main, startup = (self._spelled(program) for program in (job.main, job.startup))
            final = write_annotations(replace(job, main=main, startup=startup))
            holders = self._placed.holders
            self._programs = {"main": _Selector(final.main, holders), "startup": _Selector(final.startup, holders)}

    @property
    def ranks(self) -> int:
        return self.mesh.ranks

    def representatives(self) -> dict[int, int]:
        """For each rank, the first one that runs the same ops."""
        spans = {op.place.guard.span for op in self.job.main.ops if op.place.guard is not None}
        first: dict[tuple[int, ...], int] = {}
        return {rank: first.setdefault(tuple(s.position(rank) for s in spans), rank) for rank in range(self.ranks)}

    def programs(self, rank: int) -> dict[str, Program]:
        if not self._programs:
            return self.job.programs
        return {title: fold(selector.of(rank)) for title, selector in self._programs.items()}

    def manifest(self) -> dict[str, Any]:
        if self._manifest is None:
            self._manifest = manifest(self._unplaced, self._placed, self.mesh, self._rings, self._target)
        return self._manifest

    def explain_removed(self, op: Op) -> Origin | None:
        """Why an op of the input is missing from a rank."""
        if op in self.job.removed:
            return self.job.removed[op]
        ownership = self.job.ownership
        return None if ownership is None else Origin(ownership.pass_name, "another rank owns this parameter")

    def _spelled(self, program: Program) -> Program:
        top = replace(program.blocks[0], ops=tuple(spelled(op, self._rings, self._target) for op in program.ops))
        return Program((top, *program.blocks[1:]), program.extra)


class _Selector:
    """Picks a rank's ops and variables out of the program for all ranks."""

    def __init__(self, program: Program, holders: dict[str, Guard]) -> None:
        # Sorted, as Paddle keeps them, so that the order does not depend on how many commands made the job.
        blocks = [replace(block, vars=dict(sorted(block.vars.items()))) for block in program.blocks]
        self.program = Program(tuple(blocks), program.extra)
        self.used_by: defaultdict[Guard, set[str]] = defaultdict(set)
        self.everywhere = {name for block in blocks[1:] for op in block.ops for name in op.reads + op.writes}
        for op in program.ops:
            guard = op.place.guard
            (self.everywhere if guard is None else self.used_by[guard]).update(op.reads, op.writes)
        for name, holder in holders.items():
            self.used_by[holder].add(name)
        self.optional = set().union(*self.used_by.values()) - self.everywhere
        self.optional -= {name for name, var in program.vars.items() if var.persistable and name not in holders}
        # op_role_var goes on naming a parameter on the ranks that lack it, so they declare it, as a temporary.
        named = {name for op in program.ops if op.place.guard is None for name in op.attr("op_role_var", ())}
        self.stand_ins = {
            name: program.vars[name].replace(persistable=False, is_parameter=False)
            for name in sorted(named & self.optional & program.vars.keys())
        }
        self.varies = any(op.place.varies for op in program.ops)

    def of(self, rank: int) -> Program:
        if not self.used_by and not self.varies:
            return self.program
        admitted = {None, *(guard for guard in self.used_by if guard.admits(rank))}
        absent = self.optional.difference(*(self.used_by[guard] for guard in admitted if guard is not None))
        ops = [op for op in self.program.ops if op.place.guard in admitted]
        if self.varies:
            ops = [_bound(op, rank) for op in ops]
        variables = {name: var for name, var in self.program.vars.items() if name not in absent}
        variables = self.stand_ins | variables
        top = replace(self.program.blocks[0], vars=variables, ops=tuple(ops))
        return Program((top, *self.program.blocks[1:]), self.program.extra)


def _bound(op: Op, rank: int) -> Op:
    if op.place.varies is None:
        return op
    span, choices = op.place.varies
    return op.with_attrs({attr.name: attr for attr in choices[span.position(rank)]})
