"""Small programs written by hand, for the tests of diffs and reports."""

from meshpass.diffing import compare
from meshpass.ir import Attr, AttrKind, Block, DType, Program, Role, Var, make_op
from meshpass.ir.attrs import CHANGES, DIMS_MAPPING, MESH_AXES, MESH_SHAPE, PASS, REASON


def op(op_type, out, *inputs, role=Role.FORWARD, **attrs):
    return make_op(op_type, dict(zip("XYZ", inputs)), {"Out": out}, role, **attrs)


def inserted(made, by="amp", reason="needs half"):
    return made.with_attrs({PASS: by, REASON: reason})


def changed(made, by="amp", reason="runs in half"):
    return made.with_attrs({CHANGES: [*made.attr(CHANGES, ()), f"{by}: {reason}"]})


def runs(block, condition="go"):
    return op(
        "conditional_block", [], condition, role=Role.OPTIMIZE, sub_block=Attr("sub_block", AttrKind.BLOCK, block)
    )


def annotated(var, *dims, mesh=(2,)):
    return var.with_attrs({DIMS_MAPPING: list(dims), MESH_AXES: "dp", MESH_SHAPE: list(mesh)})


def tensor(name, dtype=DType.FLOAT32, shape=(-1, 16), **fields):
    return Var(name, dtype, shape, **fields)


def program(*blocks, declare=()):
    """Declares whatever the ops name. `w`, `w1`... are parameters, and `x` is a feed."""
    names = [name for ops in blocks for made in ops for name in made.reads + made.writes]
    found = {name: tensor(name, persistable=name.rstrip("0123456789") == "w", is_feed=name == "x") for name in names}
    found.update({var.name: var for var in declare})
    return Program(tuple(Block(i, 0 if i else -1, {} if i else found, tuple(ops)) for i, ops in enumerate(blocks)))


def diff_of(before, after, **options):
    return compare({"main": before}, {"main": after}, **options)
