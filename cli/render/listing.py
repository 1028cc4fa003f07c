"""One program, as code or as JSON."""

from typing import Any

from meshpass.diffing import facts, op_pieces, op_text, role_name, variable_text
from meshpass.diffing.outline import walk
from meshpass.ir import Block, Op, Program, Role
from meshpass.text import counted, printable

from .lines import Page

_NO_MARK = ("plain", " ")


def print_program(page: Page, title: str, program: Program, variables: bool) -> None:
    nodes = walk(program)
    declared = list(program.all_vars())
    sizes = (counted(len(nodes), "op"), counted(len(declared), "variable"), counted(len(program.blocks), "block"))
    page.line(f"{printable(title)}: {', '.join(sizes)}", "title")
    scopes = [program.scopes(block) for block in range(len(program.blocks))]
    heading = ""
    for node in nodes:
        role = role_name(node.op.role & ~Role.LOSS)
        if node.block and node.position == 0 and (node.branch or not node.owner):
            page.code(_NO_MARK, node.depth, [("heading", f"# block {node.block}")])
        if role != heading:
            page.code(_NO_MARK, node.depth, [("heading", f"# {role}")])
            heading = role
        page.code(_NO_MARK, node.depth, op_pieces(node.op), _note(node.op, scopes[node.block]))
    if variables:
        for block in program.blocks:
            if block.vars:
                page.code(_NO_MARK, 0, [("heading", f"# variables of block {block.index}")])
            for var in block.vars.values():
                page.code(_NO_MARK, 0, [("plain", variable_text(var))])


def program_json(program: Program) -> dict[str, Any]:
    ops = []
    for node in walk(program):
        op = node.op
        entry = {"type": printable(op.type), "block": node.block, "role": role_name(op.role), "op": op_text(op)}
        if op.origin:
            entry["pass"], entry["reason"] = map(printable, op.origin)
        ops.append(entry)
    variables = [
        {"name": printable(var.name), "block": block.index, "variable": variable_text(var)}
        for block in program.blocks
        for var in block.vars.values()
    ]
    return {"ops": ops, "variables": variables}


def _note(op: Op, scopes: list[Block]) -> str:
    """The mapping of the op's result, and the pass that inserted the op."""
    result = op.output("Out") or op.output("Y") or op.output("Loss") or next(iter(op.writes), "")
    mapping = next((facts(scope.vars[result]).mapping for scope in scopes if result in scope.vars), "")
    maker = printable(op.origin.pass_name) if op.origin else ""
    return f"{mapping} {maker}".strip()
