"""Half precision on a CPU, which lacks most of its kernels.

A half variable is held as float32. After each op that computes it, a cast down and a cast up round it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ... import ops as table
from ...ir import HALF, Block, DType, Op, Program, Var, VarKind, build
from ...ir.edit import Names
from ...ops import Trait


def half_dtypes(program: Program) -> set[int | None]:
    return {var.dtype for var in program.all_vars() if var.dtype in HALF}


def emulate_half(program: Program) -> Program:
    if not half_dtypes(program):
        return program
    names = Names(program, Program.empty())
    blocks = (_emulated(block, program.visible(block.index), names) for block in program.blocks)
    return Program(tuple(blocks), program.extra)


def _emulated(block: Block, visible: Mapping[str, Var], names: Names) -> Block:
    variables = block.vars | {n: var.replace(dtype=DType.FLOAT32) for n, var in block.vars.items() if var.dtype in HALF}
    ops: list[Op] = []
    for op in block.ops:
        ops += _updating_masters(table.with_float32_attrs(op))
        for name in _computed(op):
            var = visible.get(name)
            if var is not None and var.dtype in HALF and var.kind == VarKind.DENSE:
                wide = var.replace(dtype=DType.FLOAT32)
                narrow = Var(names.fresh(f"{name}.rounded"), var.dtype, var.shape)
                variables[narrow.name] = narrow
                ops += [build.cast(wide, narrow, op.role), build.cast(narrow, wide, op.role)]
    return replace(block, vars=variables, ops=tuple(ops))


def _computed(op: Op) -> Iterator[str]:
    """The outputs that get new values from the op itself."""
    if not (op.blocks or table.has(op, Trait.ORDERING) or table.has(op, Trait.FUSES)):
        named = (name for slot, names in op.outputs.items() if slot not in table.MAY_BE_EMPTY for name in names)
        yield from filter(set(table.values_written(op)).__contains__, named)


def _updating_masters(op: Op) -> list[Op]:
    """Optimizers ignore MasterParam on a CPU, so they are given the master as their parameter."""
    masters = op.inputs.get("MasterParam")
    if not masters or not op.attr("multi_precision"):
        return [op]
    update = op.replace(
        inputs={**op.inputs, "Param": masters, "MasterParam": ()},
        outputs={**op.outputs, "ParamOut": masters, "MasterParamOut": ()},
    )
    copies = [build.assign(master, name, op.role) for master, name in zip(masters, op.inputs["Param"])]
    return [update.with_attrs({"multi_precision": False}), *copies]
