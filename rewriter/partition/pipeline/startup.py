"""Each stage's startup makes only the state that the stage keeps."""

from ... import ops as table
from ...analysis.liveness import live_ops, subprogram
from ...analysis.randomness import may_differ
from ...ir import Op, ProcessGroup, Program, Role
from ...ir.edit import Edit
from ...ops import Trait
from ..random_ops import advancing_rng
from ..reshard import Resharder


def with_startups(edit: Edit, group: ProcessGroup, mains: list[Program]) -> list[tuple[Program, Program]]:
    """Each stage's main and startup. State that no op of main uses goes to the first stage."""
    startup, resharder = edit.job.startup, Resharder(edit.startup, edit.job.mesh, Role.FORWARD)
    state = {name for name, var in (edit.main.vars | startup.vars).items() if var.persistable}
    kept = [state.intersection(main.vars) for main in mains]
    for op in table.having(startup.ops, Trait.FUSES):  # a buffer goes with its views
        kept = [own if own.isdisjoint(op.writes) else own.union(op.writes) for own in kept]
    kept[0] |= state.difference(*kept)
    needed = [live_ops(startup, startup.ops, own) for own in kept]
    programs = []
    for main, own, live in zip(mains, kept, needed):
        ops: list[Op] = []
        for op in startup.ops[: max((index + 1 for index, op in enumerate(startup.ops) if op in live), default=0)]:
            if op not in live:
                ops += edit.startup.signed(advancing_rng(edit.startup, op), "advance the RNG to match the other stages")
                continue
            ops.append(op)
            stages = [stage for stage, other in enumerate(needed) if op in other]
            if len(stages) > 1 and (may_differ(op) or op.blocks):
                equal = resharder.from_first(op.writes, [group.of_positions(stages)])
                ops += edit.startup.signed(equal, "several stages build on this draw")
        unused = {name: var for name, var in edit.main.vars.items() if name in own and name not in main.vars}
        making = subprogram(startup, ops, edit.startup.vars, own)
        programs.append((main.with_top(vars=main.vars | unused), _keeping(making, own)))
    return programs


def _keeping(startup: Program, own: set[str]) -> Program:
    """Another stage's state, from which this one's is made, is a temporary here."""
    others = (var for name, var in startup.vars.items() if var.persistable and name not in own)
    return startup.with_top(vars=startup.vars | {var.name: var.as_temporary() for var in others})
