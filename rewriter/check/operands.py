"""The dtypes and shapes of each op's operands, against the op table."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from .. import ops as table
from ..ir import FLOATS, HALF, DType, Op, Program, Var, dtype_name
from ..ir.blocks import in_use
from ..ops import Effect, Precision, Trait
from .finding import Diagnostic
from .kernels import kernel_problem
from .shapes import shape_diagnostics

Variables = Mapping[str, Var]

# Attributes that decide a dtype at run time, and the slot whose declaration must agree.
_STATED = {"in_dtype": "X", "out_dtype": "Out", "dtype": "Out"}


def operand_diagnostics(program: Program, settled: Collection[Op]) -> Iterator[Diagnostic]:
    """`settled` ops were sound on another rank."""
    # An op is judged in the light of those before it, so only a walk over all of them has the last word.
    if not settled or any(_diagnostics(program, settled)):
        yield from _diagnostics(program, ())


def _diagnostics(program: Program, skipped: Collection[Op]) -> Iterator[Diagnostic]:
    """Only in blocks that run. Paddle's recompute leaves others behind, whose ops no pass keeps up to date."""
    for block in in_use(program.blocks):
        ops, variables = [op for op in block.ops if op not in skipped], program.visible(block.index)
        yield from _dtype_diagnostics(ops, variables)
        yield from shape_diagnostics(ops, variables)


def _dtype_diagnostics(ops: Sequence[Op], variables: Variables) -> Iterator[Diagnostic]:
    unsure: set[str] = set()  # the results of unknown ops, and the values whose dtype Paddle took from them
    for op in ops:
        known = table.is_known(op.type)
        if known and not op.blocks and (problem := _dtype_problem(op, variables)) is not None:
            yield Diagnostic("dtype", op, problem, "warning" if _is_excused(op, variables, unsure) else "error")
        if op.attr("op_device") != "cpu" and (problem := kernel_problem(op, variables)) is not None:
            yield Diagnostic("kernel", op, problem, "warning")
        if not known or (op.reads and op.reads[0] in unsure and not table.has(op, Trait.CASTS)):
            unsure.update(op.writes)


def _is_excused(op: Op, variables: Variables, unsure: set[str]) -> bool:
    """Whether the op is sound but for dtypes that may be misdeclared. Those that amp has chosen are not."""
    operands = {name: variables[name] for name in op.reads + op.writes if name in variables}
    if (op.origin or op.changes) and any(var.dtype in HALF for var in operands.values()):
        return False
    doubted = unsure.intersection(op.reads)
    if op.reads and op.reads[0] in doubted:
        doubted.update(op.writes)
    return bool(doubted) and _dtype_problem(op, {n: var for n, var in operands.items() if n not in doubted}) is None


def _dtype_problem(op: Op, variables: Variables) -> str | None:
    return _stated_dtype(op, variables) or _mixed_dtypes(op, variables)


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
