"""Faults of an input that a pass would trip over, as refusals that name them."""

from .. import ops as table
from ..errors import MeshpassError
from ..ir import Op, Program
from ..ir.attrs import PREDICATED
from ..ir.job import Job
from ..ir.op import Slots
from ..ops import Slot, Trait
from .structure import UNDECLARED, violations

# Passes take the operands of such ops by their slots.
_RELIED_ON = {
    Trait.SUMS_INPUTS,
    Trait.JOINS,
    Trait.CLIPS_BY_NORM,
    Trait.SUMS_ELEMENTS,
    Trait.RESHAPES,
    Trait.TAKES_SEED,
    Trait.UNSCALES,
}


def require_slots(program: Program) -> None:
    rows = {op_type: table.row(op_type) for op_type in {op.type for op in program.all_ops()}}
    checked = {
        op_type
        for op_type, row in rows.items()
        if not table.is_gradient(op_type)
        and (row.updates_parameter or row.row_sharded_as or _RELIED_ON & {*row.traits})
    }
    for op in program.all_ops():
        if op.type in checked:
            _require_slots(op, op.inputs, rows[op.type].inputs)
            _require_slots(op, op.outputs, rows[op.type].outputs)
        if PREDICATED in op.attrs and not any(op.input("Cond") in block.vars for block in program.blocks):
            raise MeshpassError(f"the condition of {op} is not declared, so the file is damaged. Write the job again")


def _require_slots(op: Op, given: Slots, slots: tuple[Slot, ...]) -> None:
    for slot in slots:
        count = len(given.get(slot.name, ()))
        if (slot.required and not count) or (count > 1 and not slot.is_list):
            raise MeshpassError(
                f"{op} has {count} variables in its slot {slot.name}, so the file is damaged. Save the program again"
            )


def blame_undeclared(job: Job, pass_name: str, error: KeyError) -> None:
    """A variable that the input uses without declaring it does no harm until a pass asks for its type."""
    for violation, op in violations(job).items():
        if violation.problem == UNDECLARED and error.args == (violation.variable,):
            raise MeshpassError(
                f"{pass_name}: {op} uses {violation.variable}, {UNDECLARED} in the {violation.program} program. "
                "`meshpass check` lists such faults; save the program again"
            ) from error
