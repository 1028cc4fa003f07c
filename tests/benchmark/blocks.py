"""An inference model with many branches, each a block of its own. Paddle would take long to export it.

python blocks.py BLOCKS FILE
"""

import sys
from pathlib import Path

from meshpass.ir import Block, DType, Program, Role, Var, VarKind, build
from meshpass.ir.op import make_op
from meshpass.proto import write_program


def branching(count):
    """The top block counts too."""

    def row(name):
        return Var(name, DType.FLOAT32, (-1, 8))

    top = [Var(name, persistable=True, kind=kind) for kind, name in build.HOLDERS.items()]
    top += [row("x0").replace(is_feed=True), Var("taken", DType.BOOL, (1,), is_feed=True)]
    ops, blocks = [build.feed("feed", "x0", 0), build.feed("feed", "taken", 1)], []
    for index in range(1, count):
        x, weight, product, result, scope = f"x{index - 1}", *(f"{name}{index}" for name in ("w", "p", "x", "scope"))
        top += [Var(weight, DType.FLOAT32, (8, 8), True), row(result), Var(scope, kind=VarKind.STEP_SCOPES)]
        inner = make_op("matmul_v2", {"X": x, "Y": weight}, {"Out": product}, Role.FORWARD)
        blocks.append(Block(index, 0, {product: row(product)}, (inner, build.assign(product, result, Role.FORWARD))))
        branch = build.conditional_block("taken", index, [x, weight], [result], scope)
        ops += [build.assign(x, result, Role.FORWARD), branch.with_attrs({"op_role": Role.FORWARD})]
    ops.append(build.fetch("fetch", f"x{count - 1}", 0))
    return Program((Block(0, -1, {var.name: var for var in top}, tuple(ops)), *blocks))


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(write_program(branching(int(sys.argv[1]))))
