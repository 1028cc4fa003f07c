"""Consecutive ops of one block, with no collective among them, run by Paddle as a program of their own."""

from paddle.base import core

from support import descs

KEEP_ATTRIBUTE = "skip_eager_deletion_vars"


class Stretch:
    def __init__(self, program, ops, enclosing, scope):
        """`enclosing` lists the blocks from block 0 down to the one that holds the ops."""
        part = as_program(program, ops, enclosing)
        place = core.Place()
        place.set_place(core.CPUPlace())
        if parts_control_flow_from_gradient(ops, enclosing[-1]):
            # Such a pair must run in one scope. Only Paddle's older executor, which follows file order, allows that.
            body = detach_from_partners(part)
            self.desc = core.ProgramDesc(part.SerializeToString())
            executor = core.Executor(place)
            prepared = executor.prepare(self.desc, body, [], False)
            flags = False, True, True  # no local scope, create the variables, keep the child scopes
            self.run = lambda: executor.run_prepared_ctx(prepared, scope, *flags)
        else:
            self.desc = core.ProgramDesc(part.SerializeToString())
            executor = core.StandaloneExecutor(place, core.Plan([core.Job("default")], {"default": self.desc}), scope)
            self.run = lambda: executor.run([], False)  # no feed ops, no profiler


def as_program(program, ops, enclosing):
    variables = descs.visible_variables(program, enclosing[-1])
    part = descs.schema.ProgramDesc()
    top = part.blocks.add(idx=0, parent_idx=-1, ops=ops)
    if any(map(descs.has_sub_block, ops)):
        top.vars.extend(variables.values())
        part.blocks.extend(program.blocks[1:])
        for block in enclosing[1:]:
            part.blocks[block.idx].ClearField("ops")  # Paddle wants each sub-block to have one owner
    else:
        used = {name for op in ops for _, name in descs.operands(op)}
        top.vars.extend(variables[name] for name in sorted(used - {descs.EMPTY_SLOT}))
    for variable in top.vars:
        variable.persistable = True  # later stretches read it
    return part


def parts_control_flow_from_gradient(ops, block):
    control_flow = [op for op in block.ops if descs.has_sub_block(op)]
    has_gradients = any(op.type.endswith("_grad") for op in control_flow)
    return has_gradients and 0 < sum(map(descs.has_sub_block, ops)) < len(control_flow)


def detach_from_partners(part):
    """Move the ops to a new block, and return its number.

    In block 0 Paddle looks for each control-flow op's partner, to learn which variables the gradient still needs.
    Elsewhere it does not, so the ops are told to keep them all.
    """
    top = part.blocks[0]
    body = part.blocks.add(idx=len(part.blocks), parent_idx=0, ops=top.ops, vars=top.vars)
    top.ClearField("ops")
    names = [variable.name for block in part.blocks for variable in block.vars]
    for op in filter(descs.has_sub_block, descs.every_op(part)):
        if descs.attribute(op, KEEP_ATTRIBUTE) is None:
            op.attrs.add(name=KEEP_ATTRIBUTE, type=descs.schema.STRINGS)
        descs.set_attribute(op, KEEP_ATTRIBUTE, names)
    return body.idx
