"""Startup makes replicas equal: whatever was drawn at random is broadcast, whatever the seeds."""

from functools import partial

from meshpass.analysis.dataflow import flow_of
from meshpass.analysis.randomness import drawn_values
from meshpass.ir import Guard, Op, Program, Role, Span, Var, VarKind, build
from meshpass.ir.edit import ProgramEdit
from meshpass.lower.buckets import USUAL_BYTES, buffer_views, fused, pack


def drawn_state(startup: Program) -> list[Var]:
    """The state that may come out differently in each process."""
    variables = (startup.vars[name] for name in drawn_values(flow_of(startup)) if name in startup.vars)
    return [var for var in variables if var.persistable and var.kind == VarKind.DENSE]


def equalise(edit: ProgramEdit, state: list[Var], span: Span, holders: dict[str, Guard]) -> None:
    """Give every position of the span the first one's values. `holders` names the state that few ranks have."""
    views = buffer_views(edit.program)
    for bucket in pack(state, lambda var: var, lambda v: v if v.name in views else holders.get(v.name), USUAL_BYTES):
        ops = fused(edit, bucket, Role.FORWARD, partial(_from_first, span))
        edit.append(build.guarded(ops, holders.get(bucket[0].name)), f"start equal across {span.name}")


def _from_first(span: Span, name: str) -> list[Op]:
    return [build.broadcast(name, Guard(span, 0), Role.FORWARD)]
