"""What a program is fed, what is fetched from it, and which variables its ops name."""

from .. import ops as table
from ..ir import AttrKind, Op, Program, Role, Var, VarKind
from ..ir.attrs import VAR_KINDS
from ..ir.program import once_per_program
from ..ops import Trait
from .dataflow import flow_of

MARKED_OUTPUT = "save_infer_model/scale_"  # how the name of an output starts that Paddle 2 has marked
_NAMING_FOR_BLOCKS = (*VAR_KINDS, AttrKind.STRING, AttrKind.STRINGS)
_NO_WEIGHTS = (VarKind.FEED_MINIBATCH, VarKind.FETCH_LIST, VarKind.READER, VarKind.RAW, VarKind.STEP_SCOPES)


def stored_variables(program: Program) -> dict[str, Var]:
    """What Paddle expects in a combined weights file, in its order."""
    found = {var.name: var for var in reversed([*program.all_vars()]) if var.persistable}
    return {name: found[name] for name in sorted(found) if found[name].kind not in _NO_WEIGHTS}


def feed_names(program: Program) -> list[str]:
    """In their order. Without feed ops, they are the variables that are marked as feeds."""
    listed = _by_column(table.having(program.ops, Trait.FEED), "Out")
    return listed or [name for name, var in program.vars.items() if var.is_feed]


@once_per_program
def needed_inputs(program: Program) -> list[Var]:
    """What a run must be given, whether or not the file marks it: the temporaries that are read and never computed."""
    flow = flow_of(program)
    computed = set[str]().union(*[flow.writes[op] for op in program.ops if not table.has(op, Trait.FEED)])
    return [
        var
        for name, var in program.vars.items()
        if not var.persistable and var.kind == VarKind.DENSE
        if name not in computed
        and any(not op.blocks or var.is_feed for op in flow.readers(name))
        and (var.is_feed or var.identity.gradient_of is None)
    ]


def fetch_names(program: Program) -> list[str]:
    return _by_column(table.having(program.ops, Trait.FETCH), "X")


def marks_output(op: Op) -> bool:
    """Paddle 2 ends each output in a scale by 1. `paddle.jit.load` finds the outputs by those ops, in their order."""
    return table.has(op, Trait.SCALES) and (op.output("Out") or "").startswith(MARKED_OUTPUT)


def _by_column(ops: list[Op], slot: str) -> list[str]:
    ordered = sorted(ops, key=lambda op: column if isinstance(column := op.attr("col"), int) else 0)
    return [name for op in ordered for name in (op.inputs | op.outputs).get(slot, ())[:1]]


def is_training(program: Program) -> bool:
    return any(op.role & (Role.BACKWARD | Role.OPTIMIZE) or table.is_gradient(op.type) for op in program.all_ops())


def named_in_attributes(op: Op) -> list[str]:
    """Variables that an op reads by way of attributes. One that runs a block may name them in plain strings too."""
    kinds = _NAMING_FOR_BLOCKS if op.blocks else VAR_KINDS
    values = [attr.value for attr in op.attrs.values() if attr.kind in kinds]
    return [name for value in values for name in (value if isinstance(value, tuple) else (value,))]
