"""How the ops that a model adds to its backward pass depend on the batch.

A gradient op keeps samples apart if its forward op does. A hook has none, and may mix them even if it is linear.
"""

from .. import ops as table
from ..ir import Op, Program
from ..ir.program import once_per_program
from .batch_facts import BatchSizes, Rows
from .liveness import live_ops
from .phases import Phase
from .samples import Samples, samples_of
from .step import Step

_ROUTING = table.types_with(table.Trait.SELECTS, table.Trait.DISPATCHES)


@once_per_program
def hook_samples(program: Program) -> Samples:
    """A walk over the hooks and what they compute with. A gradient has the rows of its value."""
    forward = samples_of(program)
    samples, step = forward.continued(), forward.step
    hooks, known = _hooks(step), set(forward.ops)
    ops = [op for op, phase in step.phase.items() if phase is not Phase.UPDATE and op not in known]
    others = [op for op in ops if not table.is_gradient(op.type) and step.gradient_of.keys().isdisjoint(op.writes)]
    followed = hooks | live_ops(program, others, [name for op in hooks for name in op.reads])
    for op in ops:
        if op in followed:
            samples.walk([op])
        if op in hooks and any(isinstance(samples.fact(name), BatchSizes) for name in op.writes):
            samples.head.append(op)
        for name in filter(step.gradient_of.__contains__, op.writes):
            rows = samples.fact(step.gradient_of[name])
            samples.record(name, rows._replace(divided_by=None) if isinstance(rows, Rows) else None)
    if samples.head and not samples.mixing:
        samples.mixing = {samples.head[0]: "brings a reduction over the batch into a gradient"}
    return samples


def _hooks(step: Step) -> set[Op]:
    """The model's ops that work on a gradient before the update, and are no gradient ops."""
    flowing, found = {name for op in step.seeds for name in op.writes}, set()
    for op, phase in step.phase.items():
        if phase is Phase.UPDATE or flowing.isdisjoint(step.flow.reads[op]):
            continue
        flowing.update(step.flow.writes[op])
        if op.origin is None and not (op.blocks or table.is_gradient(op.type) or op.type in _ROUTING):
            found.add(op)
    return found
