"""What a program is fed, what is fetched from it, and which variables its ops name."""

from meshpass.ir import AttrKind, Op, Program, Role

FETCHES = ("fetch", "fetch_v2")
_NAMING = (AttrKind.VAR, AttrKind.VARS)
_NAMING_FOR_BLOCKS = (*_NAMING, AttrKind.STRING, AttrKind.STRINGS)


def feed_names(program: Program) -> list[str]:
    """In their order. Without feed ops, they are the variables that are marked as feeds."""
    listed = _by_column([op for op in program.ops if op.type == "feed"], "Out")
    return listed or [name for name, var in program.vars.items() if var.is_feed]


def fetch_names(program: Program) -> list[str]:
    return _by_column([op for op in program.ops if op.type in FETCHES], "X")


def _by_column(ops: list[Op], slot: str) -> list[str]:
    ordered = sorted(ops, key=lambda op: column if isinstance(column := op.attr("col"), int) else 0)
    return [name for op in ordered for name in (op.inputs | op.outputs).get(slot, ())[:1]]


def is_training(program: Program) -> bool:
    return any(op.role & (Role.BACKWARD | Role.OPTIMIZE) or op.type.endswith("_grad") for op in program.all_ops())


def named_in_attributes(op: Op) -> list[str]:
    """Variables that an op reads by way of attributes. One that runs a block may name them in plain strings too."""
    kinds = _NAMING_FOR_BLOCKS if op.blocks else _NAMING
    values = (attr.value for attr in op.attrs.values() if attr.kind in kinds)
    return [name for value in values for name in (value if isinstance(value, tuple) else (value,))]
