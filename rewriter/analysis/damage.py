"""Faults of an input that a pass would trip over, as refusals that name them."""

from meshpass import ops as table
from meshpass.analysis.structure import UNDECLARED, flaws
from meshpass.errors import MeshpassError
from meshpass.ir import Program
from meshpass.ir.attrs import GATE
from meshpass.ir.job import Job

# What passes and lowering take from an op by name: inputs, then outputs.
# A slot that ends in + may hold several variables; any other holds one.
_SLOTS = {
    **dict.fromkeys(("sum", "concat"), ("X+", "Out")),
    **dict.fromkeys(("clip_by_norm", "squared_l2_norm", "reduce_sum", "reshape2", "dropout"), ("X", "Out")),
    **dict.fromkeys(("lookup_table", "lookup_table_v2"), ("W Ids", "Out")),
    "stack": ("X+", "Y"),
    "check_finite_and_unscale": ("X+", "Out+ FoundInfinite"),
}
_OPTIMIZER = ("Param+ Grad+", "ParamOut+")


def demand_slots(program: Program) -> None:
    types = {op.type for op in program.all_ops()}
    wanted = _SLOTS | {op_type: _OPTIMIZER for op_type in types if table.row(op_type).updates_parameter}
    rules = {
        op_type: [(side, slot.rstrip("+"), slot[-1] == "+") for side in (0, 1) for slot in sides[side].split()]
        for op_type, sides in wanted.items()
    }
    for op in program.all_ops():
        for side, slot, several in rules.get(op.type, ()):
            count = len((op.outputs if side else op.inputs).get(slot, ()))
            if count != 1 and not (several and count):
                raise MeshpassError(
                    f"{op} has {count} variables in its slot {slot}, so the file is damaged. Save the program again"
                )
        if GATE in op.attrs and not any(op.input("Cond") in block.vars for block in program.blocks):
            raise MeshpassError(f"the condition of {op} is not declared, so the file is damaged. Write the job again")


def blame_undeclared(job: Job, pass_name: str, error: KeyError) -> None:
    """A variable that the input uses without declaring it does no harm until a pass asks for its type."""
    for flaw, op in flaws(job).items():
        if flaw.problem == UNDECLARED and error.args == (flaw.variable,):
            raise MeshpassError(
                f"{pass_name}: {op} uses {flaw.variable}, {UNDECLARED} in the {flaw.program} program. "
                "`meshpass check` lists such faults; save the program again"
            ) from error
