"""Under sharding, each rank's startup makes only what the rank keeps."""

from collections import defaultdict

from ..analysis.dataflow import flow_of
from ..analysis.randomness import may_differ
from ..ir import RankMask, build
from ..ir.plan import BUCKET_BYTES
from .owners import Owners
from .parameters import from_owners
from .random_ops import advancing_rng
from .reshard import Resharder


def mask_initialisers(resharder: Resharder, owners: Owners) -> dict[str, RankMask]:
    """Run each op only where its results are needed. Returns the state that its owner alone then has."""
    edit = resharder.edit
    flow, variables = flow_of(edit.program), edit.program.vars
    owned = owners.holders | {name: owners.updates[name] for name in owners.shared}
    # The ranks that need each variable. None stands for all.
    needs = defaultdict(set, {name: {owned.get(name)} for name, var in variables.items() if var.persistable})
    everywhere: set[str] = set()
    for op in reversed(flow.ops):
        wanted = {mask for name in flow.writes[op] for mask in needs[name]} or {None}
        mask = next(iter(wanted)) if len(wanted) == 1 else None
        for name in flow.reads[op] + flow.writes[op]:
            needs[name].update(wanted)
        if mask is not None:
            edit.place(op, mask=mask)
            skipping = build.masked(advancing_rng(edit, op), mask._replace(others=True))
            edit.before(op, skipping, "advance the RNG to match the owner rank")
            continue
        everywhere.update(flow.writes[op])
        if may_differ(op) and wanted != {None}:
            edit.after(op, resharder.from_first(op.writes, owners.groups), "several owners build on this draw")
    return {name: owner for name, owner in owned.items() if flow.writers(name) and name not in everywhere}


def broadcast_initial(resharder: Resharder, owners: Owners, names: list[str]) -> None:
    """The parameters that everyone keeps come from their owners, and so agree with the owners' masters."""
    edit = resharder.edit
    for name in names:
        edit.append(resharder.room(edit.vars[name], owners.updates[name]), "room for the owner's values")
    edit.append(from_owners(resharder, owners, names, set(), BUCKET_BYTES), "start from the owners' values")
