"""The dtypes and shapes of each op's operands, against the op table."""

from collections.abc import Iterator

from .. import ops as table
from ..ir import FLOATS, HALF, DType, Op, Program, Var, VarKind, dtype_name
from ..ops import Effect, Precision, Trait, shapes_agree
from .finding import Diagnostic
from .kernels import kernel_problem

Variables = dict[str, Var]

# Attributes that decide a dtype at run time, and the slot whose declaration must agree.
_STATED = {"in_dtype": "X", "out_dtype": "Out", "dtype": "Out"}


def operand_diagnostics(program: Program) -> Iterator[Diagnostic]:
    for block in program.blocks:
        variables = program.visible(block.index)
        for op in block.ops:
            if table.is_known(op.type) and not op.blocks:
                if (problem := _stated_dtype(op, variables) or _mixed_dtypes(op, variables)) is not None:
                    yield Diagnostic("dtype", op, problem)
                if (problem := _shape_problem(op, variables)) is not None:
                    yield Diagnostic("shape", op, problem)
            if op.attr("op_device") != "cpu" and (problem := kernel_problem(op, variables)) is not None:
                yield Diagnostic("kernel", op, problem, "warning")


def _stated_dtype(op: Op, variables: Variables) -> str | None:
    if table.is_gradient(op.type):
        return None
    for attr in _STATED.keys() & op.attrs.keys():
        slot = "FusedOutput" if table.has(op, Trait.FUSES) else _STATED[attr]
        var, stated = variables.get(op.input(slot) or op.output(slot) or ""), op.attr(attr)
        if var is None or not isinstance(stated, int) or stated < 0 or var.dtype in (None, stated):
            continue
        if op.origin is not None or not HALF.isdisjoint((stated, var.dtype)):  # Paddle misdeclares others, to no harm
            return f"has {attr}={dtype_name(stated)}, but {var.name} is {dtype_name(var.dtype)}"
    return None


def _mixed_dtypes(op: Op, variables: Variables) -> str | None:
    row = table.row(op.type)
    floats = [
        (slot.removesuffix(table.GRAD), var)
        for slots in (op.inputs, op.outputs)
        for slot, names in slots.items()
        for name in names
        if (var := variables.get(name)) is not None and var.dtype in FLOATS and slot not in table.ANY_DTYPE
    ]
    is_half = any(var.dtype in HALF for _, var in floats)
    if row.updates_parameter:
        same = () if op.input("MasterParam") else ("Param", "Grad", "ParamOut")
        floats = [(slot, var) for slot, var in floats if slot in same]
    elif table.has(op, Trait.FUSES) or row.collective:
        pass
    elif row.precision is Precision.ANY or row.effect is Effect.STATEFUL:
        return None
    elif op.attr("out_dtype", -1) != -1 or op.attr("dtype", -1) != -1:
        floats = [(slot, var) for slot, var in floats if slot != "Out"]
    elif table.has(op, Trait.ADDS_HALF_TO_FLOAT) and [v.dtype for slot, v in floats if slot == "X"] == [DType.FLOAT32]:
        floats = [(slot, var) for slot, var in floats if slot != "Y" or var.dtype not in HALF]  # a kernel of its own
    if not is_half:  # Paddle misdeclares some results of float64 ops
        reads = set(op.reads)  # an unscale op lists every gradient
        floats = [(slot, var) for slot, var in floats if var.name in reads]
    for slot, var in floats:
        if slot in row.full_slots and var.dtype in HALF:
            return f"needs {slot} in float32, but {var.name} is {dtype_name(var.dtype)}"
    by_dtype = {var.dtype: var.name for slot, var in reversed(floats) if slot not in row.full_slots}
    if len(by_dtype) < 2:
        return None
    return "mixes dtypes: " + ", ".join(f"{name} is {dtype_name(dtype)}" for dtype, name in reversed(by_dtype.items()))


def _shape_problem(op: Op, variables: Variables) -> str | None:
    if any(name not in variables or variables[name].kind != VarKind.DENSE for name in op.reads + op.writes):
        return None
    try:
        shapes = table.output_shapes(op, variables)
    except ValueError as error:
        return f"has inputs that do not fit: {error}"
    for slot, made in (shapes or {}).items():
        for name, shape in zip(op.outputs.get(slot, ()), made):
            # Paddle records no shape for a result that it does not fill, such as a frozen batch norm's saved mean.
            if name in variables and variables[name].shape and not shapes_agree(variables[name].shape, shape):
                return f"gives {name} the shape {list(shape)}, but it is declared {list(variables[name].shape)}"
    return None
