"""Parameters stored in half, with fp32 masters.

The update is given the master as its parameter, and a cast refreshes the half copy. Paddle's MasterParam slot is
not used: its CPU kernels ignore it, and it would tie the gradient's dtype to the half parameter's.
"""

from collections import defaultdict

from ... import ops as table
from ...analysis.dataflow import flow_of
from ...analysis.phases import Phase
from ...analysis.step import Step
from ...errors import MeshpassError
from ...ir import Op, Role, build
from ...ir.attrs import MASTER_OF
from ...ir.edit import Edit
from ...ops import Trait
from .policy import Policy


def store_in_half(edit: Edit, step: Step, policy: Policy) -> dict[Op, list[Op]]:
    """Returns the casts that refresh the half parameters, by the op of the update that they follow."""
    startup = flow_of(edit.job.startup)
    masters: dict[str, str] = {}
    initial: dict[str, str] = {}
    refreshes: defaultdict[Op, list[Op]] = defaultdict(list)
    for name in _worth_storing(edit, step, policy):
        var, updates, initialisers = step.vars[name], step.flow.writers(name), startup.writers(name)
        if not initialisers or name not in edit.startup.vars or any(op.blocks for op in initialisers):
            if updates:
                raise MeshpassError(
                    f"level=o2 needs a startup op for {name}, to make its fp32 master. Give --startup, or use level=o1"
                )
            if policy.serves and not initialisers:  # the weights file is converted with the program
                edit.main.declare(var.replace(dtype=policy.half))
            continue
        stored = var.replace(dtype=policy.half)
        edit.main.declare(stored)
        edit.startup.declare(edit.startup.vars[name].replace(dtype=policy.half))
        if updates:
            exact = edit.main.temporary(f"{name}.master", var, persistable=True).with_attrs({MASTER_OF: name})
            edit.main.declare(exact)
            edit.startup.declare(exact)
            masters[name] = exact.name
            # A layer may run between two writes, such as the optimizer's and a clamp's.
            readers = (op for op in step.flow.readers(name) if step.phase[op] is not Phase.UPDATE)
            seen = {step.flow.producer(name, op) for op in readers}
            for op in (op for op in updates if op in seen or op is updates[-1]):
                refreshes[op].append(build.cast(exact, stored, Role.OPTIMIZE))
        else:
            exact = edit.startup.temporary(f"{name}.float32", var)
        initial[name] = exact.name
        edit.startup.after(initialisers[-1], [build.cast(exact, stored, Role.FORWARD)], "store the parameter in half")

    for part, ops, names in ((edit.main, step.schedule + step.update, masters), (edit.startup, startup.ops, initial)):
        for op in ops:
            if not names.keys().isdisjoint(op.reads + op.writes):
                part.change(op, op.renamed(names, names), "works on the fp32 value")
    return refreshes


def _worth_storing(edit: Edit, step: Step, policy: Policy) -> list[str]:
    """The parameters that some op takes in half, and that no one else relies on being fp32."""
    taken = {name for op in policy.in_half for name in policy.convertible(op, op.inputs)} & policy.parameters
    nested = {name for block in edit.job.main.blocks[1:] for op in block.ops for name in op.reads + op.writes}
    # Views of one buffer, such as an RNN's weights, must keep their place in it.
    both = edit.job.startup.ops + edit.job.main.ops
    views = {name for op in both if table.has(op, Trait.FUSES) for name in op.reads + op.writes}
    found = []
    for name in sorted(taken - nested - views):
        writers, readers = step.flow.writers(name), step.flow.readers(name)
        if any(op.blocks or table.has(op, Trait.FETCH) for op in readers):
            continue
        if any(op in policy.state_ops and step.phase[op] is Phase.FORWARD for op in readers):
            continue  # a moving average of it needs every digit
        if policy.serves and not all(op in policy.in_half for op in readers):
            continue  # no master would stand behind it
        allowed = (Phase.UPDATE,) if writers else (Phase.FORWARD, Phase.BACKWARD)
        if all(step.phase[op] in allowed for op in writers or readers):
            found.append(name)
    return found
