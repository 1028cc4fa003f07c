"""Under sharding, each rank's startup makes only what the rank keeps."""

from meshpass.analysis.dataflow import flow_of
from meshpass.analysis.randomness import draws_anew, may_differ
from meshpass.ir import Guard, Op, Role, build
from meshpass.ir.edit import ProgramEdit
from meshpass.lower.buckets import USUAL_BYTES
from meshpass.lower.owners import Owners
from meshpass.lower.parameters import from_owners


def guard_initialisers(edit: ProgramEdit, owners: Owners) -> dict[str, Guard]:
    """Run each op only where its results are needed. Returns the state that its owner alone then has."""
    flow, variables = flow_of(edit.program), edit.program.vars
    owned = owners.holders | {name: owners.updates[name] for name in owners.shared}
    # The ranks that need each variable. None stands for all.
    needs = {name: {owned.get(name)} for name, var in variables.items() if var.persistable}
    everywhere: set[str] = set()
    for op in reversed(flow.ops):
        wanted = set().union(*(needs.get(name, ()) for name in flow.writes[op])) or {None}
        guard = next(iter(wanted)) if len(wanted) == 1 else None
        for name in flow.reads[op] + flow.writes[op]:
            needs.setdefault(name, set()).update(wanted)
        if guard is not None:
            edit.place(op, guard=guard)
            if draws_anew(op) and not op.reads:
                _keep_in_step(edit, op, guard)
            continue
        everywhere.update(flow.writes[op])
        if may_differ(op) and wanted != {None}:
            firsts = [Guard(span, 0) for span in owners.spans]
            shared = [build.broadcast(name, first, Role.FORWARD) for first in firsts for name in op.writes]
            edit.after(op, shared, "several owners build on this draw")
    return {name: owner for name, owner in owned.items() if flow.writers(name) and name not in everywhere}


def share_initial(edit: ProgramEdit, owners: Owners, names: list[str]) -> None:
    """The parameters that everyone keeps come from their owners, and so agree with the owners' masters."""
    for name in names:
        room = build.guarded([build.empty(edit.vars[name], Role.FORWARD)], owners.updates[name]._replace(others=True))
        edit.append(room, "room for the owner's values")
    edit.append(from_owners(edit, owners, names, set(), USUAL_BYTES, Role.FORWARD), "start from the owners' values")


def _keep_in_step(edit: ProgramEdit, op: Op, guard: Guard) -> None:
    """Ranks that call paddle.seed alike and skipped different draws would give two parameters the same values."""
    unused = {name: edit.temporary(f"{name}.unused", edit.vars[name]).name for name in op.writes}
    ops = build.guarded([op.renamed({}, unused)], guard._replace(others=True))
    edit.before(op, ops, "draw and drop, to keep the random generator in step with the owner's")
