"""The structure that every pass must keep: variables are declared, and reads follow writes."""

from typing import NamedTuple

from ..errors import MeshpassError
from ..ir import Op
from ..ir.attrs import PASS
from ..ir.job import Job
from .definitions import early_uses, state_read_first

UNDECLARED = "which is not declared"
UNWRITTEN = "which nothing has written by then"
UNINITIALISED = "which startup does not initialise"


class Violation(NamedTuple):
    program: str
    variable: str
    problem: str


def check_structure(before: Job, after: Job) -> None:
    """Refuse a violation that a rewrite added. Those it came with pass: a feed in an old file looks unwritten."""
    if after.main is before.main and after.startup is before.startup:
        return
    found = violations(after)
    known = violations(before) if found else {}
    for violation, op in found.items():
        if violation not in known:
            raise MeshpassError(
                f"the rewrite broke the {violation.program} program: {op} uses {violation.variable}, "
                f"{violation.problem}. Nothing was written. This is a fault in the pass; please report it"
            )


def violations(job: Job) -> dict[Violation, Op]:
    """Each violation, with the first op that shows it."""
    found: dict[Violation, Op] = {}
    for title, program in job.programs.items():
        for op, name, var in early_uses(program):
            if var is None:
                found.setdefault(Violation(title, name, UNDECLARED), op)
            elif not op.blocks:
                found.setdefault(Violation(title, name, UNWRITTEN), op)
    missing = {name for name, var in job.main.vars.items() if var.persistable and PASS in var.attrs}
    missing.difference_update(*[op.writes for op in job.startup.ops])
    if missing and job.has_startup:
        first_reads = state_read_first(job.main).items()
        found |= {Violation("main", name, UNINITIALISED): op for name, op in first_reads if name in missing}
    return found
