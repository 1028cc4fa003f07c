"""Startup makes replicas equal: whatever was drawn at random is broadcast, whatever the seeds."""

from collections.abc import Callable
from functools import partial

from meshpass import ops as table
from meshpass.analysis.dataflow import flow_of
from meshpass.ir import Guard, Op, Program, Role, Span, Var, VarKind, build
from meshpass.ir.edit import ProgramEdit
from meshpass.lower.buckets import fused, pack

_BUCKET_BYTES = 32 * 2**20


def drawn_state(startup: Program) -> list[Var]:
    """The state that may come out differently in each process: it depends on a random or an unknown op."""
    flow = flow_of(startup)
    drawn: dict[str, None] = {}
    for op in flow.ops:
        uncertain = table.row(op.type).effect is table.Effect.RANDOM or not table.is_known(op.type)
        if uncertain or not drawn.keys().isdisjoint(flow.reads[op]):
            drawn.update(dict.fromkeys(flow.writes[op]))
    variables = (startup.vars[name] for name in drawn if name in startup.vars)
    return [var for var in variables if var.persistable and var.kind == VarKind.DENSE]


def equalise(edit: ProgramEdit, state: list[Var], span: Span, holder: Callable[[Var], Guard | None]) -> None:
    """Give every position of the span the first one's values. `holder` says which ranks keep a variable."""
    # Tensors that already share a buffer, such as an RNN's weights, go alone: a bucket would move them out of it.
    views = {name for op in edit.program.ops if op.type == "coalesce_tensor" for name in op.writes}
    for bucket in pack(state, lambda var: var, lambda var: var if var.name in views else holder(var), _BUCKET_BYTES):
        ops = fused(edit, bucket, Role.FORWARD, partial(_from_first, span))
        edit.append(build.guarded(ops, holder(bucket[0])), f"start equal across {span.name}")


def _from_first(span: Span, name: str) -> list[Op]:
    return [build.broadcast(name, Guard(span, 0), Role.FORWARD)]
