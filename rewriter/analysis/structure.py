"""The structure that every pass must keep: variables are declared, and reads follow writes."""

from collections.abc import Iterator
from itertools import filterfalse
from typing import NamedTuple

from meshpass.errors import MeshpassError
from meshpass.ir import Guard, Op, Program, VarKind
from meshpass.ir.attrs import PASS
from meshpass.ir.job import Job
from meshpass.ir.op import EVERYWHERE
from meshpass.ir.program import once_per_program

UNDECLARED = "which is not declared"
UNWRITTEN = "which nothing has written by then"
UNINITIALISED = "which startup does not initialise"


class Flaw(NamedTuple):
    program: str
    variable: str
    problem: str


def check_structure(before: Job, after: Job) -> None:
    """Refuse a flaw that a rewrite added. Those it came with pass: a feed in an old file looks unwritten."""
    if after.main is before.main and after.startup is before.startup:
        return
    found = flaws(after)
    known = flaws(before) if found else {}
    for flaw, op in found.items():
        if flaw not in known:
            raise MeshpassError(
                f"the rewrite broke the {flaw.program} program: {op} uses {flaw.variable}, {flaw.problem}. "
                "Nothing was written. This is a fault in the pass; please report it"
            )


def flaws(job: Job) -> dict[Flaw, Op]:
    """Each flaw, with the first op that shows it."""
    found: dict[Flaw, Op] = {}
    for title, program in job.programs.items():
        for op, name, problem in _program_flaws(program):
            found.setdefault(Flaw(title, name, problem), op)
    missing = {name for name, var in job.main.vars.items() if var.persistable and PASS in var.attrs}
    missing.difference_update(*[op.writes for op in job.startup.ops] if missing else ())
    for op in job.main.ops if missing and job.has_startup else ():
        for name in missing.intersection(op.reads):
            found.setdefault(Flaw("main", name, UNINITIALISED), op)
    return found


@once_per_program
def _program_flaws(program: Program) -> list[tuple[Op, str, str]]:
    return list(_block_flaws(program, 0, set()))


def _block_flaws(program: Program, index: int, written: set[str]) -> Iterator[tuple[Op, str, str]]:
    """Adds to `written` what the block writes on every rank and under no condition."""
    variables = program.visible(index)
    sometimes: dict[str, list[Op]] = {}
    declared = set(variables)
    dense = VarKind.DENSE
    given = {name for name, var in variables.items() if var.persistable or var.is_feed or var.kind != dense}
    ready = given | (written & declared)
    for op in program.blocks[index].ops:
        if not op.blocks and ready.issuperset(op.reads):  # nearly every op is as plain as these
            if op.place is EVERYWHERE and declared.issuperset(op.writes) and op.type != "nop":
                ready.update(op.writes)
                continue
            if ready.issuperset(op.writes + op.place.gates) and (op.place.gates or op.place.guard):
                continue
        gates, guard = op.place.gates, op.place.guard
        # An op that runs a block may list, as inputs, variables that only the block itself fills.
        blocks = op.blocks
        for name in filterfalse(ready.__contains__, op.reads + gates):
            if name not in declared:
                yield op, name, UNDECLARED
            elif not (name in written or blocks):
                # An op's gates are tested from the outside in.
                held = gates[: gates.index(name)] if name in gates else gates
                if not _covered(sometimes.get(name, []), held, guard):
                    yield op, name, UNWRITTEN
        if blocks:
            written |= ready - given
        for inner in blocks:
            added = sometimes.keys() - written if gates or guard else set()
            written |= added
            yield from _block_flaws(program, inner, written)
            written -= added
        for name in op.writes:
            if name not in variables:
                yield op, name, UNDECLARED
        if op.type == "nop":
            continue
        if gates or guard:
            for name in op.writes:
                sometimes.setdefault(name, []).append(op)
        else:
            written.update(op.writes)
    if index:
        written |= ready - given


def _covered(writers: list[Op], gates: tuple[str, ...], guard: Guard | None) -> bool:
    """Whether some of the writers ran, on every rank and under every condition that the reader runs."""
    guards: list[Guard] = []
    for writer in writers:
        place = writer.place
        if place.gates == gates[: len(place.gates)]:
            if place.guard is None or place.guard == guard:
                return True
            guards.append(place.guard)
    if not guards:
        return False
    span = guards[0].span
    needed = _positions(guard) if guard is not None and guard.span == span else set(range(span.size))
    return needed <= set().union(*(_positions(other) for other in guards if other.span == span))


def _positions(guard: Guard) -> set[int]:
    return set(range(guard.span.size)) - {guard.position} if guard.others else {guard.position}
