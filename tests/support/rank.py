"""One rank of a job: Paddle's executor runs the stretches between collectives, in a scope of the rank's own."""

import itertools

import numpy as np
from paddle.base import core

from support import collectives, descs, half
from support.descs import JobFault
from support.stretch import Stretch


def communicates(program, op):
    if not descs.has_sub_block(op):
        return op.type in collectives.KINDS
    return any(communicates(program, inner) for inner in program.blocks[descs.attribute(op, "sub_block")].ops)


def check_declarations(program):
    registered = set(core.get_all_op_names())
    for block in program.blocks:
        variables = descs.visible_variables(program, block)
        for op in block.ops:
            if op.type not in registered:
                raise JobFault(f"Paddle has no op {op.type}")
            for _, name in descs.operands(op):
                if name not in variables and name != descs.EMPTY_SLOT:
                    raise JobFault(f"{descs.describe(op)}: {name} is not declared")


def runnable(program, seeded):
    check_declarations(program)
    program = half.emulated(program)
    for op in descs.every_op(program):
        if not seeded and op.type.endswith("_random"):
            descs.set_attribute(op, "seed", 0)
        if op.type == "empty" and descs.DTYPE_NAMES[descs.attribute(op, "dtype")] in half.FLOATS:
            op.type = "fill_constant"  # so that reading memory that nothing filled always shows
            descs.set_attribute(op, "value", float("nan"))
    return program


class Rank:
    """`rank[name]` reads a variable as an array, and `rank[name] = array` writes it. Half values read as float32.

    `main` and `startup` are the programs as they were written.
    """

    def __init__(self, folder, seeded):
        self.scope = core.Scope()
        self.main, self.startup = descs.load(folder / "main.pdmodel"), descs.load(folder / "startup.pdmodel")
        self.variables = {v.name: v for p in (self.startup, self.main) for block in p.blocks for v in block.vars}
        for variable in self.startup.blocks[0].vars:
            if variable.persistable and descs.dtype_of(variable) != self.dtype(variable.name):
                raise JobFault(f"main and startup declare {variable.name} with different dtypes")
        in_main = [variable for block in self.main.blocks for variable in block.vars if descs.is_dense(variable)]
        self.persistable = {variable.name for variable in in_main if variable.persistable}
        self._temporaries = {name for name, v in self.variables.items() if descs.is_dense(v)} - self.persistable
        self._plans = {}
        for name, written in (("startup", self.startup), ("main", self.main)):
            program = runnable(written, seeded)
            self._plans[name] = self._plan(program, [program.blocks[0]])

    def dtype(self, name):
        """The declared dtype, such as "bfloat16"."""
        return descs.dtype_of(self.variables[name])

    def __contains__(self, name):
        found = self.scope.find_var(name)
        return found is not None and found.get_tensor()._is_initialized()

    def __getitem__(self, name):
        if name not in self:
            raise JobFault(f"{name} holds no value")
        return np.array(self.scope.find_var(name).get_tensor())

    def __setitem__(self, name, values):
        # `set` writes into the tensor's own memory where it fits, so views of a fused buffer see the new values.
        values = np.array(half.rounded(values, self.dtype(name)), order="C")
        self.scope.var(name).get_tensor().set(values, core.CPUPlace())

    def drop_temporaries(self):
        """A real run starts without them, so a read before a write must not find the last run's value."""
        for name in self._temporaries:
            if name in self:
                self.scope.find_var(name).get_tensor()._clear()

    def run(self, which):
        """Run "main" or "startup". Yields each collective op, for the caller to carry out."""
        return self._follow(self._plans[which])

    def _plan(self, program, enclosing):
        """A list of stretches, collective ops, and (condition, plan) for conditional blocks that communicate."""
        plan = []
        for talks, ops in itertools.groupby(enclosing[-1].ops, lambda op: communicates(program, op)):
            if talks:
                plan += [self._branch(program, enclosing, op) if descs.has_sub_block(op) else op for op in ops]
            else:
                plan.append(Stretch(program, list(ops), enclosing, self.scope))
        return plan

    def _branch(self, program, enclosing, op):
        if op.type != "conditional_block" or not descs.attribute(op, "is_scalar_condition"):
            raise JobFault(f"a collective inside {op.type}: only a conditional_block on a scalar may hold one")
        block = program.blocks[descs.attribute(op, "sub_block")]
        return descs.inputs(op)["Cond"][0], self._plan(program, [*enclosing, block])

    def _follow(self, plan):
        for item in plan:
            match item:
                case Stretch():
                    item.run()
                case (condition, inner):
                    if self[condition].item():
                        yield from self._follow(inner)
                case _:
                    yield item
